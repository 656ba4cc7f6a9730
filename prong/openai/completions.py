"""`/v1/completions`."""

from __future__ import annotations

from codecs import utf_8_decode
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field

from prong.engine.errors import RequestError
from prong.engine.logprobs import Logprobs
from prong.engine.request import ChoiceDelta
from prong.jobs import limits
from prong.jobs.field_types import Many
from prong.jobs.job import Job, PromptField, parse_lenient_job
from prong.openai.envelope import Envelope, ServedModel
from prong.openai.fields import CallFields, only
from prong.service.answer_limits import Wording
from prong.service.choices import Choice, worded_rows
from prong.service.off_loop import off_loop, parsed
from prong.service.prepare_job import prepare_async
from prong.service.replies import json_list

if TYPE_CHECKING:
    from prong.engine.search.prepared_request import PreparedRequest
    from prong.engine.text.tokenizer import Tokenizer

_OPENAI_MAX_TOKENS = 16
# The least that a logprob takes here, as a share of its native size.
_LOGPROB_SHARE = 0.15
# About the least that a prompt's id takes, on average.
_ID_BYTES = len("100,")

# A token's id, its spelling and its logprob.
_Entry = tuple[int, str, float]


def _as_batch(prompt: Any) -> Any:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    if is_batch and len(prompt) > limits.MAX_CALL_CHOICES:
        raise ValueError(f"should list at most {limits.MAX_CALL_CHOICES:,} prompts")
    return prompt if is_batch else [prompt]


class CompletionFields(CallFields):
    """A text completion's own fields. `prompt` is always read as a batch."""

    prompt: Annotated[Many[PromptField], Field(min_length=1), BeforeValidator(_as_batch)]
    echo: bool = False
    suffix: Annotated[Any, only("", advice="write the model's infill tokens in the prompt")] = None


async def translate_completion(
    model: ServedModel, fields: CompletionFields, native: dict[str, Any]
) -> Envelope:
    engine, prompts = model.engine, fields.prompt
    native = {"max_tokens": _OPENAI_MAX_TOKENS} | native | {"prompt": ""}
    job = await parsed(parse_lenient_job, native)
    params = job.params
    if len(prompts) * (params.best_of or params.n) > limits.MAX_CALL_CHOICES:
        raise RequestError(
            "prompt",
            f"the prompts times n or best_of should be at most {limits.MAX_CALL_CHOICES:,}; "
            "send them in several calls",
        )
    if fields.echo and params.logprobs is not None:
        if params.prompt_logprobs not in (None, params.logprobs):
            raise RequestError("prompt_logprobs", "differs from logprobs, which echo applies to it")
        job = replace(job, params=replace(params, prompt_logprobs=params.logprobs))
    job = replace(job, prompts=prompts)
    requests = await prepare_async(engine, job)

    def echo(prompt: str | list[int], request: PreparedRequest) -> str:
        is_whole = isinstance(prompt, str) and params.truncate_prompt_tokens is None
        return str(prompt) if is_whole else engine.tokenizer.decode(request.prompt.token_ids)

    echoes = await off_loop(lambda _: [*map(echo, prompts, requests)]) if fields.echo else None
    return _Completion(model, fields, job, requests, echoes, params.prompt_logprobs is not None)


class _Completion(Envelope):
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(
        self,
        model: ServedModel,
        fields: CompletionFields,
        job: Job,
        requests: list[PreparedRequest],
        echoes: list[str] | None,
        wants_prompt_logprobs: bool,
    ) -> None:
        super().__init__(model, fields, job, requests)
        added = sum(map(len, echoes or ())) + job.return_token_ids * _ID_BYTES * self.usage.prompt
        self.wording = Wording(_LOGPROB_SHARE, job.params.n * added)
        self._echoes = echoes
        self._wants_prompt_logprobs = wants_prompt_logprobs
        self._begun: set[int] = set()
        self._columns: dict[int, _LogprobColumns] = {}

    def complete(self, delta: ChoiceDelta) -> ChoiceDelta:
        self.usage.add(delta)
        if delta.index in self._begun:
            return delta
        self._begun.add(delta.index)
        if self.job.return_token_ids:
            prompt = self.requests[delta.index // self.job.params.n].prompt
            delta.prompt_token_ids = prompt.token_ids
        delta.text = self._echo(delta.index) + delta.text
        return delta

    def whole(self, choice: Choice) -> dict[str, Any]:
        logprobs = None if self.job.params.logprobs is None else self._logprobs(choice)
        if not self._wants_prompt_logprobs:
            choice.pop("prompt_logprobs", None)
        return {
            "index": choice["index"],
            "text": choice["text"],
            "logprobs": logprobs,
            "finish_reason": choice["finish_reason"],
        } | self._extras(choice)

    streamed = whole

    def _echo(self, index: int) -> str:
        return self._echoes[index // self.job.params.n] if self._echoes else ""

    def _logprobs(self, choice: Choice) -> dict[str, Any]:
        index, params = choice["index"], self.job.params
        if index not in self._columns:
            prompt = self.requests[index // params.n].prompt.token_ids if self._echoes else []
            self._columns[index] = _LogprobColumns(
                self._tokenizer, prompt, len(self._echo(index)), params.skip_special_tokens
            )
        prompt_rows = choice.get("prompt_logprobs") if self._echoes else None
        return self._columns[index].write(prompt_rows or Logprobs(0), choice["logprobs"])


class _LogprobColumns:
    """One choice's logprobs as parallel lists. `prompt` is empty unless it is echoed."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], echo_chars: int, skip_special: bool
    ) -> None:
        self._bytes, self._text = tokenizer.token_bytes, tokenizer.token_text
        self._prompt = prompt
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        self._unfinished = b""
        # Below zero by what the tokenizer put before the echoed text: a BOS, a space.
        prompt_text = b"".join(map(self._bytes, prompt)).decode(errors="replace")
        self._offset = echo_chars - len(prompt_text)

    def write(self, prompt_rows: Logprobs, rows: Logprobs) -> dict[str, Any]:
        tokens: list[str] = []
        logprobs: list[float | None] = []
        offsets: list[int] = []

        def read(part: Logprobs, skipped: frozenset[int]) -> Iterator[dict[str, float] | None]:
            """Adds to the other columns, and yields each row's entry in the largest."""
            for row in worded_rows(part, self._entries):
                token_id, token, logprob = row[0] if row else self._first_entry()
                tokens.append(token)
                logprobs.append(logprob)
                offsets.append(max(self._offset, 0))
                if token_id not in skipped:
                    data = self._unfinished + self._bytes(token_id)
                    text, finished = utf_8_decode(data, "replace", False)
                    self._offset, self._unfinished = self._offset + len(text), data[finished:]
                yield _top(*row) if row else None

        tops = json_list(chain(read(prompt_rows, frozenset()), read(rows, self._skipped)))
        return {
            "tokens": tokens,
            "token_logprobs": logprobs,
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _first_entry(self) -> tuple[int, str, None]:
        return self._prompt[0], self._spell(self._prompt[0]), None

    def _entries(self, ids: list[int], values: list[float]) -> list[_Entry]:
        texts = [*map(self._text, ids)]
        if "\ufffd" in "".join(texts):
            texts = [
                self._spell(each) if "\ufffd" in text else text
                for each, text in zip(ids, texts, strict=True)
            ]
        return [*zip(ids, texts, values, strict=True)]

    def _spell(self, token_id: int) -> str:
        data = self._bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            # OpenAI's spelling, which keeps parts of characters apart as keys.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _top(own: _Entry, alternatives: list[_Entry]) -> dict[str, float]:
    """With the chosen token, as OpenAI has it. Of two spelled alike, the likelier stays."""
    top: dict[str, float] = {}
    for _, token, logprob in (*alternatives, own):
        if token not in top:
            top[token] = logprob
    return top
