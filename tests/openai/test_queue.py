"""What only the queue has: its spellings of a call, its sizes, and worker-vllm's output."""

import asyncio
import json
import subprocess
import sys
from contextlib import ExitStack

import orjson
import pytest
from prometheus_client.parser import text_string_to_metric_families

from prong import StartupError
from prong.handler import make_handler
from prong.jobs import limits
from prong.service.transport import Transport
from prong.serving import Serving
from tests.support.scripted import ScriptedEngine
from tests.support.worker import ROOT, join_stream

BODY = {"prompt": "A river", "max_tokens": 3, "seed": 1}


def test_both_spellings_of_a_call(worker):
    [first] = worker.run({"openai_route": "/v1/completions", "openai_input": BODY})["output"]
    [second] = worker.run({"route": "/v1/completions", "method": "post", "body": BODY})["output"]
    assert first["choices"] == second["choices"]
    assert worker.run({"route": "/v1/models"})["output"][0]["data"][0]["id"] == "Org/Tiny"
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    assert worker.run({"openai_input": chat})["output"][0]["object"] == "chat.completion"
    assert "output" in worker.run(BODY | {"openai_route": None, "openai_input": None})
    assert "body: should be" in worker.run(BODY | {"route": "/v1/completions"})["error"]


def test_a_key_that_runpod_adds_beside_its_route_is_ignored(worker):
    call = {"openai_route": "/v1/completions", "openai_input": BODY}
    [plain] = worker.run(call)["output"]
    [added_to] = worker.run(call | {"headers": {"a": 1}, "method": 5, "route": "/"})["output"]
    assert added_to["choices"] == plain["choices"]


def test_health_and_metrics_are_jobs(worker):
    def generated():
        [page] = worker.run({"route": "/metrics"})["output"]
        samples = {s.name: s.value for f in text_string_to_metric_families(page) for s in f.samples}
        return samples["prong_generated_tokens_total"]

    assert worker.run({"openai_route": "/health"}) == {"output": [{"status": "ok"}]}
    before = generated()
    worker.run(BODY | {"ignore_eos": True})
    assert generated() - before == BODY["max_tokens"]


def test_a_stream_is_whole_events_and_a_slow_link_merges_them(worker):
    body = BODY | {"stream": True, "max_tokens": 50, "ignore_eos": True}
    job = worker.queue.submit({"route": "/v1/completions", "body": body}, post_delay_s=0.2)
    assert worker.result(job) == {"output": job.chunks}
    assert all(chunk.startswith("data: {") and chunk.endswith("\n\n") for chunk in job.chunks)
    assert job.chunks[-1].endswith("}\n\ndata: [DONE]\n\n")
    assert len(job.chunks) < 50


def test_a_failed_stream_has_an_error_event_and_fails_the_job(worker):
    job = worker.queue.submit({"route": "/v1/completions", "body": {"stream": True}})
    error = worker.result(job)["error"]
    assert job.chunks == [f"data: {error}\n\n"]
    assert json.loads(error)["error"]["message"] == "prompt: is required"


def test_worker_vllms_output_wraps_the_native_choices(worker, native):
    job = {"prompt": "A river", "n": 3, "seed": 3, "max_tokens": 40, "logit_bias": {"2": 4}}
    expected = native.generate(**job)
    usage = expected[0]["usage"] | {"output": sum(each["usage"]["output"] for each in expected)}
    slots = [each | {"tokens": [each["text"]]} for each in expected]
    assert worker.run(job) == {"output": [{"choices": slots, "usage": usage}]}

    chunks = worker.run(job | {"stream": True})["output"]
    assert all([slot["index"] for slot in chunk["choices"]] == [0, 1, 2] for chunk in chunks)
    for index, each in enumerate(expected):
        assert (
            "".join(t for chunk in chunks for t in chunk["choices"][index]["tokens"])
            == each["text"]
        )
    assert chunks[-1]["usage"] == usage
    news = [[slot for slot in chunk["choices"] if slot.pop("tokens")] for chunk in chunks]
    assert join_stream(news) == expected


def scripted_yields(job_input, **serving):
    async def run():
        handler = make_handler(ScriptedEngine(), Serving(**serving), through_queue=True)
        return [orjson.loads(orjson.dumps(chunk)) async for chunk in handler({"input": job_input})]

    return asyncio.run(run())


def fit_the_stream(chunks):
    return all(len(orjson.dumps({"output": chunk})) <= limits.MAX_CHUNK_BYTES for chunk in chunks)


def test_a_large_chunk_is_split():
    body = {"prompt": "fast", "n": 2, "max_tokens": 1_200_000, "stream": True}
    chunks = scripted_yields({"route": "/v1/completions", "body": body})
    assert fit_the_stream(chunks)
    *events, _ = "".join(chunks).removeprefix("data: ").split("\n\ndata: ")
    assert sum(len(json.loads(event)["choices"][0]["text"]) for event in events) == 2_400_000

    chunks = scripted_yields(body, output_format="worker-vllm")
    assert fit_the_stream(chunks)
    assert chunks[-1]["usage"] == {"input": 4, "output": 2_400_000}


def test_an_event_that_no_chunk_can_hold_is_cut(native):
    async def run():
        handler = make_handler(native.engine, through_queue=True)
        job = {"input": {"route": "/v1/responses", "body": body}}
        return [orjson.loads(orjson.dumps(chunk)) async for chunk in handler(job)]

    body = {"input": "a", "max_output_tokens": 2, "stream": True}
    body["metadata"] = {"a": '"🌊' * 200_000}
    chunks = asyncio.run(run())
    assert fit_the_stream(chunks)
    last = json.loads("".join(chunks).rpartition("\ndata: ")[2])
    assert last["response"]["metadata"] == body["metadata"]


def test_an_answer_past_the_queues_limit_fails_unless_it_is_streamed():
    body = {"prompt": "fast", "n": 11, "max_tokens": 10**6}
    [failure] = scripted_yields({"route": "/v1/completions", "body": body})
    assert "10 MB" in json.loads(failure["error"])["error"]["message"]
    chunks = scripted_yields({"route": "/v1/completions", "body": body | {"stream": True}})
    assert fit_the_stream(chunks)
    assert chunks[-1].endswith("data: [DONE]\n\n")


def test_tokens_gather_for_longer_as_more_streams_are_open():
    transport = Transport.queue()
    with ExitStack() as stack:
        intervals = {}
        for count in range(1, 501):
            stack.enter_context(transport.streams)
            intervals[count] = transport.interval_s()
    assert [intervals[count] for count in (1, 10, 500)] == pytest.approx([0.002, 0.02, 0.1])
    assert transport.interval_s() == 0


def test_a_parser_that_is_lacking_stops_the_start(native):
    with pytest.raises(StartupError, match="TOOL_CALL_PARSER"):
        make_handler(native.engine, Serving(tool_parser="unheard_of"))


def test_the_worker_starts_without_the_openai_routes_or_the_server():
    code = "import sys, prong.cli, prong.worker.run; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    late = ("prong.openai", "prong.server", "prong.chat_formats", "prometheus_client", "aiohttp")
    assert "prong.handler" in modules
    assert not [name for name in modules if name.startswith(late)]


HUB_TESTS = json.loads((ROOT / ".runpod/tests.json").read_bytes())["tests"]


@pytest.mark.parametrize("test", HUB_TESTS, ids=lambda test: test["name"])
def test_the_hubs_test_jobs_succeed(worker, test):
    assert worker.run(test["input"]).keys() == {"output"}
