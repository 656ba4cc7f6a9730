"""Compiles structured outputs, each once while it stays in use."""

from threading import Lock
from typing import TYPE_CHECKING

from ..request import Structure, Tick, go_on
from ..text.tokenizer import Tokenizer
from .catalogue import Catalogue
from .constraint import CompiledStructure, Constraint, blamed_on
from .sized_cache import SizedCache

if TYPE_CHECKING:
    from .grammar import GrammarCompiler

CACHE_BYTES = 256 << 20


class StructureCompiler:
    """A thread-safe, caching compiler of structures. No mask will hold the model's `eos_ids`."""

    def __init__(self, tokenizer: Tokenizer, eos_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._non_text_ids = tokenizer.special_ids | eos_ids
        self._eos_ids = eos_ids
        self._cache = SizedCache[CompiledStructure](CACHE_BYTES)
        self._grammars: GrammarCompiler | None = None
        self._grammars_lock = Lock()

    def compile(self, structure: Structure, tick: Tick = go_on) -> Constraint:
        """A constraint at the start of its text, for the caller alone."""
        with blamed_on(structure.sent_as):
            key = structure.kind, structure.spec
            compiled = self._cache.get(key, lambda: self._build(structure, tick), tick)
            return compiled.start(structure.sent_as)

    def _build(self, structure: Structure, tick: Tick) -> CompiledStructure:
        if not isinstance(structure.spec, str):
            return Catalogue(self._tokenizer, structure.spec, self._non_text_ids, tick)
        lark = _lark(structure.kind, structure.spec)
        with self._grammars_lock:
            if self._grammars is None:
                from .grammar import GrammarCompiler

                self._grammars = GrammarCompiler(self._tokenizer, self._non_text_ids, self._eos_ids)
        return self._grammars.compile(structure.kind, lark)


def schema_rule(text: str) -> str:
    """The body of a Lark rule for a JSON schema. Like all that follows, it loads llguidance."""
    from .schema import prepare_schema

    return prepare_schema(text).rule


def embeddable_rule(kind: str, spec: str) -> str:
    """A structure as the body of one rule in a larger grammar, whose faults are then its own."""
    from .grammar import find_fault, invalid

    lark = _lark(kind, spec)
    if kind != "json" and (fault := find_fault(lark)):
        raise invalid(kind, fault)
    return f"%lark {{\n{lark}\n}}"


def _lark(kind: str, spec: str) -> str:
    from .grammar import to_lark

    return f"start: {schema_rule(spec)}" if kind == "json" else to_lark(kind, spec)
