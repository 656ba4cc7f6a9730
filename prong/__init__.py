"""Prong: a serverless LLM worker on its own engine."""

from typing import TYPE_CHECKING, Any

from prong.engine.errors import RequestError, StartupError

if TYPE_CHECKING:
    from prong.llm import LLM

__all__ = ["LLM", "RequestError", "StartupError"]


def __getattr__(name: str) -> Any:
    if name == "LLM":
        from prong.llm import LLM

        return LLM
    raise AttributeError(f"module 'prong' has no attribute {name!r}")
