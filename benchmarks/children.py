"""Runs each system in a process of its own: its start is timed, and it gets the whole GPU."""

import os
import subprocess
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import orjson

from benchmarks.offline import ROOT
from benchmarks.protocol import MARK, Figures, Plan

SOURCES = [ROOT / name for name in ("prong", "engine", "kernels")]


def measure(module: str, plan: Plan, site: Path | None = None, **variables: object) -> Figures:
    """What the child reported, with an `error` too if it failed. Its output goes to stderr."""
    figures: Figures = {}
    with subprocess.Popen(
        [sys.executable, "-m", module, plan.as_argument()],
        env=environment(site, variables),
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
    subprocess.run(command, env=environment(None, variables), stdout=sys.stderr, check=True)


def is_written(model: Path) -> bool:
    """`benchmarks.synthetic_model` writes the tokenizer last."""
    return (model / "tokenizer.json").exists()


def compile_bytecode() -> None:
    run_module("compileall", "-q", *SOURCES)


def precompile(model: object, cache: object, capability: int) -> None:
    no_gpu = {"TRITON_CACHE_DIR": cache, "CUDA_VISIBLE_DEVICES": ""}
    run_module("builder.precompile", model, "--targets", capability, **no_gpu)


def prepare_prong(plan: Plan, scratch: Path, capability: int | None) -> dict[str, str]:
    """Makes what an image holds: bytecode, and the kernels that can be compiled with no GPU.

    Returns the variables that lead to them.
    """
    compile_bytecode()
    cache = os.environ.get("TRITON_CACHE_DIR")
    if not cache:
        cache = str(scratch / "prong-kernels")
        if capability:
            precompile(plan.model, cache, capability)
    return {"TRITON_CACHE_DIR": cache}


def has_vllm() -> bool:
    return find_spec("vllm") is not None


def vllm_variables(scratch: Path, site: Path | None) -> dict[str, str]:
    """Its compile caches start empty, since it can fill them only on a GPU."""
    caches = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    variables = {name: str(scratch / name.lower()) for name in caches}
    variables["VLLM_NO_USAGE_STATS"] = "1"
    if site and not (site / "flashinfer").exists():
        variables["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    return variables


def environment(site: Path | None, variables: Mapping[str, object]) -> dict[str, str]:
    folders = filter(None, (site, ROOT, os.environ.get("PYTHONPATH")))
    path = os.pathsep.join(map(str, folders))
    return (
        os.environ | {name: str(value) for name, value in variables.items()} | {"PYTHONPATH": path}
    )
