"""The command line. It imports nothing from the offline pack, which is not yet unpacked."""

import argparse
import math
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.acceptance import add_acceptance
from benchmarks.offline import ROOT
from benchmarks.shapes import SHAPES

STAGES = (
    "job",
    "tests",
    "floor",
    "times",
    "profile",
    "tuning",
    "sweep",
    "vllm",
    "memcheck",
    "racecheck",
    "drafts",
    "vllm-drafts",
    "lora",
    "vllm-lora",
    "images",
    "vllm-images",
)
_REHEARSAL_SCALE = 0.01

_DESCRIPTION = """\
Gets everything from a card, offline, most valuable first, and writes one report. Each call ends
in time, and the next resumes. Arguments after -- go to pytest. The exit status is 75 while work
remains, and then 1 if anything failed."""


@dataclass(frozen=True)
class Options:
    shape: str
    minutes: float
    stages: list[str]
    again: list[str]
    swept: list[str]
    vllm: Path | None
    work: Path
    out: Path | None
    commit: str | None
    acceptance: float
    pytest_arguments: list[str]

    @property
    def is_rehearsal(self) -> bool:
        """It goes through every stage with as little work as can be."""
        return self.shape == "tiny"

    @property
    def scale(self) -> float:
        return _REHEARSAL_SCALE if self.is_rehearsal else 1

    @property
    def repeats(self) -> int:
        return 1 if self.is_rehearsal else 2

    @property
    def model(self) -> Path:
        return self.work / "models" / self.shape

    @property
    def results(self) -> Path:
        return self.work / self.shape


def read_options() -> Options:
    parser = argparse.ArgumentParser("python -m benchmarks.card", description=_DESCRIPTION)
    add = parser.add_argument
    add("shape", choices=SHAPES, help="tiny is a rehearsal")
    add("--minutes", type=float, default=9, help="the call's limit (%(default)s); inf lifts it")
    stages = {"nargs": "+", "choices": STAGES, "metavar": "STAGE"}
    add("--only", dest="stages", default=list(STAGES), help="any of %(choices)s", **stages)  # type: ignore[arg-type]
    add("--again", default=[], help="forget what these stages found", **stages)  # type: ignore[arg-type]
    add(
        "--sweep", dest="swept", nargs="+", choices=SHAPES, default=[], metavar="SHAPE",
        help="more shapes to sweep tiles for",
    )  # fmt: skip
    add("--vllm", type=_folder, metavar="SITE", help="a folder that holds vLLM")
    add(
        "--work", type=_folder, default=ROOT / "build/card", metavar="FOLDER",
        help="for the model, the kernels, the state and the report (build/card)",
    )  # fmt: skip
    add("--out", type=_folder, metavar="FOLDER", help="keep a copy of the results here")
    add("--commit", help="for the report, in a copy that git knows nothing of")
    add_acceptance(parser)
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    given = parser.parse_args(words[:split])
    if not 0.5 <= given.minutes <= math.inf:
        parser.error("--minutes should be at least 0.5")
    if given.vllm and not (given.vllm / "vllm").is_dir():
        parser.error(f"--vllm: {given.vllm} should be a folder with the vllm package in it")
    given.swept = list(dict.fromkeys([given.shape, *given.swept]))
    return Options(**vars(given), pytest_arguments=words[split + 1 :])


def _folder(text: str) -> Path:
    return Path(text).resolve()
