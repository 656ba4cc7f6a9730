import asyncio
import threading

import pytest

from prong import RequestError
from prong.engine.constraints.sized_cache import SizedCache
from prong.engine.errors import PreparationInterruptedError
from prong.jobs import limits
from prong.service import off_loop


class Endless:
    def __init__(self):
        self.threads, self.running = [], set()

    def __call__(self, tick):
        self.threads.append(threading.current_thread().name)
        self.running.add(tick)
        try:
            while True:
                tick()
                threading.Event().wait(0.001)
        finally:
            self.running.remove(tick)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def test_long_work_keeps_no_short_work_waiting_and_ends_with_its_caller(monkeypatch):
    monkeypatch.setattr(off_loop, "_SHORT_S", 0.01)

    async def scenario():
        work = Endless()
        calls = [asyncio.create_task(off_loop.off_loop(work)) for _ in range(100)]
        await until(lambda: len(work.threads) == 103)
        assert await off_loop.off_loop(lambda _: "short") == "short"
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        await until(lambda: not work.running)

    asyncio.run(scenario())


def test_preparation_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(off_loop, "_SHORT_S", 0.01)
    monkeypatch.setattr(limits, "MAX_PREPARATION_S", 0.02)
    with pytest.raises(RequestError, match=r"input: takes over 0\.02 s to prepare"):
        asyncio.run(off_loop.off_loop(Endless()))


def test_a_caller_that_leaves_does_not_fail_one_that_shares_its_build():
    class Built:
        estimated_bytes = 1

    cache, found, is_waiting = SizedCache(10), [], threading.Event()
    other = threading.Thread(target=lambda: found.append(cache.get(0, Built, is_waiting.set)))

    def interrupted():
        other.start()
        is_waiting.wait()
        raise PreparationInterruptedError

    with pytest.raises(PreparationInterruptedError):
        cache.get(0, interrupted)
    other.join()
    assert isinstance(*found, Built)
