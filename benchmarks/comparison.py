"""What the benchmarks on real weights share. MODEL_NAME and the other settings apply to them."""

import argparse
import math
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from benchmarks.client import Client
from benchmarks.protocol import Figures, as_json


class Timed(NamedTuple):
    seconds: float
    value: Any


def read_arguments(description: str | None, tokens: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--repeats", type=_positive, default=5, help="default: %(default)s")
    parser.add_argument(
        "--tokens", type=_positive, default=tokens, help="each answer's limit (%(default)s)"
    )
    return parser.parse_args()


def best_of(repeats: int, rivals: Mapping[str, Callable[[], Any]]) -> dict[str, Timed]:
    """Each rival's fastest run. They take turns, so that a busy spell slows all alike."""
    best = dict.fromkeys(rivals, Timed(math.inf, None))
    for _ in range(repeats):
        for name, work in rivals.items():
            start = time.perf_counter()
            value = work()
            if (seconds := time.perf_counter() - start) < best[name].seconds:
                best[name] = Timed(seconds, value)
    return best


def print_results(client: Client, arguments: argparse.Namespace, cases: Figures) -> None:
    setting = {"model": client.config.model, "device": client.engine.device_type}
    sys.stdout.buffer.write(as_json(setting | vars(arguments) | {"cases": cases}))


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("should be at least 1")
    return int(text)
