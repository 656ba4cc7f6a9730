"""Prong: a serverless LLM worker on its own engine."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# In a checkout, engine/ and kernels/ lie beside this folder. The links to them here are for mypy
# and import-linter: Git for Windows writes those as text files.
if not os.path.isdir(os.path.join(__path__[0], "engine")):
    __path__.append(os.path.dirname(__path__[0]))

if TYPE_CHECKING:
    from prong.engine.errors import RequestError, StartupError
    from prong.llm import LLM

__all__ = ["LLM", "RequestError", "StartupError"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Imports each name on first use, so that a command can handle Ctrl-C before any import."""
    if name in __all__:
        module = "prong.llm" if name == "LLM" else "prong.engine.errors"
        return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'prong' has no attribute {name!r}")
