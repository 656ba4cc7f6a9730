"""Chooses the tests that this machine can run. scripts/test-gpu gives it a GPU."""

import pytest
import torch

from prong.kernels.compile_cache import use_checked_cache
from tests.support.gpu import DEVICES, HAS_GPU, ON_CARD, VIRTUAL
from tests.support.models import write_tiny_model

use_checked_cache()


def pytest_addoption(parser):
    parser.addoption("--everything", action="store_true", help="also run the slow GPU tests")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """What cannot run is deselected, so that a skip is never the usual outcome."""
    allowed = {
        "gpu": HAS_GPU,
        "card": ON_CARD,
        "virtual": VIRTUAL,
        "slow": config.getoption("everything"),
    }

    def can_run(item):
        if "gpu" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
        marks = {mark.name for mark in item.iter_markers()}
        return "gpu" not in marks or all(allowed.get(mark, True) for mark in marks)

    kept, left_out = [], []
    for item in items:
        (kept if can_run(item) else left_out).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


@pytest.fixture
def gpu():
    return torch.device("cuda")


@pytest.fixture(params=DEVICES)
def device(request):
    """Runs a test on a kernel's twin, and on the kernel."""
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _no_fault_is_left_for_the_next_test(request):
    yield
    if request.node.get_closest_marker("gpu"):
        torch.cuda.synchronize()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))
