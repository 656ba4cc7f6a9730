"""Finding a model's format from what its chat template writes."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from prong.chat_formats import syntax
from prong.chat_formats.chat_format import ChatFormat
from prong.chat_formats.history import Message, template_messages
from prong.chat_formats.syntax import CallSyntax
from prong.engine.errors import InternalError, RequestError, StartupError

if TYPE_CHECKING:
    from prong.engine.text.tokenizer import Tokenizer

_Named = TypeVar("_Named")

_NAME = "probe_function"
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_TOOLS: list[Mapping[str, Any]] = [
    {
        "type": "function",
        "function": {"name": _NAME, "description": "A probe.", "parameters": _PARAMETERS},
    }
]
_CALL = {
    "id": "probe0001",
    "type": "function",
    "function": {"name": _NAME, "arguments": {"key": "value"}},
}
_QUESTION: list[Message] = [{"role": "user", "content": "Hello"}]
_ROUND: list[Message] = [
    *_QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "name": _NAME, "content": "Done"},
]


def detect_format(
    tokenizer: "Tokenizer", tool_parser: str | None = None, reasoning_parser: str | None = None
) -> ChatFormat:
    """The format that the chat template shows. The two names are vLLM's, and overrule it."""
    template = tokenizer.chat_template or ""
    # A tokenizer may keep a second template for tools, which only a rendering shows.
    evidence = template + _render(tokenizer, _QUESTION) + _render(tokenizer, _ROUND)
    if tool_parser:
        options = _named("TOOL_CALL_PARSER", tool_parser, syntax.TOOL_PARSERS)
        calls = _first_shown(options, evidence) or options[-1]
    else:
        calls = _first_shown(syntax.CALL_SYNTAXES, evidence) or syntax.PLAIN_JSON
    reasoning = next((each for each in syntax.REASONING_SYNTAXES if each.sign in evidence), None)
    if reasoning_parser:
        reasoning = _named("REASONING_PARSER", reasoning_parser, syntax.REASONING_PARSERS)
    # Harmony's channels carry both, so either name selects the whole format.
    if calls is syntax.HARMONY or (reasoning_parser and reasoning is syntax.ANALYSIS):
        calls, reasoning = syntax.HARMONY, syntax.ANALYSIS
    elif reasoning is syntax.ANALYSIS:
        reasoning = None

    question = template_messages(_QUESTION, _TOOLS, template, calls, reasoning)
    special_ids = {tokenizer.token_text(each): each for each in sorted(tokenizer.special_ids)}
    return ChatFormat(
        calls,
        reasoning,
        template,
        shows_tools=_NAME in _render(tokenizer, question),
        special_ids={text: each for text, each in special_ids.items() if text.strip()},
    )


def check_parsers(tool_parser: str | None, reasoning_parser: str | None) -> None:
    """Raises StartupError for a name that `detect_format` would refuse. Needs no model."""
    if tool_parser:
        _named("TOOL_CALL_PARSER", tool_parser, syntax.TOOL_PARSERS)
    if reasoning_parser:
        _named("REASONING_PARSER", reasoning_parser, syntax.REASONING_PARSERS)


def _render(tokenizer: "Tokenizer", messages: list[Message]) -> str:
    try:
        return tokenizer.render_chat(messages, tools=_TOOLS)
    except InternalError:
        raise
    except RequestError:
        return ""  # There is no template, or it refuses tools.


def _first_shown(options: Iterable[CallSyntax], evidence: str) -> CallSyntax | None:
    return next((each for each in options if all(sign in evidence for sign in each.signs)), None)


def _named(setting: str, name: str, known: Mapping[str, _Named]) -> _Named:
    if name not in known:
        raise StartupError(
            f"{setting}={name} is not supported: unset it to follow the chat template, "
            f"or use one of {', '.join(sorted(known))}"
        )
    return known[name]
