"""The child process that says what the card, the software and the settings are."""

import os
import platform
import shutil
import subprocess
import sys
from importlib.metadata import version

import psutil
import torch

from benchmarks.hardware import card_capability
from benchmarks.ours import changed_settings
from benchmarks.protocol import announce, report
from prong.config.settings import Settings

_LIBRARIES = ("torch", "triton", "transformers", "numpy")
_VARIABLES = ("PRONG_DEPENDENT_LAUNCH", "CUDA_LAUNCH_BLOCKING", "VLLM_BATCH_INVARIANT")


def main() -> None:
    announce("card")
    versions = {"Python": platform.python_version(), "CUDA": torch.version.cuda}
    versions |= {name: version(name) for name in _LIBRARIES}
    settings = changed_settings(Settings.read().engine_config(on_platform=False))
    settings |= {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    host = {
        "driver": _driver(),
        "versions": versions,
        "settings": dict(sorted(settings.items())),
        "cores": len(os.sched_getaffinity(0)),
        "host_memory": psutil.virtual_memory().total,
    }
    # Apart, since a report on a card that cannot be opened needs these most.
    report("host", host)
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU. With none, run this command through scripts/gpu.")
    card = torch.cuda.get_device_properties(0)
    figures = {
        "device": card.name,
        "capability": card_capability(),
        "memory": card.total_memory,
        "multiprocessors": card.multi_processor_count,
    }
    report("card", figures)


def _driver() -> str:
    if not shutil.which("nvidia-smi"):
        return "unknown"
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]


if __name__ == "__main__":
    main()
