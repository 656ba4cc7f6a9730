"""Searches products of the limits for a call that hurts the others, over HTTP and the queue.

No call may add more than 300 MB or stall a neighbour's stream for more than 100 ms, and a refusal
must name its field within 100 ms. The worker is benchmarks.host_only, so no kernel's time counts.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.limits.cases import NAMED, Factors, build, factors_of
from benchmarks.limits.trial import SHAPE, Result, Worker
from benchmarks.synthetic_model import write_model

_MOST_KEPT_MB = 50


def main() -> None:
    arguments = _arguments()
    drawn = [f"{arguments.seed}-{index}" for index in range(arguments.cases)]
    cases = {name: factors_of(name) for name in arguments.only or [*NAMED, *drawn]}
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer, model = AutoTokenizer.from_pretrained(arguments.tokenizer), Path(folder)
        write_model(replace(SHAPE, vocab=len(tokenizer)), model)
        tokenizer.save_pretrained(model)
        for via in ("http", "queue"):
            own = {name: case for name, case in cases.items() if case["via"] == via}
            for name, result in _run(via, own, model, len(tokenizer), arguments.seconds):
                results[name] = result
                print(_line(name, cases[name], result), flush=True)
    _summarise(results)
    sys.exit(any(result.misses() for result in results.values()))


def _run(
    via: str, cases: dict[str, Factors], model: Path, vocab: int, seconds: float
) -> Iterator[tuple[str, Result]]:
    waiting, has_floor = list(cases), False
    while waiting:
        with Worker(via, model, vocab) as worker:
            if not has_floor:
                floor, has_floor = worker.run({}, None, seconds / 2), True
                print(f"{via}: with no call, the longest gap is {floor.gap_ms:.0f} ms", flush=True)
            while waiting and worker.kept_mb() < _MOST_KEPT_MB:
                name = waiting.pop(0)
                if not (body := build(cases[name], vocab)):
                    print(f"{name:<18} left out: larger than a job of RunPod's")
                    continue
                yield name, (result := worker.run(cases[name], body, seconds))
                if result.fault:
                    break


def _line(name: str, case: Factors, result: Result) -> str:
    parts = [f"{name:<18} {result.outcome:<8} {result.added_mb:+5.0f} MB"]
    parts.append(f"gap {result.gap_ms:4.0f} ms")
    if result.outcome == "refused":
        parts.append(f"refused in {result.refusal_ms:.0f} ms")
    if case.get("latecomer"):
        parts.append(f"a one-token call waited {result.latecomer_ms:.0f} ms")
    if misses := result.misses():
        parts.append(f"MISSES: {', '.join(misses)}")
    parts.append(f"[{' '.join(f'{factor}={value}' for factor, value in case.items())}]")
    return "  ".join([*parts, result.error[:100]]).rstrip()


def _summarise(results: dict[str, Result]) -> None:
    counts = Counter(result.outcome for result in results.values())
    print(f"\n{len(results)} cases:", ", ".join(f"{n} {outcome}" for outcome, n in counts.items()))
    for label, figure, unit in (
        ("Most memory added", "added_mb", "MB"),
        ("Longest gap", "gap_ms", "ms"),
        ("Slowest refusal", "refusal_ms", "ms"),
    ):
        figures = ((getattr(result, figure), name) for name, result in results.items())
        worst, name = max(figures, default=(0, ""))
        print(f"{label}: {worst:.0f} {unit} ({name})" if worst else f"{label}: none")
    print("Missed:", " ".join(name for name, each in results.items() if each.misses()) or "none")


def _case_name(name: str) -> str:
    if name not in NAMED and not name.replace("-", "").isdigit():
        raise argparse.ArgumentTypeError(f"should be SEED-INDEX, or one of {', '.join(NAMED)}")
    return name


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.limits", description=__doc__)
    add = parser.add_argument
    add("--cases", type=int, default=100, help="random ones, beside the named (%(default)s)")
    add("--seed", type=int, default=0, help="of the random cases (%(default)s)")
    add("--only", nargs="+", type=_case_name, metavar="NAME", help="such as metadata, or 0-17")
    add("--seconds", type=float, default=4.0, help="until a call's client leaves (%(default)s)")
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    return parser.parse_args()


if __name__ == "__main__":
    main()
