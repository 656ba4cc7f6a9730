"""A lower bound on a workload's time, from bytes and operations alone.

A prompt is prefilled once and read once a step for all its choices. Each part costs the larger of
its memory time and its arithmetic time; launches, sampling and the host cost nothing. All
the tokens of a step may choose the same experts, so only one token's are read.
"""

from benchmarks.protocol import COLD_START, Figures, Plan
from benchmarks.shapes import Shape
from benchmarks.workloads import Workload


def floors(plan: Plan, shape: Shape, hardware: Figures) -> Figures:
    """By workload, from what `benchmarks.hardware` reported."""
    rates = hardware["machine"]["bytes_per_second"], hardware["machine"]["flops"]
    return {COLD_START: hardware[COLD_START]} | {
        name: {"seconds": floor_seconds(workload, shape, *rates)}
        for name, workload in plan.workloads().items()
    }


def floor_seconds(workload: Workload, shape: Shape, bandwidth: float, flops: float) -> float:
    """The rates are bytes and operations a second."""
    cache_bytes = 4 * shape.attention_layers * shape.key_width
    pair_flops = 4 * shape.attention_layers * shape.query_width
    weights = shape.body_weights + shape.head_weights
    rows = workload.width
    attention = operations = steps = 0.0
    for job in workload.inputs(""):
        prompt, decoded = len(job["prompt"]), job["sampling_params"]["max_tokens"] - 1
        # Beams may share all of their output.
        own_tokens = 0 if workload.uses_beams else rows * decoded / 2
        operations += 2 * (prompt * shape.body_weights + rows * decoded * weights)
        attention += pair_flops * prompt**2 / 2 / flops
        attention += decoded * prompt * max(cache_bytes / bandwidth, rows * pair_flops / flops)
        attention += decoded * own_tokens * cache_bytes / bandwidth
        # Each recurrent state is written every step, and read unless beams share a parent.
        state_passes = 1 if workload.uses_beams else 2
        attention += decoded * rows * state_passes * shape.state_bytes / bandwidth
        steps += (decoded + 1) / workload.concurrency
    weight_bytes = shape.body_weights * shape.bits / 8 + 2 * shape.head_weights
    # FP8 tensor cores do twice the operations.
    matmul_flops = flops * (2 if shape.form == "fp8" else 1)
    return attention + max(steps * weight_bytes / bandwidth, operations / matmul_flops)
