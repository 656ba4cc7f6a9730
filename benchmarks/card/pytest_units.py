"""A pytest plugin that makes each test a unit of a stage."""

import faulthandler
import os
import re
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import orjson
import pytest

from benchmarks.card.stage import UNITS
from benchmarks.offline import ROOT
from benchmarks.protocol import Figures, announce, report

_MISSING = re.compile(r"ModuleNotFoundError: No module named '(\w+)'")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--units-done", type=Path, help="a JSON list of the tests to leave out")
    parser.addoption("--unit-seconds", type=float, help="a test that takes longer ends its process")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Units(config))


class _Units:
    """With xdist, the workers collect and run, and the first process alone reports."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._done = set(orjson.loads(config.getoption("units_done").read_bytes()))
        self._is_worker = hasattr(config, "workerinput")
        self._stderr = os.dup(2)
        self._broken: dict[str, Figures] = {}
        self._is_listed = False

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.failed:
            return
        name, text = report.nodeid or "collection", report.longreprtext
        # Most such files have no GPU test, and need a package that is too large to carry offline.
        if (missing := _MISSING.search(text)) and not (ROOT / missing[1]).exists():
            self._broken[name] = {"skipped": f"{missing[1]} is not installed"}
        else:
            self._broken[name] = {"problem": "could not be collected", "tail": text}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, None]:
        yield
        items[:] = [item for item in items if item.nodeid not in self._done]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._list([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._list(ids)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if not self._is_worker:
            announce(nodeid)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, Any, Any]:
        seconds = self._config.getoption("unit_seconds")
        faulthandler.dump_traceback_later(seconds, exit=True, file=self._stderr)
        try:
            return (yield)
        finally:
            faulthandler.cancel_dump_traceback_later()

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self._is_worker:
            _report_test(report)
        if report.failed and not _card_answers():
            # Every later test of this process would fail too. Another process takes them.
            os._exit(1)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """The units tell of these, and the status is left to tell of anything else."""
        told = pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED
        if self._is_listed and session.exitstatus in told:
            session.exitstatus = pytest.ExitCode.OK

    def _list(self, tests: list[str]) -> None:
        if self._is_worker or self._is_listed:
            return
        self._is_listed = True
        if not (tests or self._done):
            self._broken["collection"] = {"problem": "no test was selected"}
        names = [*sorted(self._done), *self._broken, *tests]
        report(UNITS, {"names": list(dict.fromkeys(names))})
        for name, problem in self._broken.items():
            report(name, problem)


def _report_test(test: pytest.TestReport) -> None:
    """Only a unit's first report counts, so a pass is reported last."""
    if test.failed and test.when not in ("setup", "call", "teardown"):
        report(test.nodeid, {"problem": "crashed, or ran out of time"})
    elif test.failed:
        tail = f"{test.capstderr}\n{test.longreprtext}".strip()
        report(test.nodeid, {"problem": "failed", "tail": tail})
    elif test.skipped:
        reason = test.longrepr[2] if isinstance(test.longrepr, tuple) else "it is expected to fail"
        report(test.nodeid, {"skipped": reason.removeprefix("Skipped: ")})
    elif test.when == "teardown":
        report(test.nodeid, {})


def _card_answers() -> bool:
    """After a fault in a kernel, CUDA refuses all work for the rest of the process's life."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
