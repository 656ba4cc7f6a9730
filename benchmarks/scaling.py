"""CPU time and memory of the handler at a usual size, and at ten times that in one dimension.

The model is so small that Python's own work shows. Time inside the model's forward pass is counted
apart, since attention's grows with the square of a sequence's length by right.
"""

import argparse
import asyncio
import gc
import random
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.protocol import Figures, as_json
from benchmarks.shapes import SHAPES
from benchmarks.synthetic_model import write_model
from prong import LLM
from prong.engine.execution.runner import DecoderRunner
from prong.handler import Handler, make_handler

_TOY = replace(SHAPES["tiny"], vocab=512, layers=1, head_size=16)
_FIELDS = {"seed": 1, "ignore_eos": True, "max_tokens": 16, "prompt": 32, "jobs": 1}
_STREAM = {"stream": True}
# The field that grows, its usual value, and the other fields. A prompt is given by its length.
CASES: dict[str, tuple[str, int, dict[str, Any]]] = {
    "prompt": ("prompt", 500, {}),
    "prompt, scored": ("prompt", 500, {"prompt_logprobs": 2}),
    "output": ("max_tokens", 200, {}),
    "output, streamed": ("max_tokens", 200, _STREAM | {"logprobs": 2}),
    "output, stops": ("max_tokens", 200, _STREAM | {"stop": [f" {n} a" for n in range(64)]}),
    "output, penalties": ("max_tokens", 200, {"frequency_penalty": 0.1}),
    "output, n-grams": ("max_tokens", 200, {"n": 8, "no_repeat_ngram_size": 3}),
    "output, regex": ("max_tokens", 200, {"structured_outputs": {"regex": "[a-z ]+"}}),
    "output, beams": ("max_tokens", 100, {"beam_width": 16}),
    "output, streamed beams": ("max_tokens", 100, _STREAM | {"beam_width": 16, "logprobs": 1}),
    "n": ("n", 64, {}),
    "n, streamed": ("n", 64, _STREAM),
    "beams": ("beam_width", 64, {}),
    "beams, stops": ("beam_width", 64, {"stop": ["zz", " aab"]}),
    "concurrency": ("jobs", 64, {}),
    "concurrency, streamed": ("jobs", 64, _STREAM),
    "concurrency, queued": ("jobs", 500, {"max_tokens": 4}),
}


def _run(handler: Handler, fields: dict[str, Any]) -> None:
    fields, rng = dict(fields), random.Random(0)
    jobs, length = fields.pop("jobs"), fields.pop("prompt")

    async def one() -> None:
        prompt = rng.choices(range(1, 500), k=length)
        async for chunk in handler({"input": fields | {"prompt": prompt}}):
            if "error" in chunk:
                raise RuntimeError(chunk["error"])

    async def together() -> None:
        await asyncio.gather(*(one() for _ in range(jobs)))

    asyncio.run(together())


def _cpu_seconds(work: Callable[[], None]) -> tuple[float, float]:
    """In the forward pass, and in all the rest."""
    forward, in_forward = DecoderRunner.forward, 0.0

    def timed(*arguments: Any) -> None:
        nonlocal in_forward
        began = time.thread_time()
        forward(*arguments)
        in_forward += time.thread_time() - began

    began = time.process_time()
    with patch.object(DecoderRunner, "forward", timed):
        work()
    return in_forward, time.process_time() - began - in_forward


def _peak_megabytes(work: Callable[[], None]) -> float:
    """Of Python's and numpy's objects. The engine's tensors are allocated at its start."""
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def _measure(handler: Handler, fields: dict[str, Any]) -> Figures:
    # This run also fills the caches that only a first job pays for.
    megabytes = _peak_megabytes(lambda: _run(handler, fields))
    forward_s, other_s = _cpu_seconds(lambda: _run(handler, fields))
    return {"forward_s": forward_s, "other_s": other_s, "megabytes": megabytes}


def measure_case(handler: Handler, name: str) -> Figures:
    """Each figure at the usual size, at ten times that, and their ratio."""
    field, size, others = CASES[name]
    usual, large = (_measure(handler, _FIELDS | others | {field: size * by}) for by in (1, 10))
    return {
        key: f"{usual[key]:.3f} to {large[key]:.3f}, x{large[key] / usual[key]:.1f}"
        for key in usual
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose names hold this text")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        write_model(_TOY, Path(folder))
        options = {"max_model_len": 8192, "kv_cache_tokens": 65536, "enable_prefix_caching": False}
        with LLM(folder, device="cpu", **options) as llm:
            handler = make_handler(llm.engine)
            gc.freeze()  # As a worker does.
            figures = {name: measure_case(handler, name) for name in CASES if only in name}
    sys.stdout.buffer.write(as_json(figures))


if __name__ == "__main__":
    main()
