"""The commands, as processes."""

import json
import os
import re
import signal
import subprocess
import sys
from urllib.request import urlopen

import pytest

import prong
from tests.support.scripted import COMMAND
from tests.support.worker import ROOT, Worker, environment, python

JOB = '{"input": {"prompt": "Hi"}}'


def test_the_version_is_printed():
    assert python("-m", "prong", "--version") == f"prong {prong.__version__}\n"


def test_nothing_slow_is_imported_before_ctrl_c_is_handled():
    code = "import sys; old = {*sys.modules}; import prong.cli; print(*sys.modules.keys() - old)"
    assert not {"logging", "argparse", "multiprocessing"} & {*python("-c", code).split()}


def served_model(server):
    url = server.wait(lambda: re.search(r"can use (\S+)\n", server.log()))[1]
    assert url.startswith("http://127.0.0.1:")
    with urlopen(f"{url}/models") as reply:
        return json.load(reply)["data"][0]["id"]


def test_serve_takes_a_model_and_a_port_and_ends_quietly():
    with Worker((*COMMAND, "serve", "Org/Mine", "--port", "0"), MODEL_NAME="Org/Other") as server:
        assert served_model(server) == "Org/Mine"
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.exit_status() == 0
        assert "Traceback" not in server.log()


def test_an_endpoint_with_no_queue_is_served_over_http():
    settings = {"RUNPOD_ENDPOINT_ID": "e", "RUNPOD_POD_ID": "p", "MODEL_NAME": "m", "PORT": 0}
    with subprocess.Popen(
        [sys.executable, *COMMAND], env=environment(**settings), cwd=ROOT, stderr=subprocess.PIPE
    ) as server:
        try:
            assert any(b"Ready: " in line for line in server.stderr)
        finally:
            server.kill()


@pytest.mark.parametrize("command", [(), ("--test_input", JOB), ("batch", "IN", "OUT")])
def test_ctrl_c_during_a_start_is_quiet(tmp_path, command):
    (tmp_path / "IN").write_text(JOB)
    words = [tmp_path / word if word.isupper() else word for word in command]
    with Worker((*COMMAND, *words), MODEL_NAME="m", SCRIPTED_GATE=tmp_path / "never") as process:
        process.wait(lambda: "loading" in process.log())
        os.killpg(process.process.pid, signal.SIGINT)
        assert (process.exit_status(), process.log()) == (130, "loading\n")


def test_a_side_process_that_is_still_starting_outlasts_ctrl_c():
    code = """if True:
        import os, signal
        from prong.engine.text.side_process import SideProcess
        side = SideProcess(os.getpid, ())
        first = side._process
        first.send_signal(signal.SIGINT)
        print(side.call(os.getpid) == first.pid)"""
    assert python("-c", code) == "True\n"
