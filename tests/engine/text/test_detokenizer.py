import random

import pytest

from prong.engine.text.detokenizer import Detokenizer
from tests.support.tokenizers import ids_of

FRAGMENTS = ["a", "b", "ab", " ", " the", "\n", "é", "你", "🙂", "ᚠ"]


def start(tokenizer, prompt=(), stops=(), skip=True, include=False):
    return Detokenizer.start(
        tokenizer, stops=tuple(stops), skip_special_tokens=skip, include_stop=include
    ).after(prompt)


def generate(text, ids):
    return "".join(text.push(token_id, True) for token_id in ids) + text.flush()


def random_text(rng, reference, length):
    return "".join(rng.choices([*FRAGMENTS, reference.eos_token], k=length))


def random_stops(rng, text):
    starts = [rng.randrange(len(text)) for _ in range(rng.randint(1, 4))]
    return [text[at : at + rng.randint(1, 6)] + rng.choice(["", "", "a", "b"]) for at in starts]


@pytest.mark.parametrize("skip", [True, False])
def test_prompt_and_choice_join_to_the_decoding_wherever_they_are_cut(pair, skip):
    ours, reference = pair
    rng = random.Random(0)
    for _ in range(60):
        ids = reference.encode(random_text(rng, reference, 8))
        whole = reference.decode(ids, skip_special_tokens=skip)
        for cut in range(len(ids) + 1):
            # transformers marks an unfinished character, and spoils the bytes next to it.
            prompt_texts = (
                reference.decode(ids[:end], skip_special_tokens=skip) for end in range(cut + 1)
            )
            finished = max((text.rstrip("\ufffd") for text in prompt_texts), key=len)
            assert finished + generate(start(ours, ids[:cut], skip=skip), ids[cut:]) == whole


@pytest.mark.parametrize("skip", [True, False])
def test_random_ids_read_as_transformers_decodes_them(pair, skip):
    ours, reference = pair
    rng = random.Random(1)
    pool = [*range(512), ours.vocab_size - 1, *[reference.eos_token_id] * 20]
    if ours.vocabulary.strips_first_space:
        # One bad fallback byte makes transformers replace the good ones around it too.
        pool = [each for each in pool if "\ufffd" not in ours.token_text(each)]
    for _ in range(500):
        ids = rng.choices(pool, k=10)
        expected = reference.decode(ids, skip_special_tokens=skip)
        assert generate(start(ours, skip=skip), ids) == expected
        text, cut = start(ours, skip=skip), rng.randrange(11)
        assert text.push_all(ids[:cut]) + text.push_all(ids[cut:]) + text.flush() == expected


def expected_releases(tokenizer, ids, stops, skip, include, min_tokens):
    """The visible text after each token, and the stop that fired, by searching the whole text."""
    data, full, hidden, releases = b"", "", set(), []
    for count, token_id in enumerate(ids, 1):
        data += tokenizer.token_bytes(token_id)
        before, full = len(full), data.decode(errors="ignore")
        if skip and token_id in tokenizer.special_ids:
            hidden |= set(range(before, len(full)))

        def visible(end, full=full, hidden=hidden):
            return "".join(char for at, char in enumerate(full[:end]) if at not in hidden)

        for end in range(before + 1, len(full) + 1):
            fired = [stop for stop in stops if full[:end].endswith(stop)]
            if fired and count > min_tokens:
                stop = max(fired, key=len)
                return [*releases, visible(end - len(stop)) + stop * include], stop
        open_lengths = [n for stop in stops for n in range(len(stop)) if full.endswith(stop[:n])]
        releases.append(visible(len(full) - max(open_lengths)))
    return [*releases, visible(len(full))], None


def test_stops_equal_a_search_of_the_whole_text(pair):
    ours, reference = pair
    rng = random.Random(2)
    reasons = []
    for _ in range(600):
        ids = ours.encode(random_text(rng, reference, 10), framed=False)
        stops = random_stops(rng, b"".join(map(ours.token_bytes, ids)).decode())
        skip, include, min_tokens = rng.random() < 0.5, rng.random() < 0.5, rng.choice([0, 3, 8])
        text = start(ours, ours.encode("a"), stops, skip, include)
        releases = [""]
        for count, token_id in enumerate(ids, 1):
            parent, text = text, text.fork()
            parent.push(rng.randrange(512), True)
            releases.append(releases[-1] + text.push(token_id, count > min_tokens))
            if text.stop_reason is not None:
                assert text.flush() == ""
                break
        else:
            releases.append(releases[-1] + text.flush())
        expected = expected_releases(ours, ids, stops, skip, include, min_tokens)
        assert (releases[1:], text.stop_reason) == expected
        reasons.append(text.stop_reason)
    assert 50 < reasons.count(None) < 550


def test_stopping_tokens_equal_pushing_every_id(pair):
    ours, reference = pair
    rng = random.Random(3)

    def stops_on(text, token_id):
        fork = text.fork()
        fork.push(token_id, True)
        return fork.stop_reason is not None

    for _ in range(50 if ours.vocab_size < 1000 else 1):
        ids = ours.encode(random_text(rng, reference, 5), framed=False)
        stops = random_stops(rng, ours.decode(ids) + " the")
        if rng.random() < 0.5:
            ids.insert(rng.randrange(len(ids)), rng.choice([rng.randrange(512), 2]))
            stops.append(rng.choice(["\ufffd", "\ufffda", "a\ufffd"]))
        text = start(ours, (), stops, skip=rng.random() < 0.5)
        for token_id in ids:
            expected = [each for each in range(ours.vocab_size) if stops_on(text, each)]
            assert ids_of(text.stopping_tokens()).tolist() == expected
            assert text.fork().stopping_tokens() is text.stopping_tokens()
            text.push(token_id, False)
    assert start(ours).stopping_tokens() is None


def test_many_long_stops_that_overlap_themselves(pair):
    ours, _ = pair
    [[a], [b]] = ours.encode_verbatim(["a", "b"], "test")
    stops = ["a" * (1023 - index) + "b" for index in range(256)]
    text = start(ours, [b], stops)
    assert "".join(text.push(a, True) for _ in range(1030)) == "a" * 7
    assert b in ids_of(text.stopping_tokens())
    assert text.push(b, True) == ""
    assert text.stop_reason == stops[0]
