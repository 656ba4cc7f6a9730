"""`prong plan`: what a card would hold of a model, from its config alone."""

import re

from prong.engine.config import EngineConfig
from prong.engine.errors import StartupError
from prong.engine.model_parts import find_parts
from prong.service.startup import import_torch

_GIB = 2**30
# What CUDA's context has taken by the time that a worker plans.
_CONTEXT_BYTES = _GIB // 2
_LENGTHS = (2048, 8192, 32768)


def card_bytes(size: str) -> int:
    """What torch reports of a card that is sold as "24" or "24GB", or has just "22GiB"."""
    match = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?(gb?|gib|mib)?", size.strip().lower())
    if not match or float(match[1]) < 1:
        raise StartupError(f"--gpu is {size!r}: give a size such as 24, 22GiB or 23034MiB")
    number = float(match[1])
    # A card reports a little less than it is sold as: 23.5 GiB for 24 GB, and 79 for 80.
    sold = number - max(0.5, 0.012 * number)
    return int(_GIB * {"gib": number, "mib": number / 1024}.get(match[2], sold))


def run_plan(config: EngineConfig, size: str) -> int:
    """Prints the plan that a worker would make on a card of that size. Returns 1 if there is none.

    Raises StartupError for a model that no card could run.
    """
    total = card_bytes(size)
    found = find_parts(config)
    model = found.model
    import_torch(whole=False)
    import torch

    from prong.engine.execution.budget import choose_dtype, usable_on_gpu
    from prong.engine.memory_plan import plan_memory

    dtype = choose_dtype(config, model, torch.device("cuda"))
    usable = usable_on_gpu(config, total, free=total - _CONTEXT_BYTES)
    card = f"a GPU that reports {total / _GIB:.1f} GiB"
    try:
        plan = plan_memory(found, dtype, False, usable)
    except StartupError as error:
        print(f"{config.model} does not fit {card}: {error}.")
        return 1
    capacity, spare = plan.capacity, total - sum(plan.parts.values())
    lengths = [length for length in _LENGTHS if length < capacity.context] + [capacity.context]
    parts = (f"{name} {size / _GIB:.1f}" for name, size in (plan.parts | {"spare": spare}).items())
    print(f"{config.model} fits {card}.")
    print(f"Context:  {capacity.context:,} tokens, of the model's {model.max_context:,}")
    print("At once: ", "\n          ".join(map(capacity.describe_room, lengths)))
    print(f"A step:   up to {capacity.prefill_tokens:,} prompt tokens, {capacity.rows:,} sequences")
    print("GiB:     ", ", ".join(parts))
    for part in plan.left_out:
        print(f"No room for {part}.")
    if plan.advice:
        print(f"{plan.advice}.")
    return 0
