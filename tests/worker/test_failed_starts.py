"""A real worker that cannot start takes no job, and ends with one line that says what to change."""

import json
from threading import Thread

import pytest

from tests.engine.checkpoint.mock_hub import REPO, MockHub
from tests.support.models import write_tiny_model
from tests.support.worker import Worker


def last_line(**settings):
    with Worker(DEVICE="cpu", **settings) as worker:
        assert worker.exit_status() == 1
        assert worker.queue.polls == []
        *earlier, line = worker.log().splitlines()
    assert all("Loading" in each or "Fetching" in each for each in earlier if each), earlier
    assert line.startswith("Cannot start: ")
    return line


@pytest.fixture
def folder(tmp_path):
    return write_tiny_model(tmp_path)


def test_a_gated_model_without_a_token(tmp_path):
    with MockHub() as hub:
        Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        hub.publish({"config.json": "{}", "model.safetensors": "x"})
        hub.token = "made-up"
        line = last_line(
            MODEL_NAME=REPO,
            BASE_PATH=tmp_path,
            HF_ENDPOINT=hub.url,
            HF_HOME=tmp_path,
            HF_HUB_CACHE=tmp_path,
            HF_HUB_OFFLINE=0,
            HF_HUB_DISABLE_TELEMETRY=1,
            no_proxy="127.0.0.1",
        )
        hub.shutdown()
    assert "gated" in line and "HF_TOKEN" in line


def test_a_truncated_weight_file(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1000])
    assert "model.safetensors" in (line := last_line(MODEL_NAME=folder)) and "again" in line


def test_a_model_too_big(folder):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"intermediate_size": 2**30}))
    assert "too big" in last_line(MODEL_NAME=folder, KV_CACHE_TOKENS="")
