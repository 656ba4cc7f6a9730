"""What a feature tells the benchmark: its files, each system's settings, and its jobs."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from benchmarks import children
from benchmarks.protocol import Figures, Plan
from benchmarks.report import figure, number, ratio, table
from benchmarks.shapes import SHAPES
from benchmarks.workloads import Workload

# The child process that times each system.
TIMERS = {"prong": "benchmarks.features.time_prong", "vllm": "benchmarks.features.time_vllm"}


@dataclass(frozen=True)
class Setup:
    """One start of a system, and the workloads that are timed on it."""

    model: Path
    # Keywords of that system's `LLM`.
    settings: Mapping[str, Any]
    workloads: Mapping[str, Workload]
    # The folder of each adapter that a job names, for a system whose settings do not say.
    adapters: Mapping[str, str] = field(default_factory=dict)


class Feature(ABC):
    """`model` is the plain model's folder, which has its shape's name."""

    name: ClassVar[str]

    def __init__(self, model: Path) -> None:
        self.model, self.shape = model, SHAPES[model.name]
        self.folder = model.with_name(f"{model.name}-{self.name}")

    @abstractmethod
    def write(self, folder: Path) -> None:
        """Writes what will lie in `self.folder`. Only this may import torch."""

    @abstractmethod
    def prong(self) -> list[Setup]: ...

    @abstractmethod
    def vllm(self) -> Setup: ...

    def absent(self, system: str) -> str:
        """Why that system cannot be timed with this shape, if it cannot."""
        return ""

    def tables(self, results: Figures) -> list[str]:
        """From each system's figures by workload, the plain workloads' included."""
        rows = [["Seconds", "Prong", "vLLM", "vLLM / Prong"]]
        for name in self.workloads("prong"):
            prong, vllm = (figure(results, system, name, "seconds") for system in TIMERS)
            rows.append([f"`{name}`", number(prong), number(vllm), ratio(vllm, prong)])
        return [table(rows)]

    def workloads(self, system: str) -> list[str]:
        setups = self.prong() if system == "prong" else [self.vllm()]
        return [name for setup in setups for name in setup.workloads]

    def plan(self, plain: Plan, names: list[str]) -> Plan:
        return replace(plain, feature=self.name, names=names)

    def provide_files(self) -> None:
        """In a process of its own, which gives the card's memory back."""
        if not self.folder.exists():
            children.run_module("benchmarks.features.write", self.name, self.model)

    def write_whole(self) -> None:
        """Whenever the process is killed, the folder is whole or missing."""
        draft = self.folder.with_name(f"{self.folder.name}-draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        self.write(draft)
        draft.rename(self.folder)
