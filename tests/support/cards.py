"""Popular models on the cards that they only just fit.

Run as a module, with a count of jobs and their length, it starts MODEL_NAME with no weights and no
kernels, runs those jobs, and prints what torch's allocator took.
"""

import json
import shutil
import sys
from typing import NamedTuple

from tests.engine.models.published import PUBLISHED

_W4A16 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "symmetric": False}
_QWEN3_6_27B = {
    "model_type": "qwen3_5",
    "text_config": {
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 17_408,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
        "max_position_embeddings": 262_144,
    },
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": _W4A16}},
        "ignore": ["lm_head"],
    },
}
_QWEN3_32B_AWQ = {
    "model_type": "qwen3",
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 25_600,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40_960,
    "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128},
}


class Case(NamedTuple):
    """So many jobs of so many tokens must run at once."""

    config: dict
    gpu: str
    settings: dict
    jobs: int
    tokens: int


_LONG = {"MAX_MODEL_LEN": 65_536, "GPU_MEMORY_UTILIZATION": 0.96, "MAX_NUM_SEQS": 2}
CASES = {
    "Qwen3.6-27B-W4A16": Case(_QWEN3_6_27B, "24", _LONG, 1, 65_536),
    "Qwen3-32B-AWQ": Case(_QWEN3_32B_AWQ, "24", {}, 1, 8192),
    "gemma-4-31B": Case(PUBLISHED["gemma-4-31B"], "80", {}, 12, 2048),
}


def write_card_model(folder, config, tokenizer_from=None):
    if tokenizer_from:
        for path in tokenizer_from.glob("tokenizer*"):
            shutil.copy(path, folder)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _hold(jobs, tokens):
    import torch
    from triton.runtime import JITFunction

    from prong.config.settings import Settings
    from prong.engine import loading
    from prong.engine.checkpoint import tensors
    from prong.engine.engine import assemble
    from prong.engine.models.network import Network
    from prong.engine.output_stream import OutputStream
    from prong.engine.request import SamplingParams
    from prong.engine.search.call import RunningCall

    JITFunction.run = lambda *_, **__: None
    loading.fetch_weights = Network.locate = tensors.copy_tensors = lambda *_: []
    with loading.Loading(Settings.read().engine_config(on_platform=False)) as started:
        loaded = started.finish()
    # With no kernels, every draw is then token 0.
    loaded.runner.sampler._buffers.outcomes.zero_()
    preparer, stepper = assemble(loaded, True, draft_tokens=0)
    params = SamplingParams(max_tokens=40, ignore_eos=True)
    streams = [OutputStream(stepper.attend_to) for _ in range(jobs)]
    for job, stream in enumerate(streams):
        requests = preparer.prepare([[job] * (tokens - params.max_tokens)], params)
        stepper.add(RunningCall(requests, False, stream, ()))
    most_running = 0
    while stepper.busy:
        stepper.step()
        most_running = max(most_running, stepper.scheduler.cache_manager.running)
    loaded.tokenizer.close()
    return {
        "outputs": [choice.output_tokens for (choices,) in streams for choice in choices],
        "most_running": most_running,
        "preemptions": stepper.scheduler.preemptions,
        "context": loaded.runner.capacity.context,
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
    }


if __name__ == "__main__":
    print(json.dumps(_hold(*map(int, sys.argv[1:]))))
