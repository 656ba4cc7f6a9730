"""Lets a caller that blocks run a coroutine, even from inside an event loop, as a notebook is."""

import asyncio
import threading
from collections.abc import Coroutine
from functools import cache
from typing import Any, TypeVar

_Result = TypeVar("_Result")


@cache
def background_loop() -> asyncio.AbstractEventLoop:
    """An event loop on a thread of its own, which lasts as long as the process."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="prong-loop", daemon=True).start()
    return loop


def wait_for(work: Coroutine[Any, Any, _Result]) -> _Result:
    """Runs `work` on a loop in another thread. An interrupt here cancels it."""
    future = asyncio.run_coroutine_threadsafe(work, background_loop())
    try:
        return future.result()
    finally:
        future.cancel()
