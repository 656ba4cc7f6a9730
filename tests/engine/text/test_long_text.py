import random

import pytest

from prong import RequestError
from prong.engine.text import long_text

PIECES = ["the", " lazy", " dog", ".", "\n", "    ", "12345678", "é", "你好", "🙂", "a" * 40]


@pytest.mark.parametrize("seed", range(6))
def test_windows_join_to_the_whole_texts_ids(pair, monkeypatch, seed):
    (ours, reference), rng = pair, random.Random(seed)
    pieces = rng.choices([*PIECES, reference.eos_token], k=2000)
    pieces[rng.randrange(2000)] = rng.choice("a7 ") * 3001
    text = "".join(pieces)
    expected = ours.encode(text), reference.encode(text, add_special_tokens=False)
    monkeypatch.setattr(long_text, "WINDOW_CHARS", 900)
    assert len([*ours.encode_runs(text, "prompt", True)]) > 10
    assert (ours.encode(text), ours.encode(text, framed=False)) == expected


def test_what_cannot_be_tokenised_in_windows_is_refused(pair, monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW_CHARS", 10)
    monkeypatch.setattr(long_text, "MAX_UNBROKEN_CHARS", 20)
    with pytest.raises(RequestError, match="prompt: has over 20 characters"):
        pair[0].encode("a" * 100)
    with pytest.raises(RequestError, match="lone surrogate"):
        pair[0].encode("\ud800" * 100)
