"""Without a GPU, the kernels are built for Triton's interpreter, and tests opt in to it."""

import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    # Triton reads this as it decorates a kernel. Child processes must not inherit it.
    os.environ["TRITON_INTERPRET"] = "1"
    import prong.engine.engine  # noqa: F401

    del os.environ["TRITON_INTERPRET"]

from prong.kernels import launch  # noqa: E402
from tests.support.models import write_tiny_model  # noqa: E402

launch.interpreting = False


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def triton_device(monkeypatch):
    """Where the Triton kernels run: the GPU, or else the CPU through the interpreter."""
    if HAS_GPU:
        return torch.device("cuda")
    monkeypatch.setattr(launch, "interpreting", True)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return torch.device("cpu")


@pytest.fixture(params=["twin", "triton"])
def device(request):
    """Runs a test on both implementations of a kernel."""
    return (
        torch.device("cpu") if request.param == "twin" else request.getfixturevalue("triton_device")
    )


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))
