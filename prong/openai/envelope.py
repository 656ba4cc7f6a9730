"""What chats and completions have in common: a head, a list of `choices`, and usage."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import orjson

from prong.chat_formats import ChatFormat
from prong.jobs.job import Job
from prong.openai.fields import CallFields
from prong.service.choices import Choice, native_rows
from prong.service.job_log import JobLog
from prong.service.replies import Translation, json_list
from prong.service.token_usage import TokenUsage

if TYPE_CHECKING:
    from prong.engine.engine import Engine
    from prong.engine.search.prepared_request import PreparedRequest

# What OpenAI has no place for stays on the choice, under its native name.
_NATIVE_KEYS = frozenset(
    {"stop_reason", "seed", "token_ids", "prompt_logprobs", "cumulative_logprob", "score"}
    | {"prompt_token_ids"}
)


class ServedModel(NamedTuple):
    """The model behind the routes. `name` is the one that a call's reply gives."""

    engine: Engine
    chat_format: ChatFormat
    name: str


class Envelope(Translation):
    """OpenAI's wording around each choice's entry, which a route supplies."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(
        self, model: ServedModel, fields: CallFields, job: Job, requests: list[PreparedRequest]
    ) -> None:
        self._tokenizer, self.job, self.requests = model.engine.tokenizer, job, requests
        self._options = fields.stream_options
        head = {
            "id": f"{self.ID_PREFIX}-{JobLog.unstarted().reply_id}",
            "object": self.CHUNK_OBJECT if job.stream else self.OBJECT,
            "created": int(time.time()),
            "model": model.name,
        }
        # Written once: a busy GPU makes tens of thousands of events a second.
        self._start = b"data: " * job.stream + orjson.dumps(head)[:-1] + b',"choices":['
        # A route adds each delta to it, in `complete`.
        self.usage = TokenUsage(requests)
        self._output_tokens: dict[int, int] = {}

    def opening(self, index: int) -> dict[str, Any] | None:
        """The entry that goes before a choice's first, in a stream."""
        return None

    @abstractmethod
    def streamed(self, choice: Choice) -> dict[str, Any] | None:
        """A stream's entry, or None while its text is held back."""

    @abstractmethod
    def whole(self, choice: Choice) -> dict[str, Any]:
        """A finished choice's entry."""

    def body(self, choices: Iterable[Choice]) -> bytes:
        parts: list[bytes] = []
        for choice in choices:
            self._output_tokens[choice["index"]] = choice["usage"]["output"]
            parts += (b",", orjson.dumps(self.whole(choice)))
        return b"".join([self._start, *parts[1:], self._end_with_usage()])

    def events(self, choices: list[Choice]) -> bytes:
        """A stream's next events, with one choice in each: most clients read only `choices[0]`."""
        options = self._options
        end = b'],"usage":null}' if options.include_usage else b"]}"
        parts: list[bytes] = []
        for choice in choices:
            index = choice["index"]
            opening = None if index in self._output_tokens else self.opening(index)
            self._output_tokens[index] = choice["usage"]["output"]
            if options.include_usage and options.continuous_usage_stats:
                end = self._end_with_usage()
            for entry in (opening, self.streamed(choice)):
                if entry:
                    parts += (self._start, orjson.dumps(entry), end, b"\n\n")
        return b"".join(parts)

    def last_events(self) -> bytes:
        usage = self._start + self._end_with_usage() + b"\n\n"
        return usage * self._options.include_usage + b"data: [DONE]\n\n"

    def _end_with_usage(self) -> bytes:
        prompt, output = self.usage.prompt, sum(self._output_tokens.values())
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": self.usage.cached},
            # It counts a delta whole, before a stream cuts that into events.
            "completion_tokens_details": {"reasoning_tokens": min(self.usage.reasoning, output)},
        }
        return b'],"usage":%b}' % orjson.dumps(usage)

    def _extras(self, choice: Choice) -> dict[str, Any]:
        if _NATIVE_KEYS.isdisjoint(choice):
            return {}
        extras = {key: value for key, value in choice.items() if key in _NATIVE_KEYS}
        if rows := choice.get("prompt_logprobs"):
            extras["prompt_logprobs"] = json_list(native_rows(rows, self._tokenizer.token_text))
        return extras
