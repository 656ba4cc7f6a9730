"""Oracles for beam search: transformers, a slow search, and a walk of the whole tree."""

import math
import re
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    MinPLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from prong.engine.search.beam_results import BeamResults


def beams(width, n=None, **params):
    return {"use_beam_search": True, "best_of": width, "n": n or width, **params}


def assert_ranking(found, expected):
    """`expected` is (token ids, score), best first. Scores within rounding may change places."""
    assert [each.index for each in found] == list(range(len(expected)))
    scores = [score for _, score in expected]
    assert [each.score for each in found] == pytest.approx(scores, rel=2e-4, abs=2e-4)
    by_tokens = {tuple(each.token_ids): each.score for each in found}
    expected = {tuple(tokens): score for tokens, score in expected}
    assert by_tokens == pytest.approx(expected, rel=2e-4, abs=2e-4)


def transformers_beams(model, tokenizer, eos_ids, prompt, params):
    get, width = params.get, params["best_of"]
    ends = [*get("stop_token_ids", ()), *(() if get("ignore_eos") else eos_ids)]
    warpers = {"min_p": MinPLogitsWarper, "top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper}
    bad_words = [list(ids) for word in get("bad_words", ()) for ids in tokenizer.spellings(word)]
    config = GenerationConfig(
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=params["max_tokens"],
        min_new_tokens=get("min_tokens"),
        length_penalty=get("length_penalty", 1.0),
        early_stopping=get("early_stopping", False),
        repetition_penalty=get("repetition_penalty"),
        no_repeat_ngram_size=get("no_repeat_ngram_size"),
        bad_words_ids=bad_words or None,
        sequence_bias={(token,): bias for token, bias in get("logit_bias", {}).items()} or None,
        eos_token_id=ends or None,
        pad_token_id=0,
        return_dict_in_generate=True,
        output_scores=True,
    )
    ids = torch.tensor([prompt])
    # Otherwise the model's own EOS stands in for none.
    with patch.object(model, "generation_config", GenerationConfig()):
        answer = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            generation_config=config,
            logits_processor=LogitsProcessorList(
                warper(params[name]) for name, warper in warpers.items() if name in params
            ),
        )
    lengths = (answer.beam_indices >= 0).sum(1).tolist()
    rows = zip(answer.sequences.tolist(), lengths, answer.sequences_scores.tolist(), strict=True)
    # With too few candidates it fills the width with copies whose totals start at -1e9.
    return [(row[len(prompt) :][:size], score) for row, size, score in rows if score > -1e5]


@contextmanager
def equal_texts_kept():
    """Turns off the one rule in which Prong differs from transformers."""
    offer = BeamResults.offer

    def offer_as_distinct(self, transcript, total):
        transcript._text = transcript.text + str(transcript.tokens)
        offer(self, transcript, total)

    with patch.object(BeamResults, "offer", offer_as_distinct):
        yield


def assert_equals_transformers(rig, model, eos_ids, prompt, params):
    """Returns whether the rule on equal texts had to be turned off."""
    expected = transformers_beams(model, rig.tokenizer, eos_ids, prompt, params)
    texts, offer = [], BeamResults.offer

    def note(self, transcript, total):
        texts.append(transcript.text)
        offer(self, transcript, total)

    with patch.object(BeamResults, "offer", note):
        found = rig.run(prompt, **params)
    assert len({each.text for each in found}) == len(found)
    if met_equal_texts := len(set(texts)) < len(texts):
        with equal_texts_kept():
            found = rig.run(prompt, **params)
    assert_ranking(found, expected)
    return met_equal_texts


class Tree:
    """Every continuation of a prompt, for a model whose tokens are `pieces` and then EOS ids.

    `language` lists all the texts that the job's structure allows.
    """

    def __init__(self, model, pieces, eos_ids, prompt, params, language=None):
        self.model, self.pieces, self.prompt, self.language = model, pieces, prompt, language
        self.params, self.get, self.eos_ids = params, params.get, list(eos_ids)
        self.end_ids = [*self.get("stop_token_ids", ())]
        self.end_ids += [] if self.get("ignore_eos") else eos_ids

    def spell(self, tokens):
        return "".join(self.pieces[each] for each in tokens if each < len(self.pieces))

    def children(self, tokens, total):
        """(tokens, total, final text or None) for each token that may come next."""
        key = (self.model, *self.prompt, *tokens)
        if key not in _logprobs:
            logits = self.model(torch.tensor([self.prompt + tokens])).logits[0, -1]
            _logprobs[key] = logits.double().log_softmax(0).tolist()
        said, values = Counter(tokens), {}
        for token in self.allowed(tokens, len(_logprobs[key])):
            value = _logprobs[key][token] - self.get("frequency_penalty", 0) * said[token]
            values[token] = value - self.get("presence_penalty", 0) * (token in said)
        if values and "min_p" in self.params:
            gap = math.log(self.params["min_p"]) * (self.get("temperature") or 1)
            values = {t: v for t, v in values.items() if v >= max(values.values()) + gap}
        for token, value in values.items():
            yield [*tokens, token], total + value, self.final_text([*tokens, token])

    def allowed(self, tokens, vocab_size):
        allowed = set(range(vocab_size))
        if self.language is not None:
            allowed = self.grammatical(tokens)
            if self.spell(tokens) in self.language:
                if not allowed:
                    return self.eos_ids
                allowed |= set(self.end_ids)
        if len(tokens) < self.get("min_tokens", 0):
            allowed -= set(self.end_ids)
        return allowed

    def grammatical(self, tokens):
        return {
            token
            for token in range(len(self.pieces))
            if any(text.startswith(self.spell([*tokens, token])) for text in self.language)
        }

    def final_text(self, tokens):
        text, before = self.spell(tokens), self.spell(tokens[:-1])
        keep = self.get("include_stop_str_in_output")
        if tokens[-1] in self.end_ids or (self.language and tokens[-1] in self.eos_ids):
            return text if keep else before
        if len(tokens) > self.get("min_tokens", 0):
            for end in range(len(before) + 1, len(text) + 1):
                if stops := [stop for stop in self.get("stop", ()) if text[:end].endswith(stop)]:
                    return text[: end if keep else end - max(map(len, stops))]
        exhausted = self.language and not self.eos_ids and not self.grammatical(tokens)
        return text if exhausted or len(tokens) == self.params["max_tokens"] else None

    def ranked(self, finished):
        """The best of each text that has every phrase, as (tokens, score, text)."""
        best = {}
        for tokens, total, text in finished:
            score = total / len(tokens) ** self.get("length_penalty", 1)
            if all(any(each in text for each in group) for group in self.get("force_words", ())):
                best[text] = max(best.get(text, (-math.inf,)), (score, tokens))
        ordered = sorted(best.items(), key=lambda item: item[1], reverse=True)
        return [(tokens, score, text) for text, (score, tokens) in ordered]

    def brute_force(self):
        finished, waiting = [], [([], 0.0)]
        while waiting:
            for child in self.children(*waiting.pop()):
                (waiting.append(child[:2]) if child[2] is None else finished.append(child))
        return self.ranked(finished)

    def search(self):
        width, running, finished = self.params["best_of"], [([], 0.0)], []
        mode, penalty = self.get("early_stopping", False), self.get("length_penalty", 1)
        while running:
            children = [child for beam in running for child in self.children(*beam)]
            children.sort(key=lambda child: -child[1])
            finished += [child for child in children[:width] if child[2] is not None]
            running = [child[:2] for child in children if child[2] is None][:width]
            results = self.ranked(finished)[:width]
            if running and len(results) == width:
                tokens, total = running[0]
                far = mode == "never" and penalty > 0
                length = self.params["max_tokens"] if far else len(tokens)
                if mode is True or total / length**penalty <= results[-1][1]:
                    break
        return results


_logprobs = {}


def language_of(pattern, letters, longest):
    texts, longer = [""], [""]
    for _ in range(longest):
        longer = [text + letter for text in longer for letter in letters]
        texts += longer
    return [text for text in texts if re.fullmatch(pattern, text)]
