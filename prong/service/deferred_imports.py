"""Puts off the import of modules that a library imports at once, and that a worker never uses."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


class _Deferred(ModuleType):
    """Stands for a module, which it imports when something in it is asked for."""

    def __getattr__(self, name: str) -> Any:
        # The import system and `inspect` look for these in every module.
        if name.startswith("__") and name != "__path__":
            raise AttributeError(name)
        _forget(self)
        return getattr(importlib.import_module(self.__name__), name)


@contextmanager
def deferring(*names: str) -> Iterator[None]:
    """Within it, importing one of these modules does nothing until the module is used."""
    stand_ins = [_Deferred(name) for name in names if name not in sys.modules]
    sys.modules.update({each.__name__: each for each in stand_ins})
    try:
        yield
    finally:
        for each in stand_ins:
            _forget(each)


def _forget(stand_in: _Deferred) -> None:
    if sys.modules.get(stand_in.__name__) is stand_in:
        del sys.modules[stand_in.__name__]
