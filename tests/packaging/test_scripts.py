"""scripts/run and its set-up, around a stand-in Python that records what it is asked."""

import os
import shutil
import subprocess

import pytest

from tests.support.worker import ROOT

PYTHON = """#!/bin/sh
case "$1 $2" in
"-m venv") mkdir -p .venv/bin && cp "$0" .venv/bin/python && cp "$0" .venv/bin/pip ;;
"-m pip") echo "pip was run: $*" && echo "Requires: $TORCH_NEEDS" && exit "${PIP_STATUS:-0}" ;;
-c*) exit "${TOO_OLD:-0}" ;;
*) shift && printf '%s\\n' "$@" ;;
esac
"""


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "a checkout"
    for name in ("scripts", ".ci"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "pyproject.toml", folder)
    (tmp_path / "python").write_text(PYTHON)
    (tmp_path / "python").chmod(0o755)
    return folder


def run(checkout, **variables):
    return subprocess.run(
        [checkout / "scripts/run", "--test_input", '{"a": "b c"}'],
        cwd=checkout.parent,
        env={"PATH": os.environ["PATH"], "PYTHON": checkout.parent / "python", **variables},
        capture_output=True,
        text=True,
    )


def installs(checkout):
    done = run(checkout)
    assert (done.returncode, done.stdout) == (0, '--test_input\n{"a": "b c"}\n'), done.stderr
    return "pip was run" in done.stderr


def test_it_installs_once_and_again_after_a_change_or_a_move(checkout):
    assert [installs(checkout), installs(checkout)] == [True, False]
    (checkout / "pyproject.toml").write_text("")
    assert [installs(checkout), installs(checkout)] == [True, False]
    assert installs(checkout.rename(checkout.with_name("moved")))


@pytest.mark.parametrize(("needs", "pinned"), [("sympy, triton", False), ("sympy", True)])
def test_triton_is_pinned_only_where_torch_pins_none(checkout, needs, pinned):
    done = run(checkout, TORCH_NEEDS=needs)
    assert done.returncode == 0
    assert ("--constraint" in done.stderr) == pinned


def test_a_failed_install_runs_nothing_and_is_tried_again(checkout):
    done = run(checkout, PIP_STATUS="1")
    assert (done.returncode, done.stdout) == (1, "")
    assert installs(checkout)


def test_an_old_python_is_refused(checkout):
    done = run(checkout, TOO_OLD="1")
    assert done.returncode == 1
    assert "Python 3.11" in done.stderr
