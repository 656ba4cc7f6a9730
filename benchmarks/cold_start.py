"""Prints a new worker's seconds to its first token, beside those of importing torch and CUDA.

scripts/gpu -m benchmarks.cold_start [COMMIT] [--model SHAPE_OR_FOLDER] [--jobs JOB ...]

The worker is `python handler.py` with RunPod's SDK, and its job is already in a loopback queue.
Each figure is the fastest run's, so the first run can fill the caches. On the virtual GPU the
device does no work: see benchmarks/idle_gpu.py.
"""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import children
from benchmarks.launch import Launched
from benchmarks.loopback import LoopbackQueue
from benchmarks.offline import ROOT
from benchmarks.shapes import SHAPES
from tests.virtual_gpu import is_virtual

# Qwen3-8B's vocabulary and depth, with next to no weights.
_SHAPES = SHAPES | {"narrow": replace(SHAPES["tiny"], vocab=151936, layers=36)}
_ONE_TOKEN = {"max_tokens": 1, "ignore_eos": True}
_CHAT = {"messages": [{"role": "user", "content": "Name a colour."}], **_ONE_TOKEN}
JOBS = {
    "prompt": {"prompt": "Name a colour.", **_ONE_TOKEN},
    "chat": _CHAT,
    "openai": {"openai_route": "/v1/chat/completions", "openai_input": _CHAT},
}
_FLOOR = """
import os, time, torch
if has_gpu := torch.cuda.is_available():
    torch.cuda.mem_get_info()
major, minor = torch.cuda.get_device_capability() if has_gpu else (0, 0)
print(time.monotonic(), time.process_time(), 10 * major + minor, flush=True)
os._exit(0)
"""
_IDLE_GPU = "from benchmarks import idle_gpu; idle_gpu.plug_in()\n"
# With an empty cache, the first run compiles every kernel.
_LONGEST_START_S = 600


class Timing(NamedTuple):
    seconds: float
    # Of the one process, in all its threads.
    cpu_seconds: float
    ready_line: str = ""


def time_floor() -> tuple[Timing, int]:
    """Importing torch and starting CUDA, and the GPU's compute capability: 0 with none."""
    command = [sys.executable, "-c", _IDLE_GPU + _FLOOR if is_virtual() else _FLOOR]
    began = time.monotonic()
    ended, cpu_seconds, capability = subprocess.check_output(command).split()
    return Timing(float(ended) - began, float(cpu_seconds)), int(capability)


def time_worker(tree: Path, job_input: object, **settings: str) -> Timing:
    """From the launch of the tree's worker until the queue has its job's token."""
    handler = str(ROOT / "handler.py")
    idly = f"{_IDLE_GPU}import runpy; runpy.run_path({handler!r}, run_name='__main__')"
    arguments = ["-c", idly] if is_virtual() else [handler]
    settings["PYTHONPATH"] = children.environment(tree, {})["PYTHONPATH"]
    with LoopbackQueue() as queue:
        job, began = queue.submit(job_input), time.monotonic()
        with Launched("-P", *arguments, **queue.environment(), **settings) as worker:
            process = worker.process

            def has_posted() -> bool:
                return bool(job.chunks or job.results) or process.poll() is not None

            queue.wait(has_posted, _LONGEST_START_S)
            seconds = time.monotonic() - began
            cpu_seconds = sum(psutil.Process(process.pid).cpu_times()[:2]) if job.worker else 0
            queue.wait(lambda: job.results or process.poll() is not None)
            if not job.results or "error" in job.results[0]:
                sys.exit(f"The job failed: {job.results}\n{worker.log()}")
            [ready_line] = re.findall(r"is ready .*", worker.log())
    return Timing(seconds, cpu_seconds, ready_line)


def model_folder(name: str, work: Path) -> Path:
    """The named folder, or else one of that shape, which is written the first time."""
    if name not in _SHAPES:
        return Path(name).absolute()
    if not children.is_written(work / name):
        # In a child, so that the GPU's memory is given back.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(_write_model, (name, work / name))
    return work / name


def _write_model(shape: str, folder: Path) -> None:
    from benchmarks.synthetic_model import write_model

    write_model(_SHAPES[shape], folder)


def source_tree(name: str | None, scratch: Path) -> Path:
    """This tree, a folder that holds another, or a commit, with its bytecode."""
    tree = Path(name or ROOT).absolute()
    if name and not tree.is_dir():
        from benchmarks.counts.__main__ import export

        export(name, tree := scratch)
    children.run_module("compileall", "-q", *(tree / each.name for each in children.SOURCES))
    return tree


def main() -> None:
    arguments = _parser().parse_args()
    work = arguments.work.absolute()
    model = model_folder(arguments.model, work)
    floor, capability = time_floor()
    # As in the image. The virtual GPU's own cache, which its tests share, must keep its PTX.
    if not os.environ.get("TRITON_CACHE_DIR"):
        os.environ["TRITON_STORE_BINARY_ONLY"] = "1"
    own_cache = work / "kernels" / model.name / Path(arguments.commit or "tree").name
    cache = os.environ.get("TRITON_CACHE_DIR") or str(own_cache)
    if capability and not (arguments.commit or Path(cache).exists()):
        children.precompile(model, cache, capability)
    settings = {"MODEL_NAME": str(model), "TRITON_CACHE_DIR": cache}
    runs: dict[str, list[Timing]] = {job: [] for job in arguments.jobs}
    with tempfile.TemporaryDirectory() as scratch:
        tree = source_tree(arguments.commit, Path(scratch))
        for _ in range(arguments.repeats):
            for job, timings in runs.items():
                timings.append(time_worker(tree, JOBS[job], **settings))
                print(f"{job}: {timings[-1].seconds:.2f} s", file=sys.stderr, flush=True)
            floor = min(floor, time_floor()[0])
    print(f"{'':8}{'seconds':>8}{'ratio':>7}{'CPU':>7}")
    for name, best in {"floor": floor, **{job: min(each) for job, each in runs.items()}}.items():
        figures = f"{best.seconds:8.2f}{best.seconds / floor.seconds:7.2f}{best.cpu_seconds:7.2f}"
        print(f"{name:8}{figures}  {best.ready_line}".rstrip())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("commit", nargs="?", help="or a folder; by default, the working tree")
    parser.add_argument("--model", default="narrow", help=f"a folder, or {', '.join(_SHAPES)}")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=["prompt", "chat"])
    parser.add_argument("--repeats", type=int, default=2, help="runs of each job")
    parser.add_argument(
        "--work", type=Path, default=ROOT / "build/cold-start", help="keeps the model and kernels"
    )
    return parser


if __name__ == "__main__":
    main()
