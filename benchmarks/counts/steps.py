"""Meters one decode step. It knows only `prong.LLM`, so that it can drive any commit."""

import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from triton import JITFunction

from benchmarks.shapes import Shape
from benchmarks.synthetic_adapter import write_adapter
from benchmarks.synthetic_model import write_model
from tests.virtual_gpu import meter

# The meter's counts, by kernel name.
Work = dict[str, Counter[str]]


@contextmanager
def loaded(shape: Shape, sequences: int, adapters: Sequence[str] = ()) -> Iterator[Any]:
    """An `LLM` of that shape, with random weights, and adapters of rank 16 with those names."""
    # Only now has the command chosen whose product this is.
    from prong import LLM

    with tempfile.TemporaryDirectory() as folder:
        write_model(shape, Path(folder))
        modules = {name: write_adapter(Path(folder), Path(folder, name)) for name in adapters}
        with LLM(
            folder, device="cuda", dtype="bfloat16", max_model_len=2048, kv_cache_tokens=4096,
            max_num_seqs=sequences, max_num_batched_tokens=sequences, speculation=False,
            **({"lora_modules": modules} if modules else {}),
        ) as llm:  # fmt: skip
            yield llm


@contextmanager
def skipping_kernels() -> Iterator[None]:
    meter.skip_kernels(True)
    try:
        yield
    finally:
        torch.cuda.synchronize()
        meter.skip_kernels(False)


def decode_step(llm: Any, prompt_tokens: int = 8, **fields: Any) -> Work:
    """The work that a job's second token adds."""
    prompt = random.Random(0).choices(range(1, 256), k=prompt_tokens)

    def work_after(tokens: int) -> Work:
        llm.generate(prompt, max_tokens=tokens, ignore_eos=True, seed=0, **fields)
        torch.cuda.synchronize()
        return meter.counts()

    # The first job fills the prefix cache, so that the other two start alike.
    start, short, long = work_after(1), work_after(1), work_after(2)
    return _minus(_minus(long, short), _minus(short, start))


def _minus(work: Work, other: Work) -> Work:
    return {name: left for name in work if (left := work[name] - other.get(name, Counter()))}


def total(work: Work, count: str) -> int:
    return sum(counts[count] for counts in work.values())


def of_modules(work: Work, word: str) -> Work:
    """The work of the kernels whose module has this word in its name, whatever they are called."""
    names = {
        each.__name__
        for name, module in list(sys.modules.items())
        if name.startswith("prong.kernels.")
        for each in vars(module).values()
        if isinstance(each, JITFunction) and word in each.__module__
    }
    if not names & work.keys():
        raise LookupError(f"no kernel ran from a module with {word!r} in its name")
    return {name: counts for name, counts in work.items() if name in names}
