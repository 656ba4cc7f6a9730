"""What the worker depends on in RunPod's SDK, through the real SDK and a scripted engine."""

import asyncio
import json
import signal
import socket
import urllib.request
from contextlib import suppress

import pytest
from aiohttp import ClientSession, web

from benchmarks import loopback
from benchmarks.loopback import ACCEPTED, Fate
from prong.jobs import limits
from prong.worker.queue_client import QueueClient, QueueUrls
from tests.support.scripted import COMMAND
from tests.support.worker import Worker, join_stream

ENDLESS = 10**6
FAST = {"prompt": "fast", "max_tokens": 2}
STREAM = {"prompt": "slow", "max_tokens": 60, "stream": True}


def scripted_worker(*flags, constants=None, **settings):
    constants = json.dumps({"worker.dispatcher._LAST_REPLY_S": 0.5} | (constants or {}))
    defaults = {"MODEL_NAME": "scripted", "SCRIPTED_CONSTANTS": constants}
    return Worker((*COMMAND, *flags), **(defaults | settings))


@pytest.fixture(scope="module")
def worker():
    with scripted_worker(MAX_CONCURRENCY=512, RUNPOD_LOG_LEVEL="DEBUG") as worker:
        yield worker


@pytest.fixture(scope="module")
def impatient():
    """A worker that gives up on a post within seconds."""
    waits = {"jobs.limits.MAX_POST_TRY_S": 1.5, "jobs.limits.MAX_POST_S": 2.5}
    with scripted_worker(constants=waits) as worker:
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


def test_at_most_300_jobs_are_held_and_the_heartbeat_names_them(worker):
    queue = worker.queue
    *running, last = queue.submit_together([{"prompt": "slow", "max_tokens": ENDLESS}] * 301)
    worker.wait(lambda: queue.pings and set(queue.pings[-1]) == {job.id for job in running})
    assert last.worker is None
    queue.cancel(running.pop())
    worker.wait(lambda: last.worker and last.id in queue.pings[-1])
    for job in [*running, last]:
        queue.cancel(job)
    worker.wait(lambda: queue.pings[-1] == [])


def test_no_job_is_taken_while_another_waits_for_room(worker):
    queue = worker.queue
    waiting = queue.submit({"prompt": "slow, waiting", "max_tokens": ENDLESS})
    worker.wait(lambda: "submitted slow, waiting" in worker.log())
    later = queue.submit(FAST)
    worker.wait(lambda: queue.pings and waiting.id in queue.pings[-1])
    assert later.worker is None
    queue.cancel(waiting)
    assert worker.choices(later)


def test_a_stop_that_overtakes_the_reply_with_its_job_still_stops_it(worker):
    queue, endless = worker.queue, {"prompt": "slow", "max_tokens": ENDLESS, "stream": True}
    witness = queue.submit(endless)
    worker.wait(lambda: witness.chunks)
    queue.body_may_leave.clear()
    overtaken, other = queue.submit_together([endless | {"prompt": "slow, overtaken"}, FAST])
    worker.wait(lambda: other.worker)
    seen = len(witness.chunks)
    worker.wait(lambda: len(witness.chunks) > seen + 5)
    queue.cancel(overtaken)
    queue.cancel(witness)
    worker.wait(lambda: f"{witness.id} | Stopping job" in worker.log())
    queue.body_may_leave.set()
    assert worker.choices(other)
    assert "overtaken" not in worker.log()


def test_a_retry_runs_after_a_stop_that_found_no_job(worker):
    queue = worker.queue
    witness = queue.submit({"prompt": "slow", "max_tokens": ENDLESS, "stream": True})
    job = queue.submit(FAST)
    worker.wait(lambda: witness.chunks and f"{job.id} | Finished." in worker.log())
    queue.cancel(job)
    queue.cancel(witness)
    worker.wait(lambda: f"{witness.id} | Stopping job" in worker.log())
    assert worker.result(queue.retry(job)) == job.results[0]


def test_a_retry_runs_while_the_failure_is_still_being_acknowledged(worker):
    job = worker.queue.submit(FAST, fates={"job-stream": [loopback.REFUSED]}, post_delay_s=600)
    assert "error" in worker.result(job)
    assert worker.choices(worker.queue.retry(job))


def test_a_job_that_is_handed_over_twice_runs_once(worker):
    job = worker.queue.submit(STREAM)
    worker.wait(lambda: job.chunks)
    with worker.queue._changed:
        worker.queue._waiting.append(job)
        worker.queue._changed.notify_all()
    assert worker.result(job) == {"output": job.chunks}


def submit_with_fates(worker, job_input, kind, fates):
    """One job for each fate, all at once, so that their waits overlap."""
    earlier = [ACCEPTED] * (kind == "job-stream")
    return [worker.queue.submit(job_input, fates={kind: [*earlier, fate]}) for fate in fates]


def test_a_chunk_that_surely_did_not_arrive_is_sent_again(worker):
    fates = [loopback.THROTTLED, loopback.UNAVAILABLE, Fate(False, 408)]
    for job in submit_with_fates(worker, STREAM, "job-stream", fates):
        assert worker.result(job) == {"output": job.chunks}
        assert join_stream(job.chunks)[0]["text"] == "x" * 60
        assert job.fates["job-stream"] == []


def test_a_chunk_is_sent_again_once_its_connection_is_no_longer_refused(caplog):
    async def receive(request):
        bodies.append(await request.read())
        return web.Response()

    async def post_and_then_listen(port):
        url = f"http://127.0.0.1:{port.getsockname()[1]}/$ID"
        runner = web.ServerRunner(web.Server(receive))
        await runner.setup()
        async with ClientSession() as session:
            client = QueueClient(session, QueueUrls(str, None, url, url))
            posting = asyncio.create_task(client.post_chunk("job", b"{}"))
            while not (caplog.messages or posting.done()):
                await asyncio.sleep(0.01)
            await web.SockSite(runner, port).start()
            await posting
        await runner.cleanup()

    bodies = []
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        asyncio.run(post_and_then_listen(port))
    assert bodies == [b"{}"]
    assert caplog.messages[0] == "Posting job job again after ClientConnectorError"


def test_any_other_mishap_to_a_chunk_fails_its_job_and_ends_its_stream(impatient):
    causes = {
        loopback.REFUSED: "status 400",
        loopback.BROKEN: "status 500",
        loopback.DROPPED: "ServerDisconnectedError",
        loopback.HUNG: "TimeoutError",
        loopback.STORED_THEN_DROPPED: "ServerDisconnectedError",
        loopback.STORED_THEN_HUNG: "TimeoutError",
        loopback.STORED_THEN_BAD_GATEWAY: "status 502",
    }
    endless = STREAM | {"prompt": "slow, undelivered", "max_tokens": ENDLESS}
    jobs = submit_with_fates(impatient, endless, "job-stream", causes)
    for job, (fate, cause) in zip(jobs, causes.items(), strict=True):
        error = f"worker: a chunk could not be delivered to RunPod ({cause}); send the job again"
        assert impatient.result(job) == {"error": error}
        assert len(job.chunks) == 1 + fate.is_stored
    assert impatient.log().count("aborted slow, undelivered") == len(jobs)


def test_a_result_is_sent_again_unless_it_was_refused(impatient):
    fates = [loopback.HUNG, loopback.DROPPED, loopback.BROKEN, loopback.STORED_THEN_DROPPED]
    for job, fate in zip(submit_with_fates(impatient, FAST, "job-done", fates), fates, strict=True):
        impatient.wait(lambda job=job: f"{job.id} | Finished." in impatient.log())
        assert job.results == [{"output": job.chunks}] * (1 + fate.is_stored)


def test_a_result_that_cannot_be_posted_gives_way_to_a_short_error(impatient):
    fates = {"status 400": [loopback.REFUSED], "TimeoutError": [loopback.HUNG] * 2}
    jobs = [impatient.queue.submit(FAST, fates={"job-done": each}) for each in fates.values()]
    throttled = impatient.queue.submit(FAST, fates={"job-stream": [loopback.THROTTLED] * 99})
    for job, cause in zip(jobs, fates, strict=True):
        error = f"worker: the result could not be delivered to RunPod ({cause}); send the job again"
        assert impatient.result(job) == {"error": error}
    assert "status 429" in impatient.result(throttled)["error"]


def test_an_openai_stream_that_loses_a_chunk_gets_an_error_event_and_no_end(worker):
    call = {"openai_route": "/v1/completions", "openai_input": STREAM}
    [job] = submit_with_fates(worker, call, "job-stream", [loopback.REFUSED])
    error = worker.result(job)["error"]
    assert json.loads(error)["error"]["type"] == "server_error"
    assert job.chunks[1:] == [f"data: {error}\n\n"]


def test_so_does_a_job_that_output_format_makes_an_openai_stream():
    with scripted_worker(OUTPUT_FORMAT="openai") as worker:
        [job] = submit_with_fates(worker, STREAM, "job-stream", [loopback.REFUSED])
        error = worker.result(job)["error"]
        assert job.chunks[1:] == [f"data: {error}\n\n"]
        assert json.loads(error)["error"]["type"] == "server_error"


def test_a_job_that_python_cannot_read_fails_alone(worker):
    deep = b"[" * 20_000 + b"]" * 20_000
    unreadable = [
        b'{"prompt": "my diary \\" ]}", "seed": %b}' % (b"9" * 5000),
        b'{"prompt": "my diary", "guided_json": %b}' % deep,
        b'{"prompt": "my diary \xff"}',
        b"9" * 5000,
    ]
    call = b'{"openai_route": "/v1/completions", "openai_input": {"stream": true, "user": %b}}'
    first, *bad, stream, last = worker.queue.submit_together([FAST, *unreadable, call % deep, FAST])
    assert worker.choices(first) == worker.choices(last)
    for job in bad:
        assert worker.result(job)["error"].startswith("input: is not valid JSON: ")
        assert "diary" not in job.results[0]["error"]
    error = worker.result(stream)["error"]
    assert stream.chunks == [f"data: {error}\n\n"]
    assert "diary" not in worker.log()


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


def test_an_answer_that_outgrows_the_result_fails_unless_it_is_streamed(worker):
    job_input = {"prompt": "fast", "n": 11, "max_tokens": 10**6}
    assert "10 MB; lower n, max_tokens" in worker.run(job_input)["error"]
    job = worker.queue.submit(job_input | {"stream": True})
    assert worker.result(job) == {"output": {"streamed_only": True, "chunks": len(job.chunks)}}
    assert [choice["text"] for choice in join_stream(job.chunks)] == ["x" * 10**6] * 11


def test_an_unstreamed_answer_too_large_for_a_chunk_is_only_in_the_result(worker):
    job = worker.queue.submit({"prompt": "fast", "max_tokens": 2 * 10**6})
    assert worker.choices(job)[0]["text"] == "x" * 2 * 10**6
    assert job.chunks == []


def test_a_stream_has_no_limit_on_what_gathers_between_two_posts(worker):
    job = worker.queue.submit({"prompt": "fast", "n": 32, "max_tokens": 10**6, "stream": True})
    assert worker.result(job)["output"]["streamed_only"]
    assert sum(len(choice["text"]) for chunk in job.chunks for choice in chunk) == 32 * 10**6


def test_a_result_that_must_outgrow_the_queue_is_never_run(worker):
    job_input = {"prompt": "doomed", "n": 100, "logprobs": 20, "ignore_eos": True}
    assert "10 MB" in worker.run(job_input)["error"]
    assert "doomed" not in worker.log()


def test_sigterm_finishes_running_jobs_and_those_on_their_way_and_asks_for_no_more():
    with scripted_worker() as worker:
        queue = worker.queue
        job = queue.submit(STREAM)
        cancelled = queue.submit({"prompt": "slow", "max_tokens": ENDLESS})
        worker.wait(lambda: job.chunks and cancelled.worker)
        queue.headers_may_leave.clear()
        on_their_way = queue.submit_together([FAST] * 10)
        worker.wait(lambda: on_their_way[-1].worker)
        worker.process.send_signal(signal.SIGTERM)
        assert join_stream(worker.result(job)["output"])[0]["text"] == "x" * 60
        queue.headers_may_leave.set()
        assert all(worker.choices(each) for each in on_their_way)
        late = queue.submit(FAST)
        queue.cancel(cancelled)
        assert worker.exit_status() == 0
        assert late.worker is None
        assert "engine closed" in worker.log()


@pytest.mark.parametrize("is_reply_on_its_way", [False, True])
def test_sigterm_ends_an_idle_worker_but_not_before_a_reply_that_has_begun(is_reply_on_its_way):
    with loopback.LoopbackQueue(hold_s=600) as queue, scripted_worker(queue=queue) as worker:
        queue.body_may_leave.clear()
        jobs = queue.submit_together([FAST] * is_reply_on_its_way)
        worker.wait(lambda: queue.polls)
        worker.process.send_signal(signal.SIGTERM)
        seen = len(queue.pings)
        if jobs:
            worker.wait(lambda: len(queue.pings) > seen + 1)
        queue.body_may_leave.set()
        assert worker.exit_status() == 0
        assert all(job.results == [{"output": job.chunks}] for job in jobs)


def test_a_second_ctrl_c_ends_a_worker_that_waits_for_its_poll():
    patient = {"worker.dispatcher._LAST_REPLY_S": 600}
    with (
        loopback.LoopbackQueue(hold_s=600) as queue,
        scripted_worker(queue=queue, constants=patient) as worker,
    ):
        worker.wait(lambda: queue.polls)
        worker.process.send_signal(signal.SIGINT)
        worker.wait(lambda: "Ctrl-C again stops at once" in worker.log())
        worker.process.send_signal(signal.SIGINT)
        assert worker.exit_status() == 130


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
