"""`/v1/completions`."""

from __future__ import annotations

import codecs
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field

from prong import limits
from prong.choices import Choice
from prong.engine.errors import RequestError
from prong.field_types import Many
from prong.job import Job, Prompt, parse_job
from prong.openai.fields import CallFields, only
from prong.openai.translation import Translation, native_extras
from prong.submission import off_loop, prepare, prepare_async

if TYPE_CHECKING:
    from prong.engine.engine import Engine
    from prong.engine.search.request import Request
    from prong.engine.text.tokenizer import Tokenizer

_OPENAI_MAX_TOKENS = 16


def _as_batch(prompt: Any) -> Any:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    if is_batch and len(prompt) > limits.MAX_CALL_CHOICES:
        raise ValueError(f"should list at most {limits.MAX_CALL_CHOICES:,} prompts")
    return prompt if is_batch else [prompt]


class CompletionFields(CallFields):
    prompt: Annotated[Many[Prompt], Field(min_length=1), BeforeValidator(_as_batch)]
    echo: bool = False
    suffix: Annotated[Any, only("", advice="write the model's infill tokens in the prompt")] = None
    add_special_tokens: Annotated[bool, only(True, advice="send token ids instead")] = True


async def translate_completion(
    engine: Engine, fields: CompletionFields, native: dict[str, Any]
) -> Translation:
    prompts = fields.prompt
    job = parse_job({"max_tokens": _OPENAI_MAX_TOKENS} | native | {"prompt": ""})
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
    jobs = [replace(job, prompt=prompt) for prompt in prompts]
    if len(jobs) == 1:
        requests = [await prepare_async(engine, jobs[0])]
    else:
        requests = await off_loop(lambda: [prepare(engine, each) for each in jobs])
    echoes = None
    if fields.echo:
        truncated = params.truncate_prompt_tokens is not None
        echoes = [
            prompt
            if isinstance(prompt, str) and not truncated
            else engine.tokenizer.decode(request.prompt)
            for prompt, request in zip(prompts, requests, strict=True)
        ]
    return _Completion(engine.tokenizer, job, requests, echoes, params.prompt_logprobs is not None)


class _Completion(Translation):
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"
    LEAST_SHARE = 0.15

    def __init__(
        self,
        tokenizer: Tokenizer,
        job: Job,
        requests: list[Request],
        echoes: list[str] | None,
        wants_prompt_logprobs: bool,
    ) -> None:
        self.job, self.requests = job, requests
        self._tokenizer = tokenizer
        self._echoes = echoes
        self._wants_prompt_logprobs = wants_prompt_logprobs
        self._echoed: set[int] = set()
        self._columns: dict[int, _LogprobColumns] = {}

    def complete(self, choices: list[Choice]) -> None:
        for choice in choices if self._echoes else ():
            if choice["index"] not in self._echoed:
                self._echoed.add(choice["index"])
                choice["text"] = self._echo(choice["index"]) + choice["text"]

    def whole(self, choice: Choice) -> dict[str, Any]:
        entry = {
            "index": choice["index"],
            "text": choice["text"],
            "logprobs": None if self.job.params.logprobs is None else self._logprobs(choice),
            "finish_reason": choice["finish_reason"],
        } | native_extras(choice)
        if not self._wants_prompt_logprobs:
            entry.pop("prompt_logprobs", None)
        return entry

    streamed = whole

    def _echo(self, index: int) -> str:
        return self._echoes[index // self.job.params.n] if self._echoes else ""

    def _logprobs(self, choice: Choice) -> dict[str, list[Any]]:
        index, params = choice["index"], self.job.params
        if index not in self._columns:
            prompt = self.requests[index // params.n].prompt if self._echoes else []
            self._columns[index] = _LogprobColumns(
                self._tokenizer, prompt, len(self._echo(index)), params.skip_special_tokens
            )
        prompt_rows = choice.get("prompt_logprobs", []) if self._echoes else []
        return self._columns[index].write(prompt_rows, choice.get("logprobs", []))


class _LogprobColumns:
    """One choice's logprobs as parallel lists. `prompt` is empty unless it is echoed."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], echo_chars: int, skip_special: bool
    ) -> None:
        self._bytes = tokenizer.token_bytes
        self._prompt = prompt
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # Below zero by what the tokenizer put before the echoed text: a BOS, a space.
        prompt_text = b"".join(map(self._bytes, prompt)).decode(errors="replace")
        self._offset = echo_chars - len(prompt_text)

    def write(self, prompt_rows: list[Any], rows: list[Any]) -> dict[str, list[Any]]:
        tokens, logprobs, tops, offsets = [], [], [], []
        for at, row in enumerate(prompt_rows + rows):
            token_id = row["token_id"] if row else self._prompt[0]
            tokens.append(self._spell(token_id))
            logprobs.append(row and row["logprob"])
            tops.append(row and self._top(row))
            offsets.append(max(self._offset, 0))
            if at < len(prompt_rows) or token_id not in self._skipped:
                self._offset += len(self._decoder.decode(self._bytes(token_id)))
        return {
            "tokens": tokens,
            "token_logprobs": logprobs,
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _top(self, row: dict[str, Any]) -> dict[str, float]:
        """With the chosen token, as OpenAI has it. Of two spelled alike, the likelier stays."""
        top: dict[str, float] = {}
        for each in (*row["top"], row):
            top.setdefault(self._spell(each["token_id"]), each["logprob"])
        return top

    def _spell(self, token_id: int) -> str:
        data = self._bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            # OpenAI's spelling, which keeps parts of characters apart as keys.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
