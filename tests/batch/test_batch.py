"""`prong batch`, from its files to its files."""

import json
import subprocess
import sys

import pytest
from openai.types.chat import ChatCompletion

from prong import LLM
from prong.batch import command
from prong.config.settings import Settings
from tests.support.scripted import COMMAND
from tests.support.worker import ROOT, Worker, environment

FIELDS = {"max_tokens": 4, "seed": 1}
CHAT = {"messages": [{"role": "user", "content": "the dog"}], **FIELDS}


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, device="cpu", kv_cache_tokens=2048) as llm:
        yield llm


@pytest.fixture(autouse=True)
def _log_level_is_put_back(caplog):
    caplog.set_level("NOTSET", "prong.job")


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


@pytest.fixture
def run(llm, files, monkeypatch):
    monkeypatch.setattr(command, "start_engine", lambda _: llm.engine)
    monkeypatch.setattr(llm.engine, "close", lambda: None)

    def batch(*jobs):
        write(files[0], jobs)
        assert command.run_batch(Settings(MODEL_NAME="m"), *files) == 0
        return sorted(read(files[1]), key=lambda record: record["line"])

    return batch


def write(path, jobs):
    path.write_text("\n".join(job if isinstance(job, str) else json.dumps(job) for job in jobs))


def read(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


def call(body, url="/v1/chat/completions", method="POST"):
    return {"custom_id": "mine", "method": method, "url": url, "body": body}


def test_native_jobs_get_what_the_worker_gives(llm, run, capsys):
    job = {"prompt": "the dog", **FIELDS}
    wrapped, bare, wrong, broken, unwritable = run(
        {"id": 7, "input": job}, {"custom_id": "b", **CHAT}, {"id": "c", "prompt": [-1]}, "", "{",
        {"id": "\ud800", **job},
    )  # fmt: skip
    digest = wrapped["digest"]
    output = [llm.generate(**job)]
    assert wrapped == {"line": 1, "digest": digest, "model": "m", "id": 7, "output": output}
    assert (bare["custom_id"], bare["output"]) == ("b", [llm.generate(**CHAT)])
    assert wrong["id"] == "c" and wrong["error"].startswith("prompt")
    assert broken["error"].startswith("line 5: is not valid JSON")
    assert unwritable["error"].startswith("id: ")
    assert "5 of 5 lines, 3 failed" in capsys.readouterr().err


def test_openais_lines_get_openais_results(llm, run):
    good, streamed, *bad = run(
        call(CHAT), call(CHAT | {"stream": True, "model": "m"}), call(CHAT | {"top_p": 2}),
        call(CHAT, "/v1/embeddings"), call(CHAT, None), call(CHAT, method="GET"), call(None),
    )  # fmt: skip
    for record in (good, streamed):
        assert (record["custom_id"], record["error"]) == ("mine", None)
        assert record["response"]["status_code"] == 200
        reply = ChatCompletion.model_validate(record["response"]["body"])
        assert reply.choices[0].message.content == llm.generate(**CHAT)[0]["text"]
    assert [record["response"]["status_code"] for record in bad] == [400, 404, 400, 400, 400]
    fields = [record["error"]["message"].partition(":")[0] for record in bad]
    assert fields == ["top_p", "route", "url", "method", "body"]


@pytest.mark.parametrize(
    ("url", "body", "kind"),
    [("/v1/messages", CHAT, "message"), ("/v1/responses", {"input": "a", **FIELDS}, "response")],
)
def test_the_other_apis_lines_are_answered_in_their_own_words(run, url, body, kind):
    good, bad = run(call(body, url), call(body | {"top_p": 2}, url))
    assert kind in good["response"]["body"].values()
    assert bad["error"]["code"] == "invalid_request_error"
    assert bad["error"]["message"].startswith("top_p: ")


def test_a_finished_batch_loads_no_model(run, monkeypatch):
    records = run(CHAT)
    monkeypatch.setattr(command, "start_engine", None)
    assert run(CHAT) == records


def test_failed_lines_are_counted_in_a_last_warning_and_no_line_is_logged(run, caplog):
    run(CHAT)
    assert not caplog.messages
    for _ in range(2):
        caplog.clear()
        run(CHAT, {"prompt": [-1]})
        [warning] = [each.message for each in caplog.records if each.levelname == "WARNING"]
        assert warning.startswith("1 of 2 lines failed") and "out.jsonl" in warning


def test_an_input_that_changes_during_the_run_stops_it(llm, run, files, monkeypatch):
    def load(_):
        write(files[0], [CHAT] * 3)
        return llm.engine

    write(files[0], [CHAT])
    monkeypatch.setattr(command, "start_engine", load)
    assert "changed while the batch ran" in command.run_batch(Settings(), *files)
    assert read(files[1]) == []


def test_a_missing_file_or_folder_is_named(files, tmp_path):
    assert command.run_batch(Settings(), *files).endswith("in.jsonl: No such file or directory")
    write(files[0], [CHAT])
    assert "a/b: No such file" in command.run_batch(Settings(), files[0], tmp_path / "a/b")


def scripted(files):
    arguments = [sys.executable, *COMMAND, "batch", *files]
    return subprocess.run(arguments, env=environment(), cwd=ROOT, capture_output=True, text=True)


def test_a_killed_batch_resumes(files):
    jobs = [{"id": at, "prompt": "slow", "max_tokens": 1 + at % 40} for at in range(150)]
    write(files[0], jobs)
    with Worker((*COMMAND, "batch", *files)) as batch:
        batch.wait(lambda: files[1].exists() and files[1].stat().st_size)
    before = files[1].read_bytes()
    assert before.count(b"\n") < len(jobs)
    done = scripted(files)
    assert done.returncode == 0, done.stderr
    assert files[1].read_bytes().startswith(before[: before.rfind(b"\n")])
    assert len(done.stderr.splitlines()) < 10
    assert done.stdout.count("submitted") == len(jobs) - before.count(b"\n")
    found = sorted((each["id"], each["output"][0][0]["text"]) for each in read(files[1]))
    assert found == [(job["id"], "x" * job["max_tokens"]) for job in jobs]


def test_the_lines_that_a_dead_engine_fails_are_left_to_run_again(files):
    write(files[0], [{"prompt": "slow", "max_tokens": 4000}, {"prompt": "die"}])
    done = scripted(files)
    assert (done.returncode, read(files[1])) == (1, [])
    assert "The engine is lost" in done.stderr
