"""Prints each route's host CPU time for the same chats, as a share of `/v1/chat/completions`'s.

python -m benchmarks.counts.host_routes [--only CASE ...] [--via INTERFACE ...]

The kernels are skipped. The routes take turns in one process, and a share is the median over the
rounds. Chat runs twice in each, so its second column shows the noise.
"""

import argparse
import asyncio
import random
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import NamedTuple

import aiohttp
import orjson

from benchmarks.counts.host import POST_S, PROCESS, TOKENIZER, Meter, metered, stand_in_settings
from benchmarks.launch import ON_LOOPBACK, Launched
from benchmarks.loopback import LoopbackQueue
from benchmarks.workloads import Job

_LIMIT_S = 3600.0
_WORDS = ("red", "river", "stone", "under", "nine", "walks", "bright", "of")
_PROMPT_WORDS = 64


class Case(NamedTuple):
    jobs: int
    concurrency: int
    tokens: int
    stream: bool


CASES = {
    "plain": Case(128, 128, 256, False),
    "stream": Case(128, 128, 256, True),
    "single": Case(1, 1, 256, True),
    # What a call costs whatever its length weighs most here.
    "short": Case(128, 32, 16, True),
}


def _chat(messages: list[Job], tokens: int) -> Job:
    return {"messages": messages, "max_tokens": tokens, "stream_options": {"include_usage": True}}


# Each column's route, and its body for some messages and a length.
_COLUMNS: dict[str, tuple[str, Callable[[list[Job], int], Job]]] = {
    "chat": ("/v1/chat/completions", _chat),
    "chat again": ("/v1/chat/completions", _chat),
    "responses": ("/v1/responses", lambda m, tokens: {"input": m, "max_output_tokens": tokens}),
    "messages": ("/v1/messages", lambda m, tokens: {"messages": m, "max_tokens": tokens}),
    "count": ("/v1/messages/count_tokens", lambda m, _: {"messages": m}),
    "tokenize": ("/tokenize", lambda m, _: {"messages": m}),
}


def _calls(column: str, case: Case) -> list[Job]:
    """The same prompts and seeds in every column, which never meet a cache."""
    (route, body), words = _COLUMNS[column], random.Random(0)
    calls = []
    for seed in range(case.jobs):
        messages = [{"role": "user", "content": " ".join(words.choices(_WORDS, k=_PROMPT_WORDS))}]
        fields = {"stream": case.stream, "temperature": 0.85, "seed": seed, "ignore_eos": True}
        fields["cache_salt"] = uuid.uuid4().hex
        calls.append({"route": route, "body": body(messages, case.tokens) | fields})
    return calls


def _made_tokens(reply: str) -> int:
    """Of a reply, or of the JSON text of a job's result."""
    if not re.search(r'(_tokens|"count)\\?":', reply):
        raise RuntimeError(f"a call failed: {reply[-500:]}")
    return int([0, *re.findall(r'"(?:completion|output)_tokens\\?":(\d+)', reply)][-1])


def _through_http(url: str, calls: list[Job], concurrency: int) -> int:
    async def send(session: aiohttp.ClientSession, call: Job) -> int:
        async with session.post(url + call["route"], data=orjson.dumps(call["body"])) as response:
            return _made_tokens(await response.text())

    async def send_all() -> int:
        connector = aiohttp.TCPConnector(limit=concurrency)
        async with aiohttp.ClientSession(connector=connector) as session:
            return sum(await asyncio.gather(*(send(session, call) for call in calls)))

    return asyncio.run(send_all())


def _through_queue(queue: LoopbackQueue, calls: list[Job], concurrency: int) -> int:
    def run(batch: list[Job]) -> int:
        sent = queue.submit_together(batch, post_delay_s=POST_S)
        queue.wait(lambda: all(each.results for each in sent), _LIMIT_S)
        return sum(_made_tokens(orjson.dumps(each.results[0]).decode()) for each in sent)

    return sum(run(calls[at : at + concurrency]) for at in range(0, len(calls), concurrency))


@contextmanager
def _http(settings: dict[str, str]) -> Iterator[Meter]:
    with Launched(*PROCESS, "serve", **settings, **ON_LOOPBACK) as server:
        yield partial(metered, server, partial(_through_http, server.wait_for_server()))


@contextmanager
def _queue(settings: dict[str, str]) -> Iterator[Meter]:
    with LoopbackQueue() as queue, Launched(*PROCESS, **settings, **queue.environment()) as worker:
        worker.wait_for_worker()
        yield partial(metered, worker, partial(_through_queue, queue))


INTERFACES = {"http": _http, "queue": _queue}


def _round(meter: Meter, case: Case, number: int) -> list[float]:
    """Chat's microseconds a token, and then each other column's share of them."""
    order = random.Random(number).sample([*_COLUMNS], len(_COLUMNS))
    runs = {column: meter(_calls(column, case), case.concurrency) for column in order}
    (seconds, tokens), *others = map(runs.__getitem__, _COLUMNS)
    if {made for _, made in others} - {0, tokens}:
        raise RuntimeError("the routes did not all make the same number of tokens")
    return [1e6 * seconds / tokens, *(other / seconds for other, _ in others)]


def main() -> None:
    arguments = _arguments()
    print(f"{'':14}", *(f"{name:>10}" for name in _COLUMNS))
    with stand_in_settings(arguments.tokenizer) as settings:
        for via in arguments.via:
            with INTERFACES[via](settings) as meter:
                # A route's first call builds its validators.
                _round(meter, Case(2, 2, 4, True), 0)
                for name in arguments.only:
                    rounds = [_round(meter, CASES[name], at) for at in range(arguments.repeats)]
                    cost, *shares = map(median, zip(*rounds, strict=True))
                    cells = f"{cost:7.1f} µs", *(f"{share:10.3f}" for share in shares)
                    print(f"{via:7}{name:7}", *cells, flush=True)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=CASES, default=list(CASES))
    add("--via", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    add("--repeats", type=int, default=7, help="rounds (%(default)s)")
    add("--tokenizer", default=TOKENIZER, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats should be above 0")
    return arguments


if __name__ == "__main__":
    main()
