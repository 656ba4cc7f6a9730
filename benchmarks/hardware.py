"""The child process that measures what the floor rests on: the least start-up, and two rates."""

import math
import platform
import time
from collections.abc import Callable

import torch
import triton.language  # noqa: F401  Importing it is part of the least start-up.
from tokenizers import Tokenizer

from benchmarks.protocol import VIRTUAL_GPU, Plan, report, report_cold_start


def main(plan: Plan) -> None:
    on_gpu = torch.cuda.is_available()
    torch.set_default_device("cuda" if on_gpu else "cpu")
    torch.zeros(1).item()
    Tokenizer.from_file(f"{plan.model}/tokenizer.json")
    report_cold_start(plan)

    device = torch.cuda.get_device_name() if on_gpu else f"{platform.machine()} CPU"
    is_card = on_gpu and device != VIRTUAL_GPU
    size, side, dtype = (2**32, 8192, torch.bfloat16) if is_card else (2**26, 512, torch.float32)
    source = torch.ones(size, dtype=torch.uint8)
    target, matrix = torch.empty_like(source), torch.randn(side, side, dtype=dtype)
    machine = {
        "device": device,
        "capability": card_capability() if on_gpu else None,
        "cuda": torch.version.cuda if on_gpu else None,
        "bytes_per_second": 2 * size / _least_seconds(lambda: target.copy_(source)),
        "flops": 2 * side**3 / _least_seconds(lambda: matrix @ matrix),
    }
    report("machine", machine)


def card_capability() -> int:
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor


def _least_seconds(work: Callable[[], torch.Tensor], rounds: int = 3, calls: int = 10) -> float:
    least = math.inf
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(calls):
            result = work()
        # Reading a value waits for the device.
        result.view(-1)[0].item()
        least = min(least, (time.perf_counter() - start) / calls)
    return least


if __name__ == "__main__":
    main(Plan.from_arguments())
