"""Running native code whose recursion is as deep as its input is long."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")
# The size of new threads' stacks is one setting for the whole process.
_stack_size_lock = threading.Lock()


def call_with_stack(function: Callable[[], _Result], mebibytes: int) -> _Result:
    """Calls `function` on a thread with that much stack. Only touched pages take memory."""
    with ThreadPoolExecutor(1, thread_name_prefix="prong-grammar") as executor:
        with _stack_size_lock:
            usual = threading.stack_size(mebibytes << 20)
            try:
                outcome = executor.submit(function)
            finally:
                threading.stack_size(usual)
        return outcome.result()
