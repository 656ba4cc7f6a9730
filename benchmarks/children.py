"""Runs each system in a process of its own: its start is timed, and it gets the whole GPU."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import orjson

from benchmarks.protocol import MARK, Figures, Plan

_ROOT = Path(__file__).parents[1]


def measure(module: str, plan: Plan, site: Path | None = None, **variables: object) -> Figures:
    """What the child reported, with an `error` too if it failed. Its output goes to stderr."""
    argument = orjson.dumps(replace(plan, launched=time.monotonic())).decode()
    figures: Figures = {}
    with subprocess.Popen(
        [sys.executable, "-m", module, argument],
        env=_environment(site, variables),
        stdout=subprocess.PIPE,
        errors="replace",
    ) as child:
        for line in child.stdout or ():
            print(line, end="", file=sys.stderr)
            if MARK in line:
                figures |= orjson.loads(line.partition(MARK)[2])
    if child.returncode:
        figures["error"] = f"{module} exited with status {child.returncode}"
    return figures


def run_module(module: str, *arguments: object, **variables: object) -> None:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    subprocess.run(command, env=_environment(None, variables), stdout=sys.stderr, check=True)


def measure_prong(plan: Plan, scratch: Path, *, on_gpu: bool) -> Figures:
    """From what an image holds: bytecode, and the kernels that can be compiled with no GPU."""
    run_module("compileall", "-q", *(_ROOT / name for name in ("prong", "engine", "kernels")))
    cache = os.environ.get("TRITON_CACHE_DIR")
    if not cache:
        cache = str(scratch / "prong-kernels")
        if on_gpu:
            no_gpu = {"TRITON_CACHE_DIR": cache, "CUDA_VISIBLE_DEVICES": ""}
            run_module("builder.precompile", plan.model, **no_gpu)
    return measure("benchmarks.ours", plan, TRITON_CACHE_DIR=cache)


def has_vllm() -> bool:
    return find_spec("vllm") is not None


def measure_vllm(plan: Plan, scratch: Path, site: Path | None) -> Figures:
    """With empty compile caches, since it can fill them only on a GPU."""
    caches = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    variables = {name: str(scratch / name.lower()) for name in caches}
    variables["VLLM_NO_USAGE_STATS"] = "1"
    if site and not (site / "flashinfer").exists():
        variables["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    return measure("benchmarks.vllm_peer", plan, site, **variables)


def _environment(site: Path | None, variables: dict[str, object]) -> dict[str, str]:
    folders = filter(None, (site, _ROOT, os.environ.get("PYTHONPATH")))
    path = os.pathsep.join(map(str, folders))
    return (
        os.environ | {name: str(value) for name, value in variables.items()} | {"PYTHONPATH": path}
    )
