"""What is counted. To count more, write a function that yields (name, count), and list it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from transformers.initialization import no_init_weights

from benchmarks.counts.machine_code import Launch, recorded
from benchmarks.counts.steps import decode_step, loaded, of_modules, skipping_kernels, total
from benchmarks.shapes import SHAPES, Shape

Counts = Iterator[tuple[str, float]]

_NARROW = Shape(
    "qwen3", vocab=512, layers=1, hidden=128, intermediate=128, heads=8, key_heads=2,
    head_size=64, tied=False,
)  # fmt: skip


def forks() -> Counts:
    choices, prompt_tokens = 32, 1024
    with loaded(_NARROW, choices) as llm:
        step = decode_step(llm, prompt_tokens, n=choices)
    # Keys and values, of two bytes each.
    cache_bytes = prompt_tokens * _NARROW.key_width * 2 * 2
    times = total(of_modules(step, "attention"), "read") / cache_bytes
    name = f"times that {choices} choices' attention reads a {prompt_tokens:,}-token prompt's cache"
    yield name, round(times, 1)


def selection() -> Counts:
    """Random weights give nearly flat logits, so top_p keeps most of the vocabulary."""
    shape, width = replace(_NARROW, vocab=SHAPES["qwen3-8b"].vocab), 4
    with loaded(shape, width) as llm:

        def path(**fields: Any) -> int:
            return total(decode_step(llm, **fields), "longest")

        plain = path(temperature=0.85)
        yield "instructions on a plain step's longest path", plain
        for field, value in {"top_k": 40, "top_p": 0.95, "logprobs": 20}.items():
            yield f"more with {field}={value}", path(temperature=0.85, **{field: value}) - plain
        beams = path(temperature=0, beam_width=width)
        yield f"more with {width} beams than choices", beams - path(temperature=0.85, n=width)


def launches() -> Counts:
    dense = replace(_NARROW, layers=8)
    for name, shape in {
        "in bfloat16": dense,
        "in FP8": replace(dense, form="fp8"),
        "with experts": replace(dense, family="qwen3_moe", experts=4, chosen=2),
    }.items():
        with loaded(shape, 1) as llm:
            step = decode_step(llm)
        # Rounding leaves out a kernel's few launches before the first layer or after the last.
        each = sum(round(counts["launches"] / shape.layers) for counts in step.values())
        yield f"for a layer {name}", each


def lora() -> Counts:
    """For one layer at Qwen3-8B's widths, with rank 16 on all seven of its linear modules. The
    vocabulary is small, so the output head does not hide the adapter's share."""
    shape = replace(SHAPES["qwen3-8b"], layers=1, vocab=_NARROW.vocab)
    with loaded(shape, 16, ["a"]) as llm:
        for choices in (1, 16):
            base, adapted = (decode_step(llm, 2, n=choices, **own) for own in ({}, {"model": "a"}))
            usual, more = (total(each, "read") + total(each, "written") for each in (base, adapted))
            yield f"% more bytes in a decode step of {choices}", round(100 * (more / usual - 1), 2)
    added = total(adapted, "launches") - total(base, "launches")
    yield "more launches for a layer's four projections", added


def code() -> Counts:
    """Of all that a worker launches as it starts, for a layer of each kind in each shape."""
    with recorded() as launches, skipping_kernels(), no_init_weights():
        for shape in (each for name, each in SHAPES.items() if name != "tiny"):
            with loaded(replace(shape, layers=4 if shape.recurrent_heads else 1, tied=True), 256):
                pass

    def kernels(has: Callable[[Launch], object]) -> int:
        return len({each.kernel.hash for each in launches if has(each)})

    yield "kernels", kernels(bool)
    yield "that spill, for decoding", kernels(lambda k: k.is_for_decoding and k.code.stack_bytes)
    yield "that spill in a loop", kernels(lambda k: any(k.code.spills_by_loop))
    yield "in which ptxas serialises wgmma", kernels(lambda k: k.is_serialised)
    thin = {(each.kernel.hash, each.programs) for each in launches if each.has_a_thin_wave}
    yield "decode matmuls with a second wave under half full", len(thin)
    attention = {
        each.constants["ROWS"]: each.code.loops("MMA")[0]
        for each in launches
        if each.kernel.name == "_attend" and each.constants["HEAD_DIM"] == 128
    }
    for rows, loop in sorted(attention.items()):
        yield f"instructions in attention's unmasked loop, for {rows} queries", len(loop)


GROUPS: dict[str, Callable[[], Counts]] = {
    each.__name__: each for each in (forks, selection, launches, lora, code)
}
