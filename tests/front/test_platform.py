"""What the worker depends on in RunPod's SDK, through the real SDK and a scripted engine."""

import json
import re
import signal
import socket
import urllib.request
from contextlib import suppress

import pytest

from benchmarks.loopback import QueuedJob
from prong import limits
from tests.front.scripted import COMMAND
from tests.support.worker import Worker, join_stream

ENDLESS = 10**6


def scripted_worker(*flags, **settings):
    return Worker((*COMMAND, *flags), **({"MODEL_NAME": "scripted"} | settings))


@pytest.fixture(scope="module")
def worker():
    with scripted_worker(MAX_CONCURRENCY=8) as worker:
        yield worker


def test_a_yield_is_one_post_and_the_result_lists_them_all(worker):
    job = worker.queue.submit({"prompt": "slow", "max_tokens": 6, "stream": True})
    assert worker.result(job) == {"output": job.chunks}
    assert join_stream(job.chunks)[0]["text"] == "x" * 6


def test_an_unstreamed_job_is_one_yield(worker):
    choice = {"text": "xx", "finish_reason": "length", "usage": {"input": 4, "output": 2}}
    assert worker.run({"prompt": "fast", "n": 2, "max_tokens": 2}) == {
        "output": [[{"index": index, "seed": 7} | choice for index in range(2)]]
    }


def test_an_error_fails_the_job_with_a_plain_string(worker):
    assert worker.run({"prompt": "a", "top_q": 1})["error"].startswith("top_q: unknown field")
    assert worker.run(None)["error"].startswith("input: should be an object")


def test_a_bug_sends_no_traceback_and_logs_no_message(worker):
    error = worker.run({"prompt": "raise my secret"})["error"]
    assert error == "worker: an internal error (KeyError); the worker's log says where"
    assert "scripted.py" in worker.log()
    assert "'raise my secret'" not in worker.log()


@pytest.mark.parametrize("job", [{"prompt": "\ud800"}, {"\ud800": 1}, {"stop": "\ud800"}])
def test_a_lone_surrogate_still_gets_a_result(worker, job):
    assert "error" in worker.run(job)


def test_minus_infinity_leaves_as_strict_json(worker):
    [choice] = worker.generate({"prompt": "fast", "max_tokens": 1, "logprobs": 1})
    assert choice["logprobs"][0]["top"] == [{"token_id": 121, "token": "y", "logprob": -9999}]


def test_answers_stay_out_of_the_log(worker):
    job = worker.queue.submit({"prompt": "fast", "max_tokens": 40})
    worker.wait(lambda: f"{job.id} | Finished." in worker.log())
    assert "x" * 40 not in worker.log()


@pytest.mark.parametrize("post_delay_s", [0, 600], ids=["between posts", "during a post"])
def test_a_cancel_aborts_the_job_and_no_result_follows(worker, post_delay_s):
    prompt = f"slow, cancelled {post_delay_s}"
    job = worker.queue.submit(
        {"prompt": prompt, "max_tokens": ENDLESS, "stream": True}, post_delay_s=post_delay_s
    )
    worker.wait(lambda: job.chunks)
    worker.queue.cancel(job)
    worker.wait(lambda: f"aborted {prompt}" in worker.log())
    assert worker.generate({"prompt": "fast", "max_tokens": 1})
    assert job.results == []


def test_slots_bound_the_jobs_and_the_heartbeat_names_them(worker):
    queue = worker.queue
    *running, ninth = queue.submit_together([{"prompt": "slow", "max_tokens": ENDLESS}] * 9)
    worker.wait(lambda: queue.pings and set(queue.pings[-1]) == {job.id for job in running})
    assert ninth.worker is None
    queue.cancel(running.pop())
    worker.wait(lambda: ninth.worker)
    for job in [*running, ninth]:
        queue.cancel(job)
    worker.wait(lambda: queue.pings[-1] == [])


def test_a_stop_that_overtakes_its_job_still_stops_it(worker):
    queue, job_input = worker.queue, {"prompt": "slow, overtaken", "max_tokens": ENDLESS}
    queue.cancel(QueuedJob("overtaken", job_input, worker="w1"))
    worker.wait(lambda: not queue._stops)
    with queue._changed:
        queue._waiting.append(QueuedJob("overtaken", job_input))
    assert "output" in worker.run({"prompt": "fast", "max_tokens": 1})
    seen = len(queue.pings)
    worker.wait(lambda: len(queue.pings) > seen + 1)
    assert "overtaken" not in queue.pings[-1]


def test_a_post_that_fails_is_tried_again(worker):
    job = worker.queue.submit(
        {"prompt": "fast", "max_tokens": 2, "stream": True}, failing_posts={"job-stream": 1}
    )
    assert worker.result(job) == {"output": job.chunks}
    assert job.failing_posts == {"job-stream": 0}


def test_a_result_is_posted_again_after_the_sdk_gives_up(worker):
    job = worker.queue.submit({"prompt": "fast", "max_tokens": 2}, failing_posts={"job-done": 3})
    assert worker.choices(job)[0]["text"] == "xx"
    assert job.failing_posts == {"job-done": 0}


def test_posting_ends_on_a_refusal_or_in_time():
    script = """
import asyncio, types
from aiohttp import ClientConnectionError, ClientError, ClientResponseError
from prong import limits, sdk

limits.MAX_POST_S, sdk._RETRY_S = 0.5, 0.01
for error in ClientResponseError(None, (), status=400), ClientConnectionError():
    tries = []

    async def transmit(*_):
        tries.append(1)
        raise error

    session = types.SimpleNamespace(headers={"X-Request-ID": "job"})
    try:
        asyncio.run(sdk._keep_posting(transmit, session, "url", "{}"))
    except ClientError:
        print("tries", min(len(tries), 2))
"""
    with Worker(("-c", script)) as process:
        assert process.exit_status() == 0
        assert re.findall(r"tries (\d)", process.log()) == ["1", "2"]


def test_a_poll_that_fails_is_tried_again(worker):
    worker.queue.failing_polls = 1
    for _ in range(2):
        assert worker.generate({"prompt": "fast", "max_tokens": 1})
    worker.wait(lambda: "Could not fetch jobs" in worker.log())


def test_a_large_chunk_is_split(worker):
    job_input = {"prompt": "fast", "n": 2, "max_tokens": 1200, "logprobs": 20}
    job = worker.queue.submit(job_input | {"stream": True})
    assert join_stream(worker.result(job)["output"]) == worker.generate(job_input)
    assert sum(job.chunk_bytes) > 2 * limits.MAX_CHUNK_BYTES
    assert max(job.chunk_bytes) <= limits.MAX_CHUNK_BYTES


@pytest.mark.parametrize("stream", [False, True])
def test_a_result_that_outgrows_the_queue_fails(worker, stream):
    job = worker.queue.submit(
        {"prompt": "fast", "n": 9, "max_tokens": 1100, "logprobs": 20, "stream": stream}
    )
    assert "lower n, max_tokens, logprobs" in worker.result(job)["error"]
    assert sum(job.chunk_bytes) <= limits.MAX_RESULT_BYTES + 1000


def test_a_result_that_must_outgrow_the_queue_is_never_run(worker):
    job_input = {"prompt": "doomed", "n": 100, "logprobs": 20, "ignore_eos": True}
    assert "10 MB" in worker.run(job_input)["error"]
    assert "doomed" not in worker.log()


def test_sigterm_finishes_running_jobs_and_takes_no_more():
    with scripted_worker() as worker:
        job = worker.queue.submit({"prompt": "slow", "max_tokens": 50, "stream": True})
        cancelled = worker.queue.submit({"prompt": "slow", "max_tokens": ENDLESS})
        worker.wait(lambda: job.chunks and cancelled.worker)
        worker.process.send_signal(signal.SIGTERM)
        assert join_stream(worker.result(job)["output"])[0]["text"] == "x" * 50
        late = worker.queue.submit({"prompt": "fast"})
        worker.queue.cancel(cancelled)
        assert worker.exit_status() == 0
        assert late.worker is None
        assert "engine closed" in worker.log()


def test_sigterm_while_loading_ends_the_worker(tmp_path):
    with scripted_worker(SCRIPTED_GATE=tmp_path / "never") as worker:
        worker.wait(lambda: "loading" in worker.log())
        worker.process.send_signal(signal.SIGTERM)
        assert worker.exit_status() == 0


@pytest.mark.parametrize(("script", "fault"), [("die", "it died"), ("stall", "stalled for over")])
def test_a_lost_engine_fails_its_jobs_once_and_ends_the_process(script, fault):
    with scripted_worker() as worker:
        bystander = worker.queue.submit({"prompt": "slow", "max_tokens": ENDLESS, "stream": True})
        worker.wait(lambda: bystander.chunks)
        culprit = worker.queue.submit({"prompt": script})
        assert worker.exit_status() == 1
        for job in (bystander, culprit):
            [result] = job.results
            assert result["error"].startswith(f"engine: {fault}")
        assert fault in worker.log().splitlines()[-1]


@pytest.mark.parametrize(
    ("settings", "line"),
    [
        ({"MODEL_NAME": ""}, "Cannot start: MODEL_NAME: is required"),
        ({"MAX_MODEL_LEN": "long"}, "Cannot start: MAX_MODEL_LEN: should be an integer"),
    ],
)
def test_a_wrong_setting_ends_the_worker_with_one_line(settings, line):
    with scripted_worker(**settings) as worker:
        assert worker.exit_status() == 1
        [logged] = worker.log().splitlines()
        assert logged.startswith(line)


def test_the_sdks_test_server_runs_a_job():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/runsync",
        json.dumps({"input": {"prompt": "fast", "max_tokens": 3}}).encode(),
        {"Content-Type": "application/json"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def answer():
        with suppress(OSError), direct.open(request, timeout=10) as response:
            return json.load(response)

    flags = ("--rp_serve_api", "--rp_api_host", "127.0.0.1", "--rp_api_port", str(port))
    with scripted_worker(*flags) as worker:
        assert worker.wait(answer)["output"][0][0]["text"] == "xxx"
