"""An 8B model on a 24 GB card, played by a larger one."""

import os
import random
from pathlib import Path

import pytest
import torch

from benchmarks.children import is_written
from benchmarks.shapes import SHAPES
from benchmarks.synthetic_model import write_model
from prong.engine.config import EngineConfig
from prong.engine.request import SamplingParams
from prong.service.startup import load_engine

CARD_BYTES = 24 * 10**9


@pytest.fixture
def share_of_the_card():
    share = CARD_BYTES / torch.cuda.mem_get_info()[1]
    yield share
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@pytest.mark.card
@pytest.mark.slow
def test_the_worst_batch_fits(tmp_path, share_of_the_card, caplog):
    # benchmarks.card has written it already.
    model = Path(os.environ.get("PRONG_SYNTHETIC_MODELS", tmp_path), "qwen3-8b")
    if not is_written(model):
        write_model(SHAPES["qwen3-8b"], model)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(share_of_the_card, 1.0))
    utilization = EngineConfig.gpu_memory_utilization * min(share_of_the_card, 1.0)
    rng = random.Random(0)
    heavy = {"max_tokens": 12, "ignore_eos": True, "logprobs": 20, "repetition_penalty": 1.1}
    with load_engine(EngineConfig(str(model), gpu_memory_utilization=utilization)) as engine:
        jobs = [
            (engine.max_model_len - 12, {"prompt_logprobs": 20}),
            (1, {"use_beam_search": True, "n": 1024}),
            (100, {"n": 1024, "top_p": 0.9, "no_repeat_ngram_size": 2}),
            *[(300, {"top_k": 50})] * 300,
        ]
        replies = [
            engine.submit(
                engine.prepare(
                    [rng.choices(range(40_000), k=size)], SamplingParams(**heavy, **more)
                ),
                stream=False,
            )
            for size, more in jobs
        ]
        for (choices,) in replies:
            assert {choice.output_tokens for choice in choices} == {12}
    assert "out of memory" not in caplog.text
