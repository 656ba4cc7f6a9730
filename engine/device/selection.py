"""Chooses the device, and says in words why a GPU cannot be used."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..config import EngineConfig
from ..errors import StartupError
from .memory import is_out_of_memory

_DEVICE_FILES = Path("/dev")
_DRIVER_VERSION = Path("/sys/module/nvidia/version")


def choose_device(config: EngineConfig) -> torch.device:
    """The device to run on: never the CPU beside a paid-for GPU, unless the operator says so."""
    if config.device == "cpu" or (config.device == "auto" and not _has_gpu()):
        return torch.device("cpu")
    try:
        # The least call that starts a context.
        torch.cuda.mem_get_info()
    # A build of torch without CUDA asserts.
    except (RuntimeError, AssertionError) as error:
        raise StartupError(
            f"the GPU cannot be used ({_first_line(error)}). {_remedy()}, or set DEVICE=cpu"
        ) from error
    if torch.cuda.get_device_capability() < (8, 0):
        raise StartupError(f"{torch.cuda.get_device_name()} is too old: use an Ampere or later GPU")
    return torch.device("cuda")


@contextmanager
def gpu_faults_end_the_start(device: torch.device) -> Iterator[None]:
    """Turns a GPU's faults, which torch and Triton raise as RuntimeErrors, into StartupErrors."""
    try:
        yield
    except RuntimeError as error:
        if device.type != "cuda":
            raise
        if "C compiler" in str(error):
            raise StartupError(
                "Triton needs a C compiler: install gcc and Python's headers"
            ) from error
        advice = "lower GPU_MEMORY_UTILIZATION" if is_out_of_memory(error) else "try another GPU"
        raise StartupError(
            f"the GPU failed as the model loaded ({_first_line(error)}), with {_driver()}: {advice}"
        ) from error


def _has_gpu() -> bool:
    rented = os.environ.get("RUNPOD_GPU_COUNT", "").strip() not in ("", "0")
    return rented or any(_DEVICE_FILES.glob("nvidia[0-9]*")) or torch.cuda.is_available()


def _remedy() -> str:
    if not torch.version.cuda:
        return f"This machine has {_driver()}: install a CUDA build of torch"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    hidden = "" if visible is None else f", and CUDA_VISIBLE_DEVICES is {visible!r}"
    return (
        f"This machine has {_driver()}{hidden}: use one whose driver supports CUDA "
        f"{torch.version.cuda} (on RunPod, see the endpoint's allowed CUDA versions)"
    )


def _driver() -> str:
    if not _DRIVER_VERSION.exists():
        return "no NVIDIA driver that states its version"
    return f"NVIDIA driver {_DRIVER_VERSION.read_text().strip()}"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
