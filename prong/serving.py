"""The operator's choices that shape replies, as opposed to the engine."""

from dataclasses import dataclass
from typing import Literal

OutputFormat = Literal["native", "openai", "worker-vllm"]


@dataclass(frozen=True)
class Serving:
    """The settings that shape replies: the model's names, the output format and the parsers."""

    # What an OpenAI call may give as `model`; replies give the first. With none, any will do.
    model_names: tuple[str, ...] = ()
    output_format: OutputFormat = "native"
    # None is whatever the chat template shows.
    tool_parser: str | None = None
    reasoning_parser: str | None = None
