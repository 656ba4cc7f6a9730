"""Prints each route's host CPU time for the same chats, as a share of `/v1/chat/completions`'s.

python -m benchmarks.counts.host_routes [--only CASE ...]

Chat is timed whole, with the kernels skipped. Whole runs vary by more than routes differ, so each
route then words that run's deltas again, and what it takes beyond chat is added to chat's time.
Chat also takes a second turn at that, which shows the noise. No socket is used.
"""

import argparse
import asyncio
import os
import random
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import redirect_stdout
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

from benchmarks.counts.host import TOKENIZER, stand_in_settings
from benchmarks.host_only import StandIns
from benchmarks.workloads import Job
from prong.config.settings import Settings
from prong.engine.engine import Engine
from prong.engine.request import ChoiceDelta
from prong.jobs.api_call import ApiCall
from prong.openai.api import CHAT, MESSAGES, RESPONSES, Api
from prong.service.startup import start_engine
from prong.service.transport import Transport
from prong.serving import Serving

_WORDS = ("red", "river", "stone", "under", "nine", "walks", "bright", "of")
_PROMPT_WORDS = 64
_WHOLE_RUNS = 3


class Case(NamedTuple):
    jobs: int
    concurrency: int
    tokens: int
    stream: bool


CASES = {
    "plain": Case(64, 64, 256, False),
    "stream": Case(64, 64, 256, True),
    "single": Case(1, 1, 256, True),
    # What a call costs whatever its length weighs most here.
    "short": Case(64, 32, 16, True),
}


def _chat(messages: list[Job], tokens: int) -> Job:
    return {"messages": messages, "max_tokens": tokens, "stream_options": {"include_usage": True}}


# Each column's route, and its body for some messages and a length.
_COLUMNS: dict[str, tuple[str, Callable[[list[Job], int], Job]]] = {
    "chat": (CHAT, _chat),
    "chat again": (CHAT, _chat),
    "responses": (RESPONSES, lambda m, tokens: {"input": m, "max_output_tokens": tokens}),
    "messages": (MESSAGES, lambda m, tokens: {"messages": m, "max_tokens": tokens}),
}
# These never reach the engine, so their time is whole as it is.
_UNRUN = {"count": f"{MESSAGES}/count_tokens", "tokenize": "/tokenize"}


class _Tape:
    """Stands for a call's output stream. It records the real one, and from then on replays it."""

    interval_s = 0.0

    def __init__(self, outputs: Any) -> None:
        self._outputs = outputs
        self._posts: list[list[ChoiceDelta]] = []

    def abort(self) -> None:
        pass

    async def __aiter__(self) -> AsyncIterator[list[ChoiceDelta]]:
        if self._posts:
            for deltas in self._posts:
                yield deltas
            return
        async for deltas in self._outputs:
            self._posts.append(deltas)
            yield deltas
            self._outputs.interval_s = self.interval_s


def _calls(column: str, case: Case) -> list[ApiCall]:
    """The same prompts and seeds in every column, which never meet a cache."""
    route, body = _COLUMNS.get(column) or (_UNRUN[column], _chat)
    words, calls = random.Random(0), []
    for seed in range(case.jobs):
        messages = [{"role": "user", "content": " ".join(words.choices(_WORDS, k=_PROMPT_WORDS))}]
        fields = {"stream": case.stream, "temperature": 0.85, "seed": seed, "ignore_eos": True}
        salt = {"cache_salt": uuid.uuid4().hex}
        calls.append(ApiCall(route, body(messages, case.tokens) | fields | salt))
    return calls


async def _row(engine: Engine, stand_ins: StandIns, case: Case, repeats: int) -> list[float]:
    """Chat's microseconds a token, and then each other column's share of them."""
    api, slots = Api(engine, Serving(), Transport.http()), asyncio.Semaphore(case.concurrency)
    tapes: dict[int, _Tape] = {}
    submit = engine.submit

    def taped(requests: Any, *options: Any) -> _Tape:
        if (seed := requests[0].seed) not in tapes:
            tapes[seed] = _Tape(submit(requests, *options))
        return tapes[seed]

    async def send(call: ApiCall) -> None:
        async with slots:
            if not isinstance(reply := await api.reply(call), bytes):
                async for _ in reply:
                    pass

    async def seconds(column: str, is_whole: bool = False) -> float:
        if is_whole:
            tapes.clear()
        calls, began = _calls(column, case), stand_ins.host_seconds()
        await asyncio.gather(*map(send, calls))
        return stand_ins.host_seconds() - began

    columns, rounds = [*_COLUMNS, *_UNRUN], []
    # The stand-ins print when steps are shared.
    with patch.object(engine, "submit", taped), redirect_stdout(None):
        whole = min([await seconds("chat", is_whole=True) for _ in range(_WHOLE_RUNS)])
        for number in range(repeats):
            order = random.Random(number).sample(columns, len(columns))
            rounds.append({column: await seconds(column) for column in order})
    added = [median(each[column] - each["chat"] for each in rounds) for column in [*_COLUMNS][1:]]
    totals = [whole + each for each in added] + [median(r[c] for r in rounds) for c in _UNRUN]
    return [1e6 * whole / (case.jobs * case.tokens), *(total / whole for total in totals)]


def main() -> None:
    arguments = _arguments()
    with stand_in_settings(arguments.tokenizer) as settings:
        os.environ.update(settings)
        stand_ins = StandIns()
        with start_engine(Settings.read().engine_config(on_platform=False)) as engine:
            print(f"{'':7}", *(f"{name:>10}" for name in (*_COLUMNS, *_UNRUN)))
            for name in arguments.only:
                cost, *shares = asyncio.run(_row(engine, stand_ins, CASES[name], arguments.repeats))
                print(f"{name:7} {cost:7.1f} µs", *(f"{each:10.3f}" for each in shares), flush=True)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=CASES, default=list(CASES))
    add("--repeats", type=int, default=21, help="rounds, whose median counts (%(default)s)")
    add("--tokenizer", default=TOKENIZER, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats should be above 0")
    return arguments


if __name__ == "__main__":
    main()
