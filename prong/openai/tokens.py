"""vLLM's `/tokenize` and `/detokenize`, and a chat's tokens for the routes that count them."""

from functools import partial
from typing import Annotated, Any

from pydantic import Field

from prong.engine.errors import RequestError
from prong.jobs import limits
from prong.jobs.field_types import Text, TokenIds
from prong.jobs.job import parse_lenient_job
from prong.openai.chat_fields import ChatFields
from prong.openai.envelope import ServedModel
from prong.openai.fields import CallFields
from prong.service.off_loop import parsed
from prong.service.prepare_job import all_chat_ids, all_ids


class TokenizeFields(ChatFields):
    """A text, or a chat with the fields that shape its prompt."""

    messages: Annotated[list[Any], Field(max_length=limits.MAX_JSON_VALUES)] = []  # noqa: RUF012
    prompt: Text | None = None
    return_token_strs: bool = False


class DetokenizeFields(CallFields):
    """The ids whose text is wanted."""

    tokens: TokenIds


async def tokenize(
    model: ServedModel, fields: TokenizeFields, native: dict[str, Any]
) -> dict[str, Any]:
    engine = model.engine
    if fields.messages:
        ids = await chat_tokens(model, fields, native)
    elif fields.prompt is not None:
        job = await parsed(parse_lenient_job, native | {"prompt": ""})
        ids = await all_ids(engine, job, fields.prompt, "prompt")
    else:
        raise RequestError("prompt", "is required, or messages in its place")
    reply = {"count": len(ids), "max_model_len": engine.max_model_len, "tokens": ids}
    if not fields.return_token_strs:
        return reply | {"token_strs": None}
    piece_of = engine.tokenizer.vocabulary.piece_of
    return reply | {"token_strs": await parsed(lambda ids: [*map(piece_of, ids)], ids)}


async def detokenize(model: ServedModel, fields: DetokenizeFields, _: object) -> dict[str, Any]:
    tokenizer = model.engine.tokenizer
    if max(fields.tokens, default=0) >= tokenizer.vocab_size:
        raise RequestError("tokens", f"should be at most {tokenizer.vocab_size - 1}, the last id")
    return {"prompt": await parsed(tokenizer.decode, fields.tokens)}


async def chat_tokens(model: ServedModel, fields: ChatFields, native: dict[str, Any]) -> list[int]:
    """A chat's whole prompt, whether or not the context could hold it."""
    job = await parsed(parse_lenient_job, native | fields.job_fields())
    shape = partial(model.chat_format.template_messages, tools=fields.tools)
    return await all_chat_ids(model.engine, job, shape)
