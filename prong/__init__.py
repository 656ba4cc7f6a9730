"""Prong: a serverless LLM worker on its own engine."""

import os
from typing import TYPE_CHECKING, Any

# In a checkout, engine/ and kernels/ lie beside this folder. The links to them here are for mypy
# and import-linter: Git for Windows writes those as text files.
if not os.path.isdir(os.path.join(__path__[0], "engine")):
    __path__.append(os.path.dirname(__path__[0]))

from prong.engine.errors import RequestError, StartupError

if TYPE_CHECKING:
    from prong.llm import LLM

__all__ = ["LLM", "RequestError", "StartupError"]


def __getattr__(name: str) -> Any:
    if name == "LLM":
        from prong.llm import LLM

        return LLM
    raise AttributeError(f"module 'prong' has no attribute {name!r}")
