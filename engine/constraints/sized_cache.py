"""A cache of values that are slow to build, bounded by their size."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from threading import Lock
from typing import Generic, Protocol, TypeVar

from ..errors import PreparationInterruptedError
from ..request import Tick, go_on

_TICK_S = 0.05


class Sized(Protocol):
    """A value that knows about how much memory it holds."""

    @property
    def estimated_bytes(self) -> int: ...


_Value = TypeVar("_Value", bound=Sized)


class SizedCache(Generic[_Value]):
    """A thread-safe LRU cache, bounded by its values' `estimated_bytes`."""

    def __init__(self, most_bytes: int) -> None:
        self._room = most_bytes
        self._values: OrderedDict[Hashable, _Value] = OrderedDict()
        self._building: dict[Hashable, Future[_Value]] = {}
        self._lock = Lock()

    def get(self, key: Hashable, build: Callable[[], _Value], tick: Tick = go_on) -> _Value:
        """The key's value. Callers that miss together share one `build`, and what it raises.

        If its own caller interrupts it, another takes over.
        """
        while True:
            outcome = self._outcome(key, build)
            while not outcome.done():
                tick()
                wait([outcome], _TICK_S)
            if not isinstance(outcome.exception(), PreparationInterruptedError):
                return outcome.result()

    def _outcome(self, key: Hashable, build: Callable[[], _Value]) -> Future[_Value]:
        own: Future[_Value] = Future()
        with self._lock:
            if (known := self._values.pop(key, None)) is not None:
                own.set_result(self._values.setdefault(key, known))
                return own
            if (outcome := self._building.setdefault(key, own)) is not own:
                return outcome
        try:
            own.set_result(self._remember(key, build()))
        except BaseException as error:  # Whoever waits for this key must wake.
            own.set_exception(error)
            raise
        finally:
            with self._lock:
                del self._building[key]
        return own

    def _remember(self, key: Hashable, value: _Value) -> _Value:
        with self._lock:
            self._values[key] = value
            self._room -= value.estimated_bytes
            while self._room < 0 and len(self._values) > 1:
                self._room += self._values.popitem(last=False)[1].estimated_bytes
        return value
