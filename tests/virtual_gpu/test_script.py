"""scripts/gpu and its set-up, around stand-ins for the card, the compiler and the installers."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.worker import ROOT
from tests.virtual_gpu import environment

REPORT = "import sys, tests.virtual_gpu as gpu; print(gpu.is_virtual(), *sys.argv[1:])"
INSTALL = ["pip", "uv"]


@pytest.fixture
def script(tmp_path):
    """Runs scripts/gpu on a machine that has only the given commands, as lines of shell."""

    def run(commands, **variables):
        for name in ("bash", "dirname"):
            (tmp_path / name).symlink_to(shutil.which(name))
        for name, line in commands.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
            (tmp_path / name).chmod(0o755)
        usual = {"PATH": tmp_path, "XDG_CACHE_HOME": tmp_path, "PRONG_GPU_PYTHON": sys.executable}
        command = [ROOT / "scripts/gpu", "-c", REPORT, "a b"]
        options = {"cwd": tmp_path, "capture_output": True, "text": True}
        return subprocess.run(command, env=usual | variables, **options)

    return run


def test_a_card_is_used_and_named_on_stderr(script):
    done = script({"nvidia-smi": "echo First Card; echo Second Card"})
    assert (done.returncode, done.stdout, done.stderr) == (0, "False a b\n", "GPU: First Card\n")


GCC = {"gcc": "echo 12", "g++": "echo 12"}


@pytest.mark.parametrize(
    ("commands", "variables", "message"),
    [
        ({}, {}, "needs gcc 12 or later, and found none"),
        ({"nvidia-smi": "echo No devices were found; exit 6"}, {}, "needs gcc 12"),
        ({"nvidia-smi": "echo A Card"}, {"VGPU_ARCH": "89"}, "needs gcc 12"),
        (GCC | {"g++": "echo 11.4.0"}, {}, "needs g++ 12 or later, not 11.4.0"),
        (GCC, {"VGPU_ARCH": "75"}, "one of 80, 86, 89, 90, 120"),
        (GCC, {"VGPU_MIB": "4G"}, "VGPU_MIB is 4G"),
        (GCC, {"XDG_CACHE_HOME": "/a cache"}, "a path with no space"),
        (GCC, {"PRONG_GPU_PYTHON": "nothing"}, "nothing is not Python 3.11 or later"),
    ],
)
def test_refusals_name_their_cause(script, commands, variables, message):
    done = script(commands, **variables)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr


def test_a_ready_interpreter_without_cudas_torch_is_refused(script, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    done = script(GCC, PRONG_GPU_PYTHON=tmp_path / "bare/bin/python")
    assert (done.returncode, done.stdout) == (1, "")
    assert "needs torch's build for CUDA 13" in done.stderr


def test_the_requirements_have_the_images_pins_and_the_dev_packages():
    names = {line.partition("==")[0] for line in environment.requirements()}
    assert {"torch", "triton", "transformers", "runpod", "pytest"} <= names


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """The modules that the installer runs. A package named "broken" fails."""
    modules = []

    def run(_python, _m, module, *arguments):
        modules.append(module)
        time.sleep(0.01)
        if "broken" in arguments:
            raise subprocess.CalledProcessError(1, module)
        if module == "venv":
            os.makedirs(arguments[-1] / "bin")
            for name in ("python", "pip"):
                (arguments[-1] / "bin" / name).touch()

    monkeypatch.setenv("UV_HTTP_TIMEOUT", "1")
    monkeypatch.setattr(environment, "CACHE", tmp_path)
    monkeypatch.setattr(environment, "run", run)
    return modules


def test_concurrent_calls_install_once(calls):
    with ThreadPoolExecutor(4) as callers:
        found = set(callers.map(lambda _: environment.installed_python(), range(4)))
    assert (len(found), calls) == (1, ["venv", *INSTALL])


def test_only_a_new_requirement_or_a_failure_installs_again(calls, monkeypatch):
    def install(*wanted):
        monkeypatch.setattr(environment, "requirements", lambda: set(wanted))
        calls.clear()
        environment.installed_python()
        return list(calls)

    assert install("a", "b") == ["venv", *INSTALL]
    assert install("a", "b") == install("a") == []
    assert install("a", "b>=2") == INSTALL
    with pytest.raises(subprocess.CalledProcessError):
        install("a", "broken")
    assert install("a", "b>=2") == INSTALL
