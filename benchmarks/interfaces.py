"""Times one workload on the engine alone, through the HTTP server and through RunPod's queue.

Each runs in a process of its own, with the environment's settings. This one makes the load and
plays the queue, all on 127.0.0.1.
"""

import argparse
import asyncio
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import orjson

from benchmarks import children
from benchmarks.launch import ON_LOOPBACK, Launched
from benchmarks.loopback import LoopbackQueue, QueuedJob
from benchmarks.protocol import Figures, Plan, as_json
from benchmarks.workloads import WORKLOADS, Job

_HANDLER = Path(__file__).parents[1] / "handler.py"
_ROUTE = "/v1/completions"
_DONE = "data: [DONE]\n\n"
_LIMIT_S = 3600.0

# Runs jobs, that many at a time, and returns the tokens that they made.
Run = Callable[[list[Job], int], int]


def main() -> None:
    arguments = _arguments()
    plan = Plan(arguments.model, [arguments.workload], 0, arguments.scale, arguments.repeats)
    engine = children.measure("benchmarks.engine_alone", plan)
    if "error" in engine:
        sys.exit(engine["error"])
    results = {
        "engine": {key: engine[arguments.workload][key] for key in ("seconds", "runs", "tokens")}
    }
    with _launch(plan, "serve", **ON_LOOPBACK) as server:
        url = server.wait_for_server()
        results["http"] = _timed(plan, partial(through_http, url))
    with LoopbackQueue() as queue, _launch(plan, **queue.environment()) as worker:
        worker.wait_for_worker()
        for name, as_openai in (("queue", False), ("queue_openai", True)):
            run = partial(through_queue, queue, arguments.post_ms / 1000, as_openai)
            results[name] = _timed(plan, run)
    for figures in results.values():
        if figures["tokens"] != results["engine"]["tokens"]:
            sys.exit("The interfaces did not all make the same number of tokens")
        figures["tokens_per_second"] = figures["tokens"] / figures["seconds"]
        figures["share_of_engine"] = results["engine"]["seconds"] / figures["seconds"]
    sys.stdout.buffer.write(as_json(results))


def _timed(plan: Plan, run: Run) -> Figures:
    """The fastest of several runs, at the lengths that the engine alone had."""
    [(name, workload)] = plan.workloads().items()
    runs = []
    for attempt in range(plan.repeats):
        # Each interface has prompts of its own, since two share a process and its cache.
        jobs = workload.inputs(f"{name}{attempt}{time.monotonic()}")
        start = time.perf_counter()
        tokens = run(jobs, workload.concurrency)
        runs.append(time.perf_counter() - start)
    return {"seconds": min(runs), "runs": runs, "tokens": tokens}


def _launch(plan: Plan, *arguments: str, **settings: str) -> Launched:
    # As for the engine alone: random prompts make repetitive text, which flatters speculation.
    settings |= {"MODEL_NAME": plan.model, "SPECULATION": "false", "OUTPUT_FORMAT": "native"}
    return Launched(str(_HANDLER), *arguments, **settings)


def _openai_body(job: Job) -> dict[str, Any]:
    streaming = {"stream": job["stream"], "stream_options": {"include_usage": True}}
    return {"prompt": job["prompt"], **streaming, **job["sampling_params"]}


def _openai_tokens(reply: str) -> int:
    counts = re.findall(r'"completion_tokens": ?(\d+)', reply)
    if not counts:
        raise RuntimeError(f"a job failed: {reply[-500:]}")
    return int(counts[-1])


def through_http(url: str, jobs: list[Job], concurrency: int) -> int:
    async def send(session: aiohttp.ClientSession, job: Job) -> int:
        async with session.post(url + _ROUTE, data=orjson.dumps(_openai_body(job))) as response:
            return _openai_tokens(await response.text())

    async def send_all() -> int:
        connector = aiohttp.TCPConnector(limit=concurrency)
        timeout = aiohttp.ClientTimeout(_LIMIT_S)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            return sum(await asyncio.gather(*(send(session, job) for job in jobs)))

    return asyncio.run(send_all())


def through_queue(
    queue: LoopbackQueue, post_s: float, as_openai: bool, jobs: list[Job], concurrency: int
) -> int:
    """As a caller would, it sends the next job once it has an answer's last chunk."""
    waiting, tokens = jobs[::-1], 0
    running: list[QueuedJob] = []
    count = _last_openai_chunk if as_openai else _last_native_chunk

    def answered() -> list[QueuedJob]:
        return [sent for sent in running if sent.results or count(sent)]

    while waiting or running:
        batch = [waiting.pop() for _ in range(min(concurrency - len(running), len(waiting)))]
        calls = [{"route": _ROUTE, "body": _openai_body(j)} if as_openai else j for j in batch]
        running += queue.submit_together(calls, post_delay_s=post_s)
        for sent in queue.wait(answered, _LIMIT_S):
            if not (made := count(sent)):
                raise RuntimeError(f"a job failed: {sent.results}")
            running.remove(sent)
            tokens += made
    return tokens


def _last_openai_chunk(sent: QueuedJob) -> int:
    """The job's tokens once its last chunk has come, and 0 until then."""
    return _openai_tokens(sent.chunks[-1]) if sent.chunks and sent.chunks[-1].endswith(_DONE) else 0


def _last_native_chunk(sent: QueuedJob) -> int:
    if not sent.chunks:
        return 0
    [choice] = sent.chunks[-1]
    return choice["usage"]["output"] if choice["finish_reason"] else 0


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.interfaces", description=__doc__)
    add = parser.add_argument
    add("model", help="a Hugging Face id or a folder, with at least 40,000 tokens")
    streamed = [name for name, each in WORKLOADS.items() if each.stream and each.width == 1]
    add("--workload", choices=streamed, default="chat", help="default: %(default)s")
    add("--scale", type=float, default=1.0, help="multiplies jobs and lengths")
    add("--repeats", type=int, default=2, help="runs through each interface (%(default)s)")
    add("--post-ms", type=float, default=30.0, help="a post to the queue (%(default)s)")
    arguments = parser.parse_args()
    if arguments.scale <= 0 or arguments.repeats < 1 or arguments.post_ms < 0:
        parser.error("--scale and --repeats should be above 0, and --post-ms at least 0")
    return arguments


if __name__ == "__main__":
    main()
