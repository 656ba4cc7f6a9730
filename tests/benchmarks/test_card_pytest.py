"""The stages that run pytest, on a suite of their own."""

from dataclasses import replace

import pytest

from benchmarks.card import stages
from benchmarks.card.report import markdown
from benchmarks.card.stage import ALONE, AS_IS, NO_DEPENDENT_LAUNCH
from tests.benchmarks.staged import CARD, call, history, options

SUITE = """
import os, sys, time, types
import pytest

pytestmark = pytest.mark.gpu

def test_fine(): pass
def test_skipped(): pytest.skip("it rains")
@pytest.mark.hub
def test_downloads(): assert False
def test_dependent(): assert os.environ.get("PRONG_DEPENDENT_LAUNCH") == "0", "a stale read"
def test_crash():
    if "PRONG_DEPENDENT_LAUNCH" not in os.environ: os.abort()
def test_hang():
    if os.environ["PYTEST_XDIST_AUTO_NUM_WORKERS"] != "0": time.sleep(600)
def test_fault():
    def refuse(): raise RuntimeError("an illegal address")
    if "PRONG_DEPENDENT_LAUNCH" not in os.environ:
        cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=refuse)
        sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
        refuse()
def test_after_the_fault(): assert "torch" not in sys.modules
"""
SANITIZER = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do shift; done
echo "========= COMPUTE-SANITIZER"
exec "$@"
"""
SANITISED = """
import os, pytest
pytestmark = pytest.mark.gpu
def test_clean(): assert os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] == "1"
def test_racy(capfd):
    with capfd.disabled(): print("========= Error: Race reported between Write access at _attend")
"""


@pytest.fixture
def stage(tmp_path, monkeypatch):
    monkeypatch.delenv("PRONG_DEPENDENT_LAUNCH", raising=False)
    monkeypatch.setattr(stages, "_TEST_SECONDS", 3)
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers =\n gpu\n hub\n")

    def named(name, *arguments):
        chosen = options(tmp_path, "tiny", pytest_arguments=[str(tmp_path), *arguments])
        [found] = [each for each in stages.Stages(chosen, CARD).all() if each.name == name]
        return found

    return named


def short(state, name):
    return {unit.split("::")[-1]: tries for unit, tries in history(state, name).items()}


def test_each_test_is_a_unit_and_harms_no_other(tmp_path, stage):
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "test_broken.py").write_text("from os import no_such_name")
    state = call([stage("tests")])
    tries = short(state, "tests")
    assert not any(passed for _, passed in tries.pop("test_broken.py"))
    dependent = [("", False), (ALONE.name, False), (NO_DEPENDENT_LAUNCH.name, True)]
    assert tries == {
        **{name: [("", True)] for name in ("test_fine", "test_skipped", "test_after_the_fault")},
        **dict.fromkeys(["test_dependent", "test_crash", "test_fault"], dependent),
        "test_hang": [("", False), (ALONE.name, True)],
    }
    tails = {unit: tries[0].tail for unit, tries in state.records["tests"].failed().items()}
    assert "no_such_name" in tails["test_broken.py"]
    assert "a stale read" in tails["test_suite.py::test_dependent"]
    assert "an illegal address" in tails["test_suite.py::test_fault"]
    assert "in test_hang" in tails["test_suite.py::test_hang"]


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_file_that_lacks_a_package_is_named_and_is_no_failure(tmp_path, stage, workers):
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "test_wanting.py").write_text("import no_such_package")
    page = markdown(options(tmp_path), call([stage("tests", "-k", "fine or skipped", workers)]))
    assert "Nothing has failed." in page
    assert "| tests | passed | 1 passed, 2 skipped |" in page
    assert "`test_wanting.py`, since no_such_package is not installed" in page
    assert "test_skipped`, since it rains" in page


def test_selecting_no_test_is_no_pass(tmp_path, stage):
    (tmp_path / "test_suite.py").write_text(SUITE)
    tests = stage("tests", "-k", "no_such_test", "-n0")
    record = call([replace(tests, remedies=(AS_IS,))]).records["tests"]
    assert record.units["collection"][0].problem == "no test was selected"


def test_the_sanitizers_finding_fails_the_test_that_ran(tmp_path, stage, monkeypatch):
    (tmp_path / "test_suite.py").write_text(SANITISED)
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    state = call([replace(stage("racecheck"), remedies=(AS_IS,))])
    assert short(state, "racecheck") == {"test_clean": [("", True)], "test_racy": [("", False)]}
    [[attempt]] = state.records["racecheck"].failed().values()
    assert "Race reported between Write access at _attend" in attempt.tail
