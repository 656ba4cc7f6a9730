"""A worker loads its tower behind its first jobs."""

from types import SimpleNamespace

from prong.engine.stats import EngineStats
from prong.service import lull
from tests.images.files import data_url, image_part, noise, saved, text_part
from tests.support.images import write_vision_model
from tests.support.worker import Worker

LOADED = "The vision tower loaded"


def test_a_lull_comes_only_after_a_job_and_with_none_at_hand(monkeypatch):
    monkeypatch.setattr(lull, "LULL_S", 0)
    busy = [
        EngineStats(steps=9, **{f"{each}_jobs": 1}) for each in ("running", "waiting", "arriving")
    ]
    readings = iter(
        [*(EngineStats(steps=each) for each in (0, 0, 4, 9)), *busy, EngineStats(steps=9), "next"]
    )
    lull.wait_for_lull(SimpleNamespace(stats=lambda: next(readings)))
    assert next(readings) == "next"


def test_the_first_image_finds_the_tower_loaded(tmp_path):
    model = write_vision_model(tmp_path, "qwen3_vl")
    fields = {"max_tokens": 2, "ignore_eos": True}
    with Worker(MODEL_NAME=model, DEVICE="cpu", KV_CACHE_TOKENS=1024) as worker:
        worker.generate({"prompt": "Hello", **fields})
        worker.wait(lambda: LOADED in worker.log())
        content = [image_part(data_url(saved(noise(56, 40)))), text_part("What?")]
        [choice] = worker.generate({"messages": [{"role": "user", "content": content}], **fields})
        assert choice["usage"]["output"] == 2 and worker.log().count(LOADED) == 1
