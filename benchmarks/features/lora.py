"""Jobs that are spread over several adapters and none."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from benchmarks.features.feature import Feature, Setup
from benchmarks.workloads import WORKLOADS, Job, Workload

_RANK = 16
_ADAPTERS = [f"adapter{index}" for index in range(4)]


@dataclass(frozen=True)
class _Adapted(Workload):
    """Its jobs name each adapter in turn, and then none."""

    def inputs(self, attempt: str) -> list[Job]:
        choices = itertools.cycle([*({"model": name} for name in _ADAPTERS), {}])
        return [job | next(choices) for job in super().inputs(attempt)]


_WORKLOADS = {f"{name}+lora": _Adapted(**vars(WORKLOADS[name])) for name in ("single", "chat")}


class Lora(Feature):
    name = "lora"

    def write(self, folder: Path) -> None:
        from benchmarks.synthetic_adapter import write_adapter

        for seed, name in enumerate(_ADAPTERS):
            write_adapter(self.model, folder / name, _RANK, seed)

    def prong(self) -> list[Setup]:
        settings = {"speculation": False, "lora_modules": self._folders()}
        return [Setup(self.model, settings, _WORKLOADS)]

    def vllm(self) -> Setup:
        # With its default of one slot, adapters could not share a step.
        settings = {"enable_lora": True, "max_lora_rank": _RANK, "max_loras": len(_ADAPTERS)}
        return Setup(self.model, settings, _WORKLOADS, self._folders())

    def _folders(self) -> dict[str, str]:
        return {name: str(self.folder / name) for name in _ADAPTERS}
