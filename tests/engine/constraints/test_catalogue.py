import random
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from prong.engine.constraints import compiler as compiler_module
from prong.engine.constraints.catalogue import Catalogue
from prong.engine.constraints.compiler import StructureCompiler
from prong.engine.errors import RequestError
from prong.engine.request import Structure
from prong.engine.text.tokenizer import Tokenizer
from tests.support.tokenizers import ids_of, write_letter_tokenizer


def finished_paths(constraint, taken=()):
    ids = ids_of(constraint.allowed()).tolist()
    assert ids or constraint.is_complete()
    if constraint.is_complete():
        yield taken
    for token_id in ids:
        fork = constraint.fork()
        fork.advance(token_id)
        yield from finished_paths(fork, (*taken, token_id))


@pytest.fixture
def builds(monkeypatch):
    """The options of each catalogue that gets built."""
    built = []

    def build(tokenizer, options, *rest):
        built.append(options)
        return Catalogue(tokenizer, options, *rest)

    monkeypatch.setattr(compiler_module, "Catalogue", build)
    return built


def test_each_option_has_exactly_one_path(tokenizer, compiler):
    rng = random.Random(0)
    fragments = ["the", " dog", "1", "2", " ", "🙂", "</s>", "<|im_end|>"]
    options = tuple("".join(rng.choices(fragments, k=rng.randint(0, 4))) for _ in range(1500))
    paths = list(finished_paths(compiler.compile(Structure("choice", options))))
    texts = [b"".join(map(tokenizer.token_bytes, path)).decode() for path in paths]
    assert sorted(texts) == sorted(set(options))
    assert all(tokenizer.special_ids.isdisjoint(path) for path in paths)


def test_the_path_is_the_tokenizers_own(tokenizer, compiler):
    added_space = " " * tokenizer.vocabulary.strips_first_space
    constraint = compiler.compile(Structure("choice", (added_space + "the lazy dog",)))
    assert list(finished_paths(constraint)) == [
        tuple(tokenizer.encode("the lazy dog", framed=False))
    ]
    with pytest.raises(RequestError, match="continues no option"):
        constraint.advance(0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ((), "empty"),
        (("a", "az"), r"choice\[1\]"),
        (("b",), r"choice\[0\]"),
        (("c",), r"choice\[0\]"),
        (("\ud800",), "surrogate"),
    ],
    ids=["none", "no-token", "eos", "past-the-model", "surrogate"],
)
def test_options_that_cannot_be_written_are_refused(tmp_path, options, cause):
    letters = Tokenizer(write_letter_tokenizer(tmp_path, ["a", "b", "c"]), 2)
    with pytest.raises(RequestError, match=f"structured_outputs: .*{cause}"):
        StructureCompiler(letters, frozenset({1})).compile(Structure("choice", options))


def test_a_catalogue_that_many_send_at_once_is_built_once(compiler, builds):
    together = Barrier(4)

    def send(_):
        structure = Structure("choice", tuple(f"item {index}" for index in range(10_000)))
        together.wait()
        return compiler.compile(structure)

    with ThreadPoolExecutor(4) as pool:
        constraints = list(pool.map(send, range(8)))
    assert len(builds) == 1
    assert len(set(map(id, constraints))) == 8


def test_the_least_recently_used_catalogue_is_evicted(tokenizer, builds, monkeypatch):
    size = Catalogue(tokenizer, ("a",), frozenset()).estimated_bytes
    monkeypatch.setattr(compiler_module, "CACHE_BYTES", size * 5 // 2)
    compiler = StructureCompiler(tokenizer, frozenset())
    for option in "abacab":
        compiler.compile(Structure("choice", (option,)))
    assert builds == [("a",), ("b",), ("c",), ("b",)]
