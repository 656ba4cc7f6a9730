"""On a vocabulary of a few letters, against a walk of every continuation and a slow search."""

import random
from functools import partial

import pytest

from prong.engine.request import Structure
from tests.engine.search.oracles import Tree, assert_ranking, beams, language_of
from tests.support.models import reference_model, write_tiny_model
from tests.support.rig import Rig
from tests.support.tokenizers import write_letter_tokenizer

# "ab" has two spellings.
PIECES = ["a", "b", "c", "ab"]
PROMPT = [0, 2, 1, 3, 2]
PATTERN = "(ab|c){1,2}b?"
REGEX = {"structure": Structure("regex", PATTERN)}
CASES = {
    "plain": {},
    "stops": {"stop": ("ca", "bb", "abc"), "length_penalty": 0.0},
    "stop inside a token": {"stop": ("ca",), "include_stop_str_in_output": True},
    "stop ids": {"stop_token_ids": (2,), "ignore_eos": True},
    "min_tokens": {"min_tokens": 2, "stop": ("bc", "a"), "stop_token_ids": (1,)},
    "penalties": {"frequency_penalty": 0.7, "presence_penalty": -1.1, "length_penalty": 2.0},
    "pruning": {"min_p": 0.2, "temperature": 2.5},
    "regex": REGEX,
    "regex, ignore_eos": REGEX | {"ignore_eos": True},
    "regex, min_tokens": REGEX | {"min_tokens": 2},
    "regex, stop id": REGEX | {"stop_token_ids": (0,), "min_tokens": 1},
    "regex, stop": REGEX | {"stop": ("bc",)},
    "force_words": {"force_words": (("ab",), ("cc", "bc"))},
    "force_words, stop": {"force_words": (("ca",),), "stop": ("ab",)},
    "force_words, kept stop": {
        "force_words": (("cb",),),
        "stop": ("b",),
        "include_stop_str_in_output": True,
    },
    "force_words, regex": REGEX | {"force_words": (("bc", "cb"),)},
}


@pytest.fixture(scope="module", params=[[], [4], [4, 5]], ids=["no EOS", "one EOS", "two EOS"])
def letters(request, tmp_path_factory):
    eos_ids = request.param
    folder = write_tiny_model(
        tmp_path_factory.mktemp("letters"),
        tokenizer=partial(write_letter_tokenizer, pieces=PIECES, eos="<eos>" if eos_ids else None),
        eos_ids=eos_ids,
        vocab_size=len(PIECES) + len(eos_ids),
    )
    rig = Rig(folder, rows=1024, pages=1100, draws=256, partials=4096)
    return rig, partial(Tree, reference_model(folder), PIECES, eos_ids), eos_ids


def assert_same(found, expected):
    assert_ranking(found, [(tokens, score) for tokens, score, _ in expected])
    assert {each.text for each in found} == {text for _, _, text in expected}


@pytest.mark.parametrize("case", CASES)
def test_a_width_that_covers_the_tree_finds_everything(letters, case):
    rig, tree, eos_ids = letters
    params = beams((len(PIECES) + len(eos_ids)) ** 3, max_tokens=3, **CASES[case])
    language = language_of(PATTERN, "abc", 5) if "structure" in params else None
    expected = tree(PROMPT, params, language).brute_force()
    assert expected
    assert_same(rig.run(PROMPT, **params), expected)


def test_width_1024(letters):
    rig, tree, eos_ids = letters
    params = beams(1024, max_tokens=4 if len(eos_ids) == 2 else 5, stop=("cc",))
    assert_same(rig.run(PROMPT, **params), tree(PROMPT, params).search())


@pytest.mark.parametrize("early_stopping", [False, True])
def test_a_width_of_the_number_of_options_returns_them_all(letters, early_stopping):
    rig, tree, eos_ids = letters
    spellings = [[3, 2], [2, 3], [2, 0], [1, 1], [0, 0], [1, 3, 3], [2, 2, 2, 1]]
    # Without an EOS, nothing can end an option that another carries on.
    spellings += [[2], []] if eos_ids else []
    walk = tree(PROMPT, beams(1, max_tokens=9))
    expected = []
    for spelling in spellings:
        tokens, total = [], 0.0
        for token in spelling:
            tokens, total, _ = next(c for c in walk.children(tokens, total) if c[0][-1] == token)
        ends = [child[:2] for child in walk.children(tokens, total) if child[0][-1] in eos_ids]
        tokens, total = max(ends or [(tokens, total)], key=lambda end: end[1])
        expected.append((tokens, total, walk.spell(spelling)))

    structure = Structure("choice", tuple(text for _, _, text in expected))
    params = beams(len(expected), length_penalty=0.0, early_stopping=early_stopping, max_tokens=9)
    expected.sort(key=lambda option: -option[1])
    assert_same(rig.run(PROMPT, structure=structure, **params), expected)


def test_options_that_all_end_in_one_step_are_all_returned(letters):
    options = ("a", "b", "c", "ab")
    found = letters[0].run(PROMPT, structure=Structure("choice", options), **beams(4))
    assert sorted(each.text for each in found) == sorted(options)


def test_narrow_beams_equal_a_slow_search(letters):
    rig, tree, _ = letters
    rng = random.Random(0)
    for _ in range(25):
        stops = ["".join(rng.choices("abc", k=rng.randint(1, 4))) for _ in range(rng.randint(1, 3))]
        params = beams(
            rng.randint(1, 5),
            max_tokens=rng.randint(2, 8),
            stop=tuple(stops),
            min_tokens=rng.choice([0, 0, 2]),
            include_stop_str_in_output=rng.random() < 0.3,
            frequency_penalty=rng.choice([0, 0.5]),
            length_penalty=rng.choice([-0.5, 0.0, 1.0, 2.0]),
            early_stopping=rng.choice([False, True, "never"]),
        )
        assert_same(rig.run(PROMPT, **params), tree(PROMPT, params).search())
