"""The stages, most valuable first."""

import hashlib
import os
import shutil
import sys
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import orjson

from benchmarks import children, offline
from benchmarks.card.options import Options
from benchmarks.card.stage import ALONE, AS_IS, NO_DEPENDENT_LAUNCH, NO_GRAPHS, Launch, Stage
from benchmarks.card.state import UNLISTED, Record
from benchmarks.features import FEATURES
from benchmarks.features.feature import TIMERS, Feature
from benchmarks.protocol import COLD_START, VIRTUAL_GPU, Figures, Plan
from benchmarks.workloads import WORKLOADS
from prong.kernels.cards import TUNINGS
from prong.kernels.tiles import TABLE

# For each process of the tests: its CUDA context, and its share of the few large tests.
_TEST_BYTES = 5 * 2**30
_TEST_SECONDS = 300
# This command's own test would run all of it again.
_OWN_TEST = "tests/benchmarks/test_card_command.py"
_KERNEL_TESTS = ["tests/kernels"]
_VLLM_CACHES = "vllm-caches"
_SANITIZER = "compute-sanitizer"
_SANITIZER_ALARM = r"={9} (Invalid |Misaligned |Illegal |Out-of-range |(Error: |Warning: )?Race )"
# How much longer everything may take on the virtual GPU.
_VIRTUAL_SLOWNESS = 5


def _module(name: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", name, *arguments]


def _json(value: object) -> str:
    return orjson.dumps(value, default=str).decode()


def _digest(*values: object) -> str:
    return hashlib.sha256(_json(values).encode()).hexdigest()[:8]


def source_digest() -> str:
    """Names the product's code where git cannot."""
    paths = sorted(path for folder in children.SOURCES for path in folder.rglob("*.py"))
    return _digest(*(path.read_text("utf-8") for path in paths))


def plan_for(options: Options, workloads: list[str]) -> Plan:
    return Plan(str(options.model), workloads, 0, options.scale, options.repeats)


def feature_stage(feature: str, system: str) -> str:
    return feature if system == "prong" else f"{system}-{feature}"


FACTS = Stage(
    "facts", lambda *_: Launch(_module("benchmarks.card.facts")), ("card",), remedies=(AS_IS,)
)


@dataclass(frozen=True)
class Stages:
    options: Options
    facts: Figures

    def all(self) -> list[Stage]:
        stages = [
            self._prepare(),
            self._job(),
            self._tests(),
            replace(self._timing("floor", "hardware"), units=("machine",), remedies=(AS_IS,)),
            self._timing("times", "ours"),
            self._profile(),
            self._tuning(),
            self._sweep(),
            self._vllm(),
            self._sanitizer("memcheck"),
            self._sanitizer("racecheck"),
        ]
        for kind in FEATURES.values():
            stages += [self._feature(kind(self.options.model), system) for system in TIMERS]
        return [replace(stage, patience=stage.patience * self._slowness) for stage in stages]

    @property
    def _is_virtual(self) -> bool:
        return self.facts["device"] == VIRTUAL_GPU

    @property
    def _slowness(self) -> int:
        return _VIRTUAL_SLOWNESS if self._is_virtual else 1

    def _has_model(self) -> bool:
        return children.is_written(self.options.model)

    def _cache(self, name: str) -> str:
        """Precompiled kernels have no PTX, which some tests read, and a cold start should find
        none of the tests' kernels. So each has a cache, unless the user names one for all."""
        return os.environ.get("TRITON_CACHE_DIR") or str(self.options.work / f"{name}-kernels")

    def _setting(self, is_timed: bool = False) -> str:
        """Times belong to one model of card, and all else to its compute capability."""
        card = self.facts["device"] if is_timed or self._is_virtual else None
        return _digest(card, self.facts["capability"], self.facts["settings"])

    @cached_property
    def _packed_vllm(self) -> Path | None:
        """Where the offline pack's vLLM goes, if that is the one to use."""
        if self.options.vllm or children.has_vllm() or not offline.is_usable(offline.VLLM_PACK):
            return None
        is_hopper = self.facts["capability"] == 90 and not self._is_virtual
        return self.options.work / "vllm" if is_hopper else None

    def _prepare(self) -> Stage:
        units = ["model", "bytecode"]
        units += [] if os.environ.get("TRITON_CACHE_DIR") else ["kernels"]
        needs_vllm = any(name.startswith("vllm") for name in self.options.stages)
        units += ["vllm"] if self._packed_vllm and needs_vllm else []
        task = {
            "shape": self.options.shape,
            "model": self.options.model,
            "cache": self._cache("engine"),
            "capability": self.facts["capability"],
            "vllm": self._packed_vllm,
        }

        def launch(wanted: list[str], _: Record) -> Launch:
            command = _module("benchmarks.card.prepare", _json(task | {"units": wanted}))
            return Launch(command, {"TRITON_CACHE_DIR": task["cache"]})

        digest = _digest(task, units, source_digest(), TABLE.read_text(), TUNINGS.read_text())
        return Stage(
            "prepare", launch, tuple(units), self._setting(), digest, turn=900, patience=420,
            remedies=(AS_IS,),
        )  # fmt: skip

    def _engine_variables(self) -> dict[str, object]:
        model, cache = self.options.model, self._cache("engine")
        return {"MODEL_NAME": model, "DEVICE": "cuda", "TRITON_CACHE_DIR": cache}

    def _job(self) -> Stage:
        launch = Launch(_module("benchmarks.card.job"), self._engine_variables())
        return Stage(
            "job", lambda *_: launch, ("job",), self._setting(), turn=420, patience=90,
            ready=self._has_model,
        )  # fmt: skip

    def _timing(self, name: str, module: str, **variables: str) -> Stage:
        def launch(workloads: list[str], _: Record) -> Launch:
            plan = plan_for(self.options, workloads).as_argument()
            return Launch(
                _module(f"benchmarks.{module}", plan), self._engine_variables() | variables
            )

        setting = self._setting(is_timed=True)
        return Stage(name, launch, tuple(WORKLOADS), setting, follows="job", ready=self._has_model)

    def _profile(self) -> Stage:
        # CUPTI that is torn down after one trace can crash at the next graph.
        stage = self._timing("profile", "card.profile", TEARDOWN_CUPTI="0", VGPU_COUNTS="1")
        return replace(stage, turn=180)

    def _vllm_launch(self, module: str, plan: Plan) -> Launch:
        site = self.options.vllm or self._packed_vllm
        variables = children.vllm_variables(self.options.work / _VLLM_CACHES, site)
        return Launch(_module(module, plan.as_argument()), variables, site)

    def _vllm(self) -> Stage:
        def launch(workloads: list[str], record: Record) -> Launch:
            if COLD_START not in record.extras:
                shutil.rmtree(self.options.work / _VLLM_CACHES, ignore_errors=True)
            return self._vllm_launch("benchmarks.vllm_peer", plan_for(self.options, workloads))

        has_vllm = self.options.vllm or self._packed_vllm or children.has_vllm()
        absent = "" if has_vllm else "vLLM is not installed"
        return replace(
            self._timing("vllm", "vllm_peer"), launch=launch, turn=400, patience=240, least=150,
            remedies=(AS_IS,), absent=absent,
        )  # fmt: skip

    def _feature(self, feature: Feature, system: str) -> Stage:
        def launch(workloads: list[str], _: Record) -> Launch:
            plan = feature.plan(plan_for(self.options, []), workloads)
            if system == "vllm":
                return self._vllm_launch(TIMERS[system], plan)
            return Launch(_module(TIMERS[system], plan.as_argument()), self._engine_variables())

        plain = self._vllm() if system == "vllm" else self._timing("times", "ours")
        # The first to run writes the feature's files, before it reports anything.
        return replace(
            plain, name=feature_stage(feature.name, system), launch=launch, patience=300,
            units=tuple(feature.workloads(system)), least=max(plain.least, 90),
            absent=feature.absent(system) or plain.absent,
        )  # fmt: skip

    def _tuning(self) -> Stage:
        task = {"shapes": self.options.swept, "rehearsal": self.options.is_rehearsal}
        command = _module("benchmarks.card.tuning", _json(task))
        launch = Launch(command, {"TRITON_CACHE_DIR": self._cache("sweep")})
        return Stage(
            "tuning", lambda *_: launch, ("tuning",), self._setting(is_timed=True), _digest(task),
            patience=90, least=60, remedies=(AS_IS,),
        )  # fmt: skip

    def _sweep(self) -> Stage:
        task = {"shapes": self.options.swept, "rehearsal": self.options.is_rehearsal}

        def launch(wanted: list[str], record: Record) -> Launch:
            argument = _json(task | {"done": _others(wanted, record)})
            command = _module("benchmarks.card.sweep", argument)
            return Launch(command, {"TRITON_CACHE_DIR": self._cache("sweep")})

        return Stage(
            "sweep", launch, setting=self._setting(is_timed=True), task=_digest(task), turn=300,
            patience=90, least=60, remedies=(AS_IS, NO_DEPENDENT_LAUNCH), follows="job",
        )  # fmt: skip

    def _pytest(
        self, name: str, before: list[str], arguments: list[str], **variables: object
    ) -> Stage:
        def launch(wanted: list[str], record: Record) -> Launch:
            done = self.options.work / f"{self.options.shape}-{name}-done.json"
            done.write_text(_json(_others(wanted, record)))
            command = _module(
                "pytest", "-p", "benchmarks.card.pytest_units", f"--units-done={done}",
                f"--unit-seconds={_TEST_SECONDS * self._slowness}", "-m", "gpu and not hub",
                f"--ignore={_OWN_TEST}", "--continue-on-collection-errors", "--tb=short",
                "--no-summary", "--no-header", "--color=no", "-q", "-p", "no:cacheprovider",
                f"--basetemp={self.options.work / 'pytest'}", *arguments,
            )  # fmt: skip
            # The machine's own plugins are none of ours, and one core is each process's share.
            quiet = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "OMP_NUM_THREADS": 1}
            kept = {
                "TRITON_CACHE_DIR": self._cache("tests"),
                "PRONG_SYNTHETIC_MODELS": self.options.model.parent,
            }
            return Launch([*before, *command], quiet | kept | variables)

        absent = "" if find_spec("pytest") else "pytest is not installed"
        return Stage(
            name, launch, setting=self._setting(), task=_digest(self.options.pytest_arguments),
            patience=_TEST_SECONDS + 20, least=60, absent=absent,
        )  # fmt: skip

    def _tests(self) -> Stage:
        arguments = [] if self.options.is_rehearsal else ["--everything"]
        arguments += self.options.pytest_arguments
        workers = min(self.facts["cores"], self.facts["memory"] // _TEST_BYTES)
        if workers < 2 or not find_spec("xdist"):
            return replace(self._pytest("tests", [], arguments), turn=360)
        parallel = ["-p", "xdist.plugin", "-n", "auto", "--dist=worksteal", *arguments]
        stage = self._pytest("tests", [], parallel, PYTEST_XDIST_AUTO_NUM_WORKERS=workers)
        remedies = (AS_IS, ALONE, NO_DEPENDENT_LAUNCH, NO_GRAPHS)
        return replace(stage, turn=360, remedies=remedies)

    def _sanitizer(self, tool: str) -> Stage:
        folders = os.pathsep.join([*os.get_exec_path(), "/usr/local/cuda/bin"])
        program = shutil.which(_SANITIZER, path=folders)
        # torch probes the driver with calls that it expects to fail.
        before = [str(program), f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
        arguments = self.options.pytest_arguments or _KERNEL_TESTS
        # Without torch's caching allocator, the sanitizer knows each tensor's own bounds.
        stage = self._pytest(tool, before, arguments, PYTORCH_NO_CUDA_MEMORY_CACHING=1)
        absent = stage.absent if program else f"{_SANITIZER} is not installed"
        if program and self._is_virtual:
            absent = f"{_SANITIZER} cannot watch the virtual GPU"
        return replace(stage, turn=180, alarm=_SANITIZER_ALARM, absent=absent)


def _others(wanted: list[str], record: Record) -> list[str]:
    return sorted(record.units.keys() - {*wanted, UNLISTED})
