"""Prints the host's CPU time a token, in microseconds, with the kernels skipped.

python -m benchmarks.counts.host [COMMIT] [--only CASE ...] [--via INTERFACE ...]

With a commit, its product and the working tree's take turns. Each one's cheapest run counts.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import orjson
import transformers

from benchmarks.counts.commits import ROOT, export
from benchmarks.interfaces import Run, through_http, through_queue
from benchmarks.launch import ON_LOOPBACK, Launched
from benchmarks.loopback import LoopbackQueue
from benchmarks.shapes import SHAPES
from benchmarks.synthetic_model import write_model
from benchmarks.workloads import WORKLOADS, Job, Workload

# Without -P, the current folder's product would come before a commit's.
PROCESS = ("-P", "-m", "benchmarks.counts.host_process")
_SIZES = {"KV_CACHE_TOKENS": "400000", "MAX_NUM_BATCHED_TOKENS": "8192", "MAX_CONCURRENCY": "1024"}
POST_S = 0.03
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FIELDS = {"name": {"type": "string"}, "count": {"type": "integer"}, "sold": {"type": "boolean"}}
_ITEM = {"type": "object", "properties": _FIELDS, "required": [*_FIELDS]}
# No answer is short enough to end before its limit.
_SCHEMA = {"type": "array", "items": _ITEM | {"additionalProperties": False}, "minItems": 40}
_KINDS: dict[str, Job] = {
    "plain": {},
    "stream": {},
    "logprobs": {"logprobs": 5},
    "schema": {"structured_outputs": {"json": _SCHEMA}},
}
CASES = {
    f"{kind}_{jobs}": Workload(
        jobs, jobs, (64, 64), (256, 256), {"temperature": 0.85, **fields}, stream=kind == "stream"
    )
    for jobs in (256, 1024)
    for kind, fields in _KINDS.items()
} | {name: WORKLOADS[name] for name in ("single", "chat", "fanout", "beam", "beam_wide")}

# Runs jobs, that many at a time, and returns their CPU seconds and their tokens.
Meter = Callable[[list[Job], int], tuple[float, int]]


@contextmanager
def stand_in_settings(tokenizer_name: str) -> Iterator[dict[str, str]]:
    """A worker's settings, for a model of one layer that has this tokenizer."""
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as model:
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
        write_model(replace(SHAPES["tiny"], layers=1, vocab=len(tokenizer)), Path(model))
        tokenizer.save_pretrained(model)
        yield _SIZES | {"MODEL_NAME": model, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}


@contextmanager
def _handler(settings: dict[str, str]) -> Iterator[Meter]:
    def meter(jobs: list[Job], concurrency: int) -> tuple[float, int]:
        assert child.stdin and child.stdout
        child.stdin.write(orjson.dumps([jobs, concurrency]) + b"\n")
        child.stdin.flush()
        for line in child.stdout:
            if line.startswith(b"COST"):
                return float(line.split()[1]), int(line.split()[2])
        sys.exit("The handler's process ended.")

    command, pipe = [sys.executable, *PROCESS, "handler"], subprocess.PIPE
    with subprocess.Popen(command, env=os.environ | settings, stdin=pipe, stdout=pipe) as child:
        yield meter


@contextmanager
def _http(settings: dict[str, str]) -> Iterator[Meter]:
    with Launched(*PROCESS, "serve", **settings, **ON_LOOPBACK) as server:
        yield partial(metered, server, partial(through_http, server.wait_for_server()))


@contextmanager
def _queue(settings: dict[str, str]) -> Iterator[Meter]:
    with LoopbackQueue() as queue, Launched(*PROCESS, **settings, **queue.environment()) as worker:
        worker.wait_for_worker()
        yield partial(metered, worker, partial(through_queue, queue, POST_S, False))


def metered(child: Launched, run: Run, jobs: list[Job], concurrency: int) -> tuple[float, int]:
    began, tokens = _host_seconds(child), run(jobs, concurrency)
    # A job's result is posted after its last chunk.
    time.sleep(10 * POST_S)
    return _host_seconds(child) - began, tokens


def _host_seconds(child: Launched) -> float:
    logged = len(child.log())
    child.process.send_signal(signal.SIGUSR1)
    while not (found := re.search(r"CPU (\S+)\n", child.log()[logged:])):
        if child.process.poll() is not None:
            sys.exit(child.log())
        time.sleep(0.01)
    return float(found[1])


INTERFACES = {"handler": _handler, "http": _http, "queue": _queue}


def _costs(meters: list[Meter], name: str, workload: Workload, repeats: int) -> list[float]:
    """Each meter's microseconds a token."""
    costs = []
    for attempt in range(repeats):
        jobs = workload.inputs(f"{name}{attempt}")
        runs = (meter(jobs, workload.concurrency) for meter in meters)
        costs.append([1e6 * seconds / tokens for seconds, tokens in runs])
    return [min(each) for each in zip(*costs, strict=True)]


def main() -> None:
    arguments = _arguments()
    with (
        stand_in_settings(arguments.tokenizer) as settings,
        tempfile.TemporaryDirectory() as exported,
    ):
        paths = {"now": str(ROOT)}
        if arguments.commit:
            export(arguments.commit, Path(exported))
            paths = {arguments.commit: f"{exported}{os.pathsep}{ROOT}", **paths}
        print(f"{'':24}", *(f"{name:>9}" for name in paths))
        for via in arguments.via:
            with ExitStack() as stack:
                opened = (INTERFACES[via](settings | {"PYTHONPATH": at}) for at in paths.values())
                meters = [*map(stack.enter_context, opened)]
                # The queue's stand-in for a caller reads one choice.
                for name in (n for n in arguments.only if via != "queue" or CASES[n].width == 1):
                    workload = CASES[name].varied(0, arguments.scale)
                    costs = _costs(meters, name, workload, arguments.repeats)
                    ratio = [f"{costs[0] / costs[1]:7.2f}x"] if arguments.commit else []
                    print(f"{via:9}{name:15}", *(f"{c:9.2f}" for c in costs), *ratio, flush=True)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("commit", nargs="?", help="to compare the working tree with")
    add("--only", nargs="+", choices=CASES, default=list(CASES))
    add("--via", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    add("--repeats", type=int, default=3, help="the first also warms up (%(default)s)")
    add("--scale", type=float, default=1.0, help="multiplies jobs and lengths")
    add("--tokenizer", default=TOKENIZER, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.scale <= 0 or arguments.repeats < 1:
        parser.error("--scale and --repeats should be above 0")
    return arguments


if __name__ == "__main__":
    main()
