"""The lines that a worker, a server and a handler log about jobs and load."""

import asyncio
import json
import logging
import re
import urllib.error
import urllib.request
from contextlib import suppress

import pytest

from benchmarks import loopback
from prong import LLM, RequestError
from prong.engine.stats import EngineStats
from prong.handler import make_handler
from prong.service.job_log import JobLog
from prong.service.load_log import load_line
from tests.support.models import write_tiny_model
from tests.support.scripted import COMMAND
from tests.support.worker import Server, Worker

SECRET = "mydiary"
SETTINGS = {
    "MODEL_NAME": "scripted",
    "SCRIPTED_CONSTANTS": json.dumps({"service.load_log.INTERVAL_S": 0.05}),
}
TIME = r"\d+\.\d{3}s"
ENDLESS = {"prompt": "slow", "max_tokens": 10**6, "stream": True}


@pytest.fixture(scope="module")
def processes():
    with Worker(COMMAND, **SETTINGS) as worker, Server(COMMAND, **SETTINGS) as server:
        yield worker, server.ready()


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with LLM(write_tiny_model(tmp_path_factory.mktemp("log")), device="cpu") as llm:
        yield llm


def line_of(process, job_id):
    pattern = rf"^.*{job_id} \| (?:Finished|Failed|Stopped).*\n"
    [line] = process.wait(lambda: re.findall(pattern, process.log(), re.MULTILINE))
    return line.rstrip()


def test_a_queue_worker_tells_good_failed_undelivered_and_stopped_jobs_apart(processes):
    worker, _ = processes
    good = worker.queue.submit({"prompt": "fast", "max_tokens": 3, "n": 2, "stream": True})
    assert re.fullmatch(
        rf"INFO +\| {good.id} \| Finished. total={TIME} prepared={TIME} first_chunk={TIME} "
        "prompt_tokens=4 cached_tokens=0 output_tokens=6",
        line_of(worker, good.id),
    )
    bad = worker.queue.submit({"prompt": "fast", "top_p": 2})
    assert re.fullmatch(
        rf"WARN .* Failed. total={TIME} error=top_p: should be less than or equal to 1",
        line_of(worker, bad.id),
    )
    broken = worker.queue.submit(
        {"openai_route": "/v1/completions", "openai_input": {"prompt": "raise it"}}
    )
    assert re.fullmatch(
        r"ERROR .* Failed. route=/v1/completions .* error=KeyError from support/scripted.py:\d+",
        line_of(worker, broken.id),
    )
    lost = worker.queue.submit(ENDLESS, fates={"job-stream": [loopback.REFUSED]})
    assert re.fullmatch("ERROR .* Failed. .*could not be delivered.*", line_of(worker, lost.id))

    endless = worker.queue.submit(ENDLESS)
    worker.wait(lambda: endless.chunks and "running=1 waiting=0" in worker.log())
    worker.queue.cancel(endless)
    assert re.fullmatch(r"INFO .* Stopped. .* output_tokens=\d+", line_of(worker, endless.id))


def test_the_server_logs_a_call_under_its_replys_id(processes):
    _, server = processes

    def post(body):
        return urllib.request.urlopen(f"{server.url}/v1/completions", json.dumps(body).encode())

    with post({"prompt": "fast"}) as reply:
        line = line_of(server, json.load(reply)["id"].removeprefix("cmpl-"))
    assert re.fullmatch(r"\d{4}-.* INFO .* route=/v1/completions .* output_tokens=16", line)
    with pytest.raises(urllib.error.HTTPError) as raised:
        post({"prompt": "a" * 9000})
    raised.value.close()
    server.wait(lambda: re.search("WARNING .* Failed. .* 9000 characters", server.log()))
    with post(ENDLESS) as reply:
        job_id = re.search(rb"cmpl-(\w+)", reply.readline())[1].decode()
        server.wait(lambda: "running=1 waiting=0" in server.log())
    assert "Stopped." in line_of(server, job_id)


def tool_call(**fields):
    return {"openai_input": {"messages": [{"role": "user", "content": "Hi"}]} | fields}


@pytest.mark.parametrize(
    "job",
    [
        {"prompt": "Hi", f"about {SECRET}": 1},
        {"prompt": "Hi", "logit_bias": {SECRET: 1}},
        {"prompt": "Hi", "structured_outputs": {SECRET: 1}},
        {"prompt": "Hi", "guided_grammar": f"start: {SECRET}"},
        {"prompt": "Hi", "guided_json": {"$ref": f"#/$defs/{SECRET}"}},
        tool_call(tools=[{"type": "function", "function": {"name": SECRET}}] * 2),
    ],
)
def test_an_error_is_logged_with_nothing_of_its_job(llm, job, caplog):
    async def run():
        return [chunk async for chunk in make_handler(llm.engine)({"id": "j1", "input": job})]

    [chunk] = asyncio.run(run())
    assert "error" in chunk
    [line] = caplog.messages
    assert re.fullmatch(r"j1 \| Failed. .* error=.+: .+", line)
    assert SECRET not in line


def test_a_problem_is_logged_only_if_the_source_spells_it_out(caplog):
    with suppress(RequestError), JobLog():
        raise RequestError("tools[0]", "is wrong")
    with suppress(RequestError), JobLog():
        raise RequestError("tools[0]", f"{SECRET} is wrong")
    literal, quoting = (line.partition("error=")[2] for line in caplog.messages)
    assert literal == "tools: is wrong"
    assert re.fullmatch(r"tools: RequestError from service/test_job_log.py:\d+", quoting)


def test_jobs_that_take_turns_in_one_task_each_get_their_own_line(llm, caplog):
    async def run():
        handler, fields = make_handler(llm.engine), {"ignore_eos": True, "stream": True}
        streams = [
            handler({"id": count, "input": {"prompt": [5] * count, "max_tokens": count} | fields})
            for count in (3, 4)
        ]
        for stream in streams:
            await anext(stream)
        await llm.generate_async([5] * 2, max_tokens=2, ignore_eos=True)
        for stream in streams:
            async for _ in stream:
                pass

    with caplog.at_level(logging.INFO, "prong.job"):
        asyncio.run(run())
    counts = [re.search("prompt_tokens=(.).* output_tokens=(.)", each) for each in caplog.messages]
    assert ["".join(each.groups()) for each in counts] == ["22", "33", "44"]


def test_the_load_is_rates_since_the_last_line_and_nothing_when_idle():
    before = EngineStats(steps=1, prompt_tokens=10, generated_tokens=5, preemptions=1)
    now = EngineStats(steps=9, prompt_tokens=110, generated_tokens=30, cached_prompt_tokens=16)
    now.running_jobs, now.held_pages, now.total_pages, now.preemptions = 2, 1, 8, 4
    assert load_line(before, now, 10) == (
        "prompt_tokens=10.0/s cached_tokens=1.6/s output_tokens=2.5/s running=2 waiting=0 "
        "cache_used=12.5% preemptions=3"
    )
    assert load_line(before, before, 10) is None
