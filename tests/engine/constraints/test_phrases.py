import random

import pytest

from prong.engine.constraints.phrases import PhraseProgress
from prong.engine.errors import RequestError

FRAGMENTS = ["a", "b", " ", "the", " dog", "é", "🙂"]


def random_force_words(rng):
    def phrase():
        return "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 3)))

    return tuple(
        tuple(phrase() for _ in range(rng.randint(1, 2))) for _ in range(rng.randint(1, 3))
    )


def standing(data, force_words):
    """Requirements met, then the most bytes of an unmet phrase that end the text."""
    groups = [[phrase.encode() for phrase in group] for group in force_words]
    unmet = [group for group in groups if not any(phrase in data for phrase in group)]
    begun = [n for group in unmet for p in group for n in range(len(p)) if data.endswith(p[:n])]
    return len(groups) - len(unmet), max(begun, default=0)


def test_banks_rank_texts_as_a_search_of_them_does(tokenizer):
    rng = random.Random(0)
    pool = [each for ids in tokenizer.encode_verbatim(FRAGMENTS, "test") for each in ids]
    pool += [*tokenizer.eos_ids, *map(tokenizer.vocabulary.ids_by_bytes.get, [b"t", b"h", b"d"])]
    completed = 0
    for _ in range(150):
        force_words = random_force_words(rng)
        progress, data, seen = PhraseProgress.start(tokenizer, force_words), b"", set()
        for _ in range(30):
            advancing = progress.advancing_tokens()
            now = standing(data, force_words)
            seen.add((progress.bank, now))
            assert progress.complete == (now[0] == len(force_words)) == (not advancing)
            assert progress.complete == progress.is_met_by(data.decode(errors="replace"))
            for each in advancing:
                assert standing(data + tokenizer.token_bytes(each), force_words) > now
            token_id = rng.choice(advancing if advancing and rng.random() < 0.4 else pool)
            progress = progress.after(token_id)
            data += b"" if token_id in tokenizer.special_ids else tokenizer.token_bytes(token_id)
        assert sorted(seen) == sorted(seen, key=lambda entry: entry[1])
        assert len(seen) == len(dict(seen)) == len({now for _, now in seen})
        completed += progress.complete
    assert completed > 50


def test_a_phrase_is_offered_in_its_natural_spellings(tokenizer):
    start = PhraseProgress.start(tokenizer, (("the lazy dog",),))
    spellings = tokenizer.encode_verbatim(["the lazy dog", " the lazy dog"], "test")
    assert set(start.advancing_tokens()) == {ids[0] for ids in spellings}
    for ids in spellings:
        progress = start
        for token_id in ids:
            assert token_id in progress.advancing_tokens()
            progress = progress.after(token_id)
        assert progress.complete


@pytest.mark.parametrize("force_words", [((),), (("a", ""),), (("\ud800",),)])
def test_unusable_phrases_are_refused(tokenizer, force_words):
    with pytest.raises(RequestError, match="force_words: "):
        PhraseProgress.start(tokenizer, force_words)
