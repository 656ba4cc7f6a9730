"""Local runs, from the command line."""

import json
import subprocess
import sys

import pytest

from prong.worker import local
from tests.support.worker import HANDLER, ROOT, environment

JOB = {"input": {"prompt": "café", "n": 2, "max_tokens": 3, "seed": 1}}


def run(*arguments, cwd=ROOT, **settings):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=environment(**settings),
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_the_bare_command_runs_the_job_file_on_the_default_model():
    done = run("handler.py", MAX_MODEL_LEN=256, KV_CACHE_TOKENS=1024)
    assert done.returncode == 0, done.stdout + done.stderr
    [choices] = json.loads(done.stdout)["output"]
    assert [choice["index"] for choice in choices] == [0, 1, 2]
    assert all(choice["text"] for choice in choices)
    assert "SmolLM2-135M-Instruct" in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_job_file_saved_on_windows_reads_the_same(tmp_path, monkeypatch, encoding):
    monkeypatch.chdir(tmp_path)
    text = json.dumps(JOB, indent=1, ensure_ascii=False)
    (tmp_path / "test_input.json").write_text(text, encoding, newline="\r\n")
    assert local.read_envelope(None) == JOB


@pytest.mark.parametrize(
    ("arguments", "settings", "error"),
    [
        ([], {}, "test_input.json: No such file"),
        (["--test_input", "{"], {}, "--test_input: is not valid JSON"),
        (["--test_input", "[" * 5000], {}, "--test_input: is not valid JSON"),
        (["--test_input", '{"prompt": "Hi"}'], {}, "input: should be an object"),
        (["--test_input", '{"input": {"promt": "Hi"}}'], {}, "promt: unknown field"),
        (["--test_input", json.dumps(JOB)], {"DTYPE": "int3"}, "DTYPE: should be"),
    ],
    ids=["no file", "bad JSON", "deep JSON", "no input", "bad job", "bad setting"],
)
def test_a_mistake_is_one_document_before_any_slow_import(tmp_path, arguments, settings, error):
    done = run("-X", "importtime", HANDLER, *arguments, cwd=tmp_path, **settings)
    assert done.returncode == 1
    assert json.loads(done.stdout)["error"].startswith(error)
    assert not imported(done) & {"torch", "transformers", "runpod"}


def test_help_imports_next_to_nothing(tmp_path):
    done = run("-X", "importtime", "-m", "prong", "--help", cwd=tmp_path)
    assert done.returncode == 0
    assert "--test_input" in done.stdout
    assert not imported(done) & {"torch", "pydantic", "runpod"}


def test_an_error_from_the_engine_is_the_document(tmp_path):
    done = run(HANDLER, "--test_input", json.dumps(JOB), MODEL_NAME=tmp_path)
    assert done.returncode == 1
    assert "config.json" in json.loads(done.stdout)["error"]
    assert "Traceback" not in done.stderr


def imported(done):
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "prong.cli" in modules
    return modules
