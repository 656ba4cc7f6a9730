"""Whole jobs through the compiled kernels and CUDA graphs, against the twins, in float32."""

import pytest
import torch

from tests.engine.search.oracles import beams
from tests.support.checkpoints import quantise_model
from tests.support.gpu import slow
from tests.support.models import FAMILIES, write_tiny_model
from tests.support.rig import Rig, assert_same_choices

PROMPT = list(range(3, 80))
JOBS = [
    (PROMPT, {"n": 2, "seed": 1, "top_k": 20, "top_p": 0.9, "presence_penalty": 1, "logprobs": 2}),
    ([*PROMPT[:70], 9], {"temperature": 0, "min_tokens": 2, "logit_bias": {2: 9.0}}),
    ([8, 9, 10], beams(2, prompt_logprobs=1)),
    ([300, 301], beams(3, logit_bias={2: 4.0}, repetition_penalty=1.5, top_p=0.9, logprobs=1)),
    ([302], beams(3, force_words=((" dog",), (" the", " in")), stop=("e",))),
]
QUANTISED = [("llama", "fp8_tensor"), ("llama", "gptq_reordered"), ("gpt_oss", "mxfp4")]


@pytest.mark.parametrize(
    ("family", "checkpoint"),
    [
        ("qwen2_sliding", None),
        *(slow(family, None) for family in FAMILIES if family != "qwen2_sliding"),
        *(slow(*case) for case in QUANTISED),
    ],
)
def test_whole_jobs_equal_the_twins(gpu, tmp_path, family, checkpoint):
    folder = write_tiny_model(tmp_path / "model", **FAMILIES[family])
    if checkpoint:
        quantise_model(folder, checkpoint)
    jobs = [(prompt, params | {"max_tokens": 4}) for prompt, params in JOBS]
    answers = [Rig(folder, device=device).run_together(jobs) for device in (gpu, "cpu")]
    for found, expected in zip(*answers, strict=True):
        assert not isinstance(expected, str)
        assert_same_choices(found, expected)
    pools = {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()}
    assert pools == {(0, 0)}, "a graph owns memory, which the budget does not count"
