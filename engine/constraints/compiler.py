"""Compiles structured outputs, each once while it stays in use."""

from collections import OrderedDict
from concurrent.futures import Future
from threading import Lock
from typing import TYPE_CHECKING

from prong.engine.constraints.catalogue import Catalogue
from prong.engine.constraints.constraint import CompiledStructure, Constraint
from prong.engine.request import Structure
from prong.engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from prong.engine.constraints.grammar import GrammarCompiler

CACHE_BYTES = 256 << 20


class StructureCompiler:
    """Safe to call from many threads. `eos_ids` are the model's, which no mask will hold."""

    def __init__(
        self, tokenizer: Tokenizer, eos_ids: frozenset[int], cache_bytes: int = CACHE_BYTES
    ) -> None:
        self._tokenizer = tokenizer
        self._non_text_ids = tokenizer.special_ids | eos_ids
        self._eos_ids = eos_ids
        self._cache_bytes = cache_bytes
        self._cache: OrderedDict[Structure, CompiledStructure] = OrderedDict()
        self._compiling: dict[Structure, Future[CompiledStructure]] = {}
        self._cache_lock = Lock()
        self._grammars: GrammarCompiler | None = None
        self._grammars_lock = Lock()

    def compile(self, structure: Structure) -> Constraint:
        """A constraint at the start of its text, for the caller alone."""
        with self._cache_lock:
            if structure in self._cache:
                self._cache.move_to_end(structure)
                return self._cache[structure].start()
            own: Future[CompiledStructure] = Future()
            outcome = self._compiling.setdefault(structure, own)
        if outcome is own:
            try:
                own.set_result(self._remember(structure, self._build(structure)))
            except BaseException as error:  # Whoever waits for this structure must wake.
                own.set_exception(error)
            with self._cache_lock:
                del self._compiling[structure]
        return outcome.result().start()

    def _remember(self, structure: Structure, compiled: CompiledStructure) -> CompiledStructure:
        with self._cache_lock:
            self._cache[structure] = compiled
            held = sum(entry.estimated_bytes for entry in self._cache.values())
            while held > self._cache_bytes and len(self._cache) > 1:
                held -= self._cache.popitem(last=False)[1].estimated_bytes
        return compiled

    def _build(self, structure: Structure) -> CompiledStructure:
        if not isinstance(structure.spec, str):
            return Catalogue(self._tokenizer, structure.spec, self._non_text_ids)
        with self._grammars_lock:
            if self._grammars is None:
                from prong.engine.constraints.grammar import GrammarCompiler

                self._grammars = GrammarCompiler(self._tokenizer, self._non_text_ids, self._eos_ids)
        return self._grammars.compile(structure.kind, structure.spec)
