"""What becomes of a field that Prong does not know: it is refused, or ignored and logged."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from prong.engine.errors import FieldError
from prong.jobs import limits
from prong.jobs.near_names import near_names

logger = logging.getLogger(__name__)

# Takes an object and the names that it may have, and returns its known fields that are not null.
Screen = Callable[[Mapping[Any, Any], frozenset[str]], dict[str, Any]]

_SHOWN_NAME_CHARS = 48
# A key can be anything, a sentence or a secret too. Only what looks like a field's name is logged.
_PLAIN_NAME = re.compile(r"[A-Za-z_][a-z_]{0,31}[0-9]?|[a-z]{1,12}(?:[A-Z][a-z]{1,12}){1,3}")
_MOST_LOGGED_NAMES = 256
_logged: set[str] = set()


class _Lacking(NamedTuple):
    advice: str
    # The values that do not ask for the feature.
    harmless: tuple[Any, ...] = ()


_WHITESPACE = "a grammar can fix the whitespace"
_PROCESSOR = "a logits processor can do that"
# vLLM's fields that Prong lacks, and that would change the result.
_LACKING = {
    "chat_template": _Lacking("the operator can set CUSTOM_CHAT_TEMPLATE", ("",)),
    "detokenize": _Lacking("set return_token_ids for the ids", (True,)),
    "disable_additional_properties": _Lacking("set additionalProperties in the schema", (False,)),
    "disable_any_whitespace": _Lacking(_WHITESPACE, (False,)),
    "extra_args": _Lacking("send logits_processors, with kwargs", ({},)),
    "guided_decoding": _Lacking("send structured_outputs instead", ({},)),
    "guided_whitespace_pattern": _Lacking(_WHITESPACE),
    "kv_transfer_params": _Lacking("a worker computes its own cache", ({},)),
    "logprob_token_ids": _Lacking("ask for logprobs with alternatives", ([],)),
    "lora_request": _Lacking("give the adapter's name as model"),
    "prompt_embeds": _Lacking("send a text or token ids"),
    "repetition_detection": _Lacking("set no_repeat_ngram_size or a penalty", ({},)),
    "return_prompt_text": _Lacking("set return_token_ids for the prompt's ids", (False,)),
    "return_tokens_as_token_ids": _Lacking("set return_token_ids for the ids", (False,)),
    "structural_tag": _Lacking("send strict tools, or a grammar"),
    "thinking_token_budget": _Lacking("set max_tokens or reasoning_effort", (-1,)),
    "vllm_xargs": _Lacking("send logits_processors, with kwargs", ({},)),
    "watermarking": _Lacking(_PROCESSOR, (False,)),
    "whitespace_pattern": _Lacking(_WHITESPACE),
}


def refuse_unknown(given: Mapping[Any, Any], known: frozenset[str]) -> dict[str, Any]:
    """The `Screen` of native jobs: any unknown field raises FieldError."""
    for name in given:
        if name not in known:
            shown = shown_name(name)
            raise _lacking(shown) if shown in _LACKING else _unknown(shown, known)
    return {name: value for name, value in given.items() if value is not None}


def ignore_unknown(given: Mapping[Any, Any], known: frozenset[str]) -> dict[str, Any]:
    """The `Screen` of the APIs and of worker-vllm's formats: an unknown field is only logged.

    Raises FieldError where ignoring one would silently change the answer: for a near miss of a
    field that is not given too, and for a feature of vLLM's that Prong lacks.
    """
    fields = {name: value for name, value in given.items() if value is not None}
    unknown = [name for name in fields if name not in known]
    if len(unknown) > limits.MAX_UNKNOWN_FIELDS:
        problem = f"unknown field, and one of over {limits.MAX_UNKNOWN_FIELDS}; leave them out"
        raise FieldError(shown_name(unknown[0]), problem)
    for name in unknown:
        shown, value = shown_name(name), fields.pop(name)
        if shown in _LACKING:
            if value not in _LACKING[shown].harmless:
                raise _lacking(shown)
        elif not given.keys() >= set(near_names(shown, known)):
            raise _unknown(shown, known)
        _log_once(loggable_name(shown))
    return fields


def shown_name(name: object) -> str:
    """A caller's key, made short and printable."""
    return ascii(str(name)[:_SHOWN_NAME_CHARS])[1:-1] or '""'


def loggable_name(name: str) -> str:
    return name if _PLAIN_NAME.fullmatch(name) else "(name withheld)"


def _unknown(name: str, known: frozenset[str]) -> FieldError:
    near = " or ".join(near_names(name, known))
    return FieldError(name, "unknown field" + f"; the nearest known one is {near}" * bool(near))


def _lacking(name: str) -> FieldError:
    return FieldError(name, f"is not supported; {_LACKING[name].advice}")


def _log_once(name: str) -> None:
    if name in _logged or len(_logged) >= _MOST_LOGGED_NAMES:
        return
    _logged.add(name)
    is_last = len(_logged) == _MOST_LOGGED_NAMES
    ending = "; no more such fields will be named" if is_last else ""
    logger.warning("Ignoring the unknown field %s, in this job and later ones%s", name, ending)
