"""The parts of the image build that need no Docker."""

import json
import subprocess
import sys
import threading
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from prong.engine.checkpoint.hub import fetch_metadata, fetch_tokenizer, fetch_weights
from prong.engine.config import EngineConfig
from tests.engine.checkpoint.mock_hub import REPO, MockHub
from tests.support.models import write_tiny_model
from tests.support.worker import ROOT, environment

TOKEN = "hf_not_a_real_token"


def requirements(path):
    lines = (line.partition("#")[0].strip() for line in (ROOT / path).read_text().splitlines())
    return [Requirement(line) for line in lines if line]


def test_the_lock_pins_all_that_the_project_the_image_and_ci_ask_for():
    pins = {}
    for locked in requirements("builder/requirements.txt"):
        [specifier] = locked.specifier
        assert specifier.operator == "=="
        pins[locked.name] = specifier.version
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [
        *map(Requirement, project["dependencies"]),
        *requirements("builder/requirements.in"),
        *requirements(".ci/constraints.txt"),
    ]
    for requirement in wanted:
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier, (
            "run scripts/lock"
        )


def test_the_image_and_the_hub_ask_for_the_cuda_that_torch_brings():
    [runtime] = (
        e for e in requirements("builder/requirements.txt") if e.name == "nvidia-cuda-runtime"
    )
    cuda = ".".join(str(runtime.specifier).removeprefix("==").split(".")[:2])
    assert f'NVIDIA_REQUIRE_CUDA="cuda>={cuda}"' in (ROOT / "Dockerfile").read_text()
    for name in ("hub.json", "tests.json"):
        config = json.loads((ROOT / ".runpod" / name).read_text())["config"]
        assert min(config["allowedCudaVersions"], key=float) == cuda


@pytest.fixture
def hub(tmp_path):
    model = write_tiny_model(tmp_path / "model")
    files = {path.name: path.read_text() for path in model.glob("*.json")}
    with MockHub() as server:
        server.token = TOKEN
        server.publish(files | {"model.safetensors": "weights"})
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def bake(hub, folder):
    """As the Dockerfile does."""
    return subprocess.run(
        [sys.executable, "-m", "builder.download_model"],
        env=environment(
            MODEL_NAME=REPO,
            MODEL_REVISION="",
            BASE_PATH=folder / "no volume",
            HF_ENDPOINT=hub.url,
            HF_HOME=folder / "image",
            HF_HUB_CACHE=folder / "image/hub",
            HF_HUB_OFFLINE=0,
            HF_TOKEN_PATH=folder / "secret",
        ),
        capture_output=True,
        text=True,
    )


def test_a_gated_model_is_baked_in_without_its_token_and_found_offline(hub, tmp_path, monkeypatch):
    (tmp_path / "secret").write_text(f"{TOKEN}\n")
    done = bake(hub, tmp_path)
    assert done.returncode == 0, done.stderr
    files = [path for path in (tmp_path / "image").rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in path.read_bytes() for path in files)
    assert TOKEN not in done.stdout + done.stderr

    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "image/hub"))
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    config = EngineConfig(REPO)
    assert [path.read_text() for path in fetch_weights(config)] == ["weights"]
    assert fetch_metadata(config) == fetch_tokenizer(config)


def test_without_the_secret_the_build_fails_naming_it(hub, tmp_path):
    done = bake(hub, tmp_path)
    assert done.returncode == 1
    assert "HF_TOKEN" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
