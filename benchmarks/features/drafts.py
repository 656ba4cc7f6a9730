"""A drafted step, and the cost of a head that does not help. A random head is never right."""

from dataclasses import replace
from pathlib import Path

from benchmarks.acceptance import DRAFT_LENGTH
from benchmarks.features.feature import TIMERS, Feature, Setup
from benchmarks.protocol import Figures
from benchmarks.report import figure, number, ratio, table
from benchmarks.workloads import WORKLOADS

_NONE, _FIXED, _ADAPTIVE = (f"single+{name}" for name in ("no_head", "fixed_head", "adaptive_head"))
_SINGLE = WORKLOADS["single"]
# No token comes twice, so n-grams never guess in the head's place. vLLM has none, and is spared
# the penalty's cost.
_UNREPEATING = replace(_SINGLE, sampling=_SINGLE.sampling | {"repetition_penalty": 100.0})


class Drafts(Feature):
    """A hybrid has an MTP head, and any other shape an EAGLE-3 head."""

    name = "drafts"

    def absent(self, system: str) -> str:
        is_refused = system == "vllm" and self.shape.recurrent_heads
        return "vLLM 0.26 loads no Qwen3.5 without a vision tower" if is_refused else ""

    def write(self, folder: Path) -> None:
        from benchmarks.synthetic_heads import write_eagle, write_with_mtp

        write = write_with_mtp if self.shape.recurrent_heads else write_eagle
        write(self.shape, self.model, folder)

    def prong(self) -> list[Setup]:
        model, head = self._head()
        fixed = head | {"num_speculative_tokens": DRAFT_LENGTH, "adaptive": False}
        settings: dict[str, Figures] = {
            _FIXED: {"speculation": True, "speculative_config": fixed},
            _ADAPTIVE: {"speculation": True, "speculative_config": head},
            _NONE: {"speculation": False},
        }
        return [Setup(model, each, {name: _UNREPEATING}) for name, each in settings.items()]

    def vllm(self) -> Setup:
        model, head = self._head()
        fixed = head | {"num_speculative_tokens": DRAFT_LENGTH}
        return Setup(model, {"speculative_config": fixed}, {_FIXED: _SINGLE})

    def tables(self, results: Figures) -> list[str]:
        acceptance, default = results["acceptance"], figure(results, "vllm", "single")
        plain = [figure(results, "prong", _NONE), default]
        fixed = [figure(results, system, _FIXED) for system in TIMERS]
        measured = [
            ["Measured, on `single`", "Prong", "vLLM"],
            ["A step with no head, in ms", *(number(_step_ms(run)) for run in plain)],
            [f"A step that drafts {DRAFT_LENGTH}, in ms", *(number(_step_ms(r)) for r in fixed)],
            ["Guesses that were right", *(str(r["accepted_tokens"]) if r else "-" for r in fixed)],
            ["Time that an adaptive head adds (aim: under 3%)", _added(results), "-"],
        ]
        speeds = [_derived_speed(run, acceptance) for run in fixed]
        usual = default and default["tokens"] / default["seconds"]
        derived = [
            [f"**Derived, not measured:** at {acceptance:g} tokens a step", "Prong", "vLLM"],
            ["Tokens a second", *map(number, speeds)],
            [
                f"Over vLLM's measured {number(usual)} with no head (aim: 2x)",
                *(ratio(speed, usual) for speed in speeds),
            ],
        ]
        return [table(measured), table(derived)]

    def _head(self) -> tuple[Path, Figures]:
        """The model, and what both systems' `speculative_config` says of its head."""
        if self.shape.recurrent_heads:
            return self.folder, {"method": "mtp"}
        return self.model, {"method": "eagle3", "model": str(self.folder)}


def _step_ms(run: Figures | None) -> float | None:
    """After the first token, a step gives a job one token and those of its draft that are right."""
    steps = run and run["tokens"] - run["jobs"] - run["accepted_tokens"]
    return 1000 * run["decode_seconds"] / steps if run and steps else None


def _derived_speed(run: Figures | None, acceptance: float) -> float | None:
    """Tokens a second, if the prompts took as long, and each step gave `acceptance` tokens."""
    if not (run and (step_ms := _step_ms(run))):
        return None
    steps = (run["tokens"] - run["jobs"]) / acceptance
    return run["tokens"] / (run["seconds"] - run["decode_seconds"] + steps * step_ms / 1000)


def _added(results: Figures) -> str:
    adaptive, plain = (figure(results, "prong", name, "seconds") for name in (_ADAPTIVE, _NONE))
    return f"{adaptive / plain - 1:+.1%}" if adaptive and plain else "-"
