"""Stages that crash, hang, fail and resume, played by a stand-in."""

import re
from dataclasses import replace

import psutil
import pytest

from benchmarks.card.report import markdown, summary
from benchmarks.card.stage import AS_IS, NO_DEPENDENT_LAUNCH, NO_GRAPHS, Launch, Stage
from tests.benchmarks.staged import call, history, options, stand_in

PASSED = [("", True)]
NO_PDL, EAGER = NO_DEPENDENT_LAUNCH.name, NO_GRAPHS.name


@pytest.fixture(autouse=True)
def no_remedy_in_force(monkeypatch):
    for name in NO_GRAPHS.variables:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def page(tmp_path):
    return lambda state: markdown(options(tmp_path), state)


def has_ended(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def headings(log):
    return [line.removeprefix("### ") for line in log if line.startswith("### ")]


def test_what_is_done_is_not_run_again():
    stages, log = [stand_in("job"), stand_in("tests", lists=True)], []
    state = call(stages)
    assert history(state, "job") == history(state, "tests") == dict.fromkeys("abc", PASSED)
    assert call(stages, state, log=log) == state
    assert not log
    assert summary(state) == "Nothing has failed. No work remains."


@pytest.mark.parametrize("deed", ["crash", "fail", "quit"])
@pytest.mark.parametrize(
    ("cure", "retries", "cause"),
    [
        (["PRONG_DEPENDENT_LAUNCH"], [(NO_PDL, True)], "dependent launch"),
        (["ENFORCE_EAGER"], [(NO_PDL, False), (EAGER, True)], "CUDA graphs"),
        (None, [(NO_PDL, False), (EAGER, False)], "not dependent launch, nor CUDA graphs"),
    ],
)
def test_a_failure_costs_only_its_unit_and_retries_name_the_cause(page, deed, cure, retries, cause):
    state = call([stand_in("tests", {"b": [deed, cure]}), stand_in("memcheck")])
    assert history(state, "tests") == {"a": PASSED, "b": [("", False), *retries], "c": PASSED}
    assert history(state, "memcheck") == dict.fromkeys("abc", PASSED)
    assert summary(state) == "FAILED: tests. No work remains."
    assert f"**Cause: {cause}.**" in page(state)
    assert f"    b is about to {deed}" in page(state)


def test_a_hang_shows_where_it_stood_and_leaves_no_process(page):
    stage = stand_in("job", {"b": ["orphan", ["PRONG_DEPENDENT_LAUNCH"]]}, patience=2)
    state = call([stage])
    assert history(state, "job") == {"a": PASSED, "b": [("", False), (NO_PDL, True)], "c": PASSED}
    assert "hung: no sign of life for 2 s" in page(state)
    assert re.search(r'stage_child.py", line \d+ in act', page(state))
    assert "in deep_down" in page(state)
    assert has_ended(re.search(r"orphan (\d+)", page(state))[1])


@pytest.mark.parametrize("lists", [False, True])
def test_a_failed_start_is_tried_once_a_remedy_and_not_once_a_unit(page, lists):
    log = []
    state = call(
        [stand_in("tests", {"before": ["crash", ["ENFORCE_EAGER"]]}, lists=lists)], log=log
    )
    assert headings(log) == ["tests", f"tests {NO_PDL}", f"tests {EAGER}"]
    tries = [("", False), (NO_PDL, False), (EAGER, True)]
    assert history(state, "tests") == dict.fromkeys("abc", tries)
    assert page(state).count("before is about to crash") == 1
    assert "was killed by signal 11" in page(state)


def test_a_crash_at_exit_is_a_failure_that_keeps_the_results(page):
    state = call([stand_in("tests", {"after": "crash"})])
    assert history(state, "tests") == dict.fromkeys("abc", PASSED)
    assert summary(state).startswith("FAILED: tests.")
    assert "after is about to crash" in page(state)


def test_a_program_that_cannot_start_costs_only_its_stage(page):
    state = call([Stage("job", lambda *_: Launch(["/no/such/program"])), stand_in("tests")])
    assert "could not be started" in page(state)
    assert history(state, "tests") == dict.fromkeys("abc", PASSED)


def test_a_call_that_runs_out_of_time_resumes_within_the_stage(page):
    state = call([stand_in("job", {"b": "hang"}), stand_in("tests", least=1)], seconds=2)
    assert history(state, "job") == {"a": PASSED, "b": [], "c": []}
    assert "Nothing has failed. Work remains (job, tests)" in page(state)
    assert "| job | unfinished | 1 passed, 2 to do |" in page(state)
    first = state.records["job"].extras["cold_start"]

    state = call([stand_in("job"), stand_in("tests")], state)
    assert history(state, "job") == dict.fromkeys("abc", PASSED)
    assert not state.remaining
    # A second start is not cold.
    assert state.records["job"].extras["cold_start"] == first


def test_the_end_of_a_call_ends_what_its_child_started():
    log = []
    call([stand_in("job", {"b": "orphan"})], seconds=1.5, log=log)
    assert has_ended(re.search(r"orphan (\d+)", "\n".join(log))[1])


def test_a_unit_that_no_call_can_hold_fails_and_the_rest_go_on():
    stages = [stand_in("job", {"a": "hang"}, remedies=(AS_IS,))]
    state = call(stages, seconds=1.5)
    assert "did not finish in a whole call" in state.records["job"].units["a"][0].problem
    state = call(stages, state)
    assert history(state, "job") == {"a": [("", False)], "b": PASSED, "c": PASSED}


def test_a_long_stage_yields_and_a_short_slot_fails_nothing():
    log = []
    slow = stand_in("job", {"a": "hang"}, turn=1)
    state = call([slow, stand_in("tests")], seconds=4.5, log=log)
    assert headings(log)[:2] == ["job", "tests"]
    assert history(state, "tests") == dict.fromkeys("abc", PASSED)
    assert state.remaining == ["job"]
    assert not state.records["job"].has_failures()


def test_a_later_stage_starts_with_the_remedy_that_the_job_needed(page):
    fault = {"a": ["crash", ["PRONG_DEPENDENT_LAUNCH"]]}
    state = call([stand_in("job", fault), stand_in("tests", fault, follows="job")])
    assert history(state, "tests") == {unit: [(NO_PDL, True)] for unit in "abc"}
    assert f"| tests | passed {NO_PDL}, as the job needed |" in page(state)


def test_an_absent_tool_is_no_failure_and_its_stage_runs_once_it_is_there(page):
    stage = stand_in("memcheck", absent="it is not installed")
    state = call([stage])
    assert "| memcheck | not run: it is not installed |" in page(state)
    assert summary(state) == "Nothing has failed. No work remains."
    assert history(call([replace(stage, absent="")], state), "memcheck")["a"] == PASSED


def test_what_could_not_be_prepared_is_not_waited_for():
    prepare = stand_in("prepare", {"a": "fail"}, remedies=(AS_IS,))
    state = call([prepare, stand_in("job", ready=lambda: False), stand_in("tests")])
    assert summary(state) == "FAILED: prepare. No work remains."
    assert history(state, "tests")["a"] == PASSED


@pytest.mark.parametrize("change", [{"setting": "another card"}, {"task": "other tests"}])
def test_results_are_not_mixed_across_a_change(change):
    state = call([stand_in("job", {"a": "fail"})])
    assert history(call([stand_in("job", **change)], state), "job")["a"] == PASSED


def test_an_alarm_in_the_log_fails_the_unit_under_way():
    state = call([stand_in("racecheck", {"b": "race"}, alarm="about to race", remedies=(AS_IS,))])
    assert history(state, "racecheck") == {"a": PASSED, "b": [("", False)], "c": PASSED}


def test_no_secret_reaches_a_child_the_log_the_state_or_the_report(page, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    monkeypatch.setenv("MY_DATA", "/home/ada lovelace/private")
    log = []
    state = call([stand_in("job", {"a": "leak", "secret": "hunter2"})], log=log)
    assert "'HF_TOKEN'" not in "".join(log)
    assert "<HF_TOKEN>" in "".join(log)
    for text in ("".join(log), state.model_dump_json(), page(state)):
        assert "hunter2" not in text and "lovelace" not in text
