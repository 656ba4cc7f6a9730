"""JSON schemas, regexes and grammars: the one home of llguidance."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Lock, stack_size
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from ..errors import RequestError
from ..text.tokenizer import Tokenizer
from ..token_mask import TokenMask, mask_of
from .constraint import FIELD, check_length, structure_error
from .escapes import EscapeGuard
from .limits import MAX_GBNF_RULES, MAX_OPTIONAL_PARTS, MAX_OPTIONAL_PROPERTIES
from .optional_parts import most_optional_parts
from .time_allowance import TimeAllowance

# An optional property takes four items of a row, and a union's branches share the row.
_LIMITS = LLParserLimits(
    max_items_in_row=10 * MAX_OPTIONAL_PROPERTIES, max_lexer_states=50_000, verbose_errors=False
)
# Otherwise, where the grammar fixes the text, the mask holds only the token that the tokenizer
# would pick, and llguidance calls back into Python to find it.
_ALLOW_EVERY_SPELLING = '\n%llguidance {"no_forcing": true}\n'
_TOKEN_REFERENCE = re.compile(r"<\[([0-9]{1,9})\]>")
# The parser is one choice's own, so a second try would only take as long to fail again.
_PARSER_LIMIT = re.compile(r"Too many items|Current row has")
_NAMES = {"json": "schema", "regex": "regex", "grammar": "grammar"}
_QUOTED = re.compile(r""""(?:\\.|[^"\\])*"?|(?<!\w)'(?:\\.|[^'\\])*'?|(?<= )/.*""")
# The size of new threads' stacks is one setting for the whole process.
_stack_size_lock = Lock()

# A grammar keeps so many masks, and finds each by so many of its first bytes.
_KEPT_MASKS, _KEY_BYTES = 32, 256

_Result = TypeVar("_Result")
# The tokens taken, as (earlier, last), so that forks share them.
_History = tuple["_History", int] | None


class _TextTokens:
    """The vocabulary as llguidance reads it. Only text has bytes, and EOS is an extra id."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, non_text_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = tokenizer.vocab_size
        self.special_token_ids = [self.eos_token_id]
        # llguidance marks special tokens with 0xFF, which is never part of UTF-8.
        self.tokens = [
            b"" if token_id in non_text_ids or 0xFF in data else data
            for token_id, data in enumerate(tokenizer.vocabulary.by_id)
        ]
        self.mask = mask_of(np.flatnonzero(list(map(len, self.tokens))), tokenizer.vocab_size)
        self.escapes = EscapeGuard(self.tokens, self.eos_token_id + 1)
        self.tokens = [*self.tokens, b"<end>", *self.escapes.probes]

    def __call__(self, data: bytes) -> list[int]:
        return self._tokenizer.encode_verbatim([data.decode()], FIELD)[0]


class GrammarCompiler:
    """Compiles Lark grammars with llguidance, for one vocabulary."""

    def __init__(
        self, tokenizer: Tokenizer, non_text_ids: frozenset[int], eos_ids: frozenset[int]
    ) -> None:
        tokens = _TextTokens(tokenizer, non_text_ids)
        self._nameable_ids = non_text_ids - eos_ids
        self._vocab_size = tokenizer.vocab_size
        self._text_mask = tokens.mask
        self._escapes = tokens.escapes
        self._tokenizer = LLTokenizer(TokenizerWrapper(tokens))

    def compile(self, kind: str, lark: str) -> "Grammar":
        """Compiles `lark`. `kind` is what the caller wrote, and `lark` was made from."""
        # A special token is allowed only where a grammar names its id, as in <[7]>.
        named = self._nameable_ids.intersection(map(int, _TOKEN_REFERENCE.findall(lark)))
        mask = self._text_mask | mask_of(list(named), self._vocab_size)
        try:
            grammar = Grammar(self._tokenizer, lark, mask, self._escapes)
        except ValueError as error:
            raise invalid(kind, str(error)) from None
        first = grammar.start(FIELD)
        if not first.is_complete() and not first.allowed().any():
            raise structure_error(f"the {_NAMES[kind]} matches no text that this model can write")
        return grammar


class Grammar:
    """A compiled grammar. Each job copies `origin`, the matcher at the start of the text."""

    def __init__(
        self, tokenizer: LLTokenizer, lark: str, text_mask: TokenMask, escapes: EscapeGuard
    ) -> None:
        check_optional_parts(lark)
        self._escapes = escapes if "%json" in lark else None
        self._tokenizer = tokenizer
        self._lark = lark + _ALLOW_EVERY_SPELLING
        self._text_mask = text_mask
        self._masks: dict[tuple[bytes, bool], tuple[bytes, TokenMask]] = {}
        # Its matchers share a lexer, and llguidance waits for that without letting go of the GIL.
        self.lock = Lock()
        self.origin = self._new_matcher()
        if self.origin.is_error():
            raise ValueError(self.origin.get_error())
        # llguidance does not say: this is a lexer of a few thousand states, and the rules.
        self.estimated_bytes = (4 << 20) + 100 * len(lark) + 2 * _KEPT_MASKS * text_mask.nbytes

    def mask_of(self, bits: bytes, last_token: int | None) -> TokenMask:
        """The mask for llguidance's bits. Choices in like places get one array, uploaded once."""
        escapes = self._escapes
        key = bits[:_KEY_BYTES], escapes is not None and last_token in escapes.backslash_ids
        if (kept := self._masks.get(key)) is not None and kept[0] == bits:
            return kept[1]
        mask = np.frombuffer(bits, np.int32, len(self._text_mask)) & self._text_mask
        if escapes is not None:
            mask = escapes.narrow(mask, bits, follows_backslash=key[1])
        if len(self._masks) >= _KEPT_MASKS:
            self._masks = {}
        self._masks[key] = bits, mask
        return mask

    def start(self, field: str) -> "GrammarConstraint":
        origin = self.origin
        return GrammarConstraint(self, origin, origin.deep_copy(), None, TimeAllowance(), field)

    def replace(self, origin: LLMatcher) -> LLMatcher:
        """A newer origin than this one."""
        if origin is self.origin:
            self.origin = self._new_matcher()
        return self.origin

    def _new_matcher(self) -> LLMatcher:
        return _with_stack_for(
            self._lark, lambda: LLMatcher(self._tokenizer, self._lark, log_level=0, limits=_LIMITS)
        )


@dataclass(slots=True, eq=False, repr=False)
class GrammarConstraint:
    """One sequence's place in a grammar: its own matcher, and the tokens to rebuild that from."""

    _grammar: Grammar
    _origin: LLMatcher
    _matcher: LLMatcher
    _history: _History
    _time: TimeAllowance
    _field: str

    def fork(self) -> "GrammarConstraint":
        matcher = self._matcher.deep_copy()
        return GrammarConstraint(
            self._grammar, self._origin, matcher, self._history, self._time, self._field
        )

    def trial(self) -> "GrammarConstraint":
        trial = self.fork()
        trial._time = TimeAllowance()
        return trial

    def advance(self, token_id: int) -> None:
        self._run(LLMatcher.consume_token, token_id)
        self._history = (self._history, token_id)

    def allowed(self) -> TokenMask:
        bits = self._time.spend(lambda: self._run(LLMatcher.compute_bitmask), self._field)
        return self._grammar.mask_of(bits, self._history[1] if self._history else None)

    def is_complete(self) -> bool:
        return self._run(LLMatcher.is_accepting)

    def _run(self, step: Callable[..., _Result], *arguments: int) -> _Result:
        with self._grammar.lock:
            result = step(self._matcher, *arguments)
            if not self._matcher.is_error():
                return result
            if self._has_failed() and not _PARSER_LIMIT.search(self._matcher.get_error()):
                # Other jobs may have filled or broken the lexer.
                self._replay_on_new_lexer()
                result = step(self._matcher, *arguments)
        if self._has_failed():
            cause = cause_of(self._matcher.get_error(), keep_position=False)
            raise RequestError(
                self._field, f"the structure could not be followed ({cause}); simplify it"
            )
        return result

    def _has_failed(self) -> bool:
        """Whether the matcher broke. llguidance also reports an empty mask as an error."""
        return self._matcher.is_error() and not self._matcher.get_error().startswith("NoExtension")

    def _replay_on_new_lexer(self) -> None:
        ids = []
        history = self._history
        while history is not None:
            history, token_id = history
            ids.append(token_id)
        self._origin = self._grammar.replace(self._origin)
        self._matcher = self._origin.deep_copy()
        self._matcher.consume_tokens(ids[::-1])


def to_lark(kind: str, spec: str) -> str:
    """The Lark for a regex, or for a grammar in Lark or GBNF."""
    check_length(kind, spec)
    if kind == "regex":
        return f"start: /{regex_to_lark(spec, use_ascii='')}/"
    if spec.count("::=") > MAX_GBNF_RULES:
        raise invalid(kind, f"GBNF may have {MAX_GBNF_RULES} rules at most")
    try:
        return any_to_lark(spec)
    except Exception as error:  # The GBNF reader raises plain Exceptions.
        raise invalid(kind, f"read as GBNF, since it has no Lark `start:` rule: {error}") from None


def find_fault(lark: str) -> str:
    """Why llguidance refuses a grammar, whatever the vocabulary. Empty if it does not."""
    return _with_stack_for(lark, lambda: LLMatcher.validate_grammar(lark, limits=_LIMITS))


def check_optional_parts(lark: str) -> None:
    if most_optional_parts(lark) > MAX_OPTIONAL_PARTS:
        raise ValueError(
            f"a pattern or terminal may have {MAX_OPTIONAL_PARTS} optional parts at most; "
            "write a{0,9} for a run of a?"
        )


def invalid(kind: str, fault: str) -> RequestError:
    # A position in Lark means something only to whoever wrote the Lark.
    cause = cause_of(fault, keep_position=kind == "grammar")
    return structure_error(f"the {_NAMES[kind]} is invalid or unsupported: {cause}")


def _with_stack_for(lark: str, compile_it: Callable[[], _Result]) -> _Result:
    """Compiles on a thread with enough stack for `lark`. Only touched pages take memory."""
    # llguidance recurses along chains of rules and $refs, by up to 1 KB of stack a character.
    # On an ordinary stack, a chain of 2,000 ends the process.
    with ThreadPoolExecutor(1, thread_name_prefix="prong-grammar") as executor:
        with _stack_size_lock:
            usual = stack_size((8 + len(lark) // 512) << 20)
            try:
                outcome = executor.submit(compile_it)
            finally:
                stack_size(usual)
        return outcome.result()


def cause_of(message: str, *, keep_position: bool) -> str:
    """llguidance's reason, without its quotations of the caller's text."""
    if regex_reason := re.search(r"^error: (.*)", message, re.MULTILINE):
        return regex_reason[1]
    reason = message.partition("\n")[0]
    if "precomputation failed" in reason:
        return "its patterns are too complex; simplify them"
    if not keep_position:
        reason = re.sub(r"^(at )?\d+\(\d+\): ", "", reason)
    # A quoted bracket or two is syntax.
    return _QUOTED.sub(lambda quote: quote[0] if len(quote[0]) <= 4 else "...", reason)[:200]
