"""The operator's choices that shape replies, as opposed to the engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from prong.engine.config import EngineConfig
from prong.engine.errors import RequestError

OutputFormat = Literal["native", "openai", "worker-vllm"]

_MOST_NAMED_IN_AN_ERROR = 8


@dataclass(frozen=True)
class Serving:
    """The settings that shape replies: the model's names, the output format and the parsers."""

    # What a job may give as `model`, besides an adapter's name. Replies give the first.
    model_names: tuple[str, ...] = ()
    output_format: OutputFormat = "native"
    # None is whatever the chat template shows.
    tool_parser: str | None = None
    reasoning_parser: str | None = None


class UnknownModelError(RequestError):
    """A job's `model` is neither the served model nor one of its adapters."""


class ModelNames:
    """What a job's `model` may be: one of the `served` names, or an adapter's.

    With no served names and no adapters, any will do.
    """

    def __init__(self, config: EngineConfig, served: Sequence[str]) -> None:
        self.base = next(iter(served), "prong")
        self._takes_any = not (served or config.lora_modules)
        # RunPod's console lower-cases some model names.
        self._adapters: dict[str, str | None] = {
            **dict.fromkeys(name.casefold() for name in (self.base, *served, config.model)),
            **{name.casefold(): name for name in config.lora_modules},
        }
        self.listed = [*dict.fromkeys((self.base, *config.lora_modules))]

    def adapter(self, model: str | None) -> str | None:
        """The adapter's name as the operator spelt it, or None for the model itself."""
        if not model or self._takes_any:
            return None
        if model.casefold() not in self._adapters:
            names = ", ".join(self.listed[:_MOST_NAMED_IN_AN_ERROR])
            more = ", and others" * (len(self.listed) > _MOST_NAMED_IN_AN_ERROR)
            problem = f"is not served here; this endpoint serves {names}{more}"
            raise UnknownModelError("model", problem)
        return self._adapters[model.casefold()]
