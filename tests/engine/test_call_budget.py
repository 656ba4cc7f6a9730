"""One call, however large, leaves room and time for the others. Counted in steps."""

import gc
import itertools
import random
import threading
import weakref

import numpy as np
import pytest

from prong.engine import output_stream as reply_module
from prong.engine.constraints.grammar import GrammarConstraint
from prong.engine.constraints.phrases import PhraseProgress
from prong.engine.request import Structure
from prong.engine.sampling import draw_table
from prong.engine.search import host_work
from prong.engine.search.bans import BadWords, ngram_ends
from tests.support.models import FAMILIES, write_tiny_model
from tests.support.rig import Rig, assert_same_choices, choices

SMALL = {"max_tokens": 4, "ignore_eos": True, "seed": 0}
LETTERS = Structure("regex", "[a-h ]{20}")


def steps_until_answered(rig, prompt, **params):
    reply, steps = rig.submit(prompt, **params), 0
    while reply in rig.stepper.calls:
        rig.step()
        steps += 1
        assert steps < 200
    return steps


@pytest.mark.parametrize("search", [{}, {"n": 4}, {"n": 4, "use_beam_search": True}])
def test_a_list_of_prompts_does_not_hold_up_a_small_call(tiny, search):
    rig = Rig(tiny, pages=150, prefill_tokens=64)
    prompts = [[3 + at % 500] * 20 for at in range(1024)]
    rig.submit_call(prompts, max_tokens=30, ignore_eos=True, **search)
    most_running = 0
    for _ in range(6):
        for _ in range(5):
            rig.step()
        most_running = max(most_running, rig.cache_manager.running)
        assert steps_until_answered(rig, [9] * 10, **SMALL) <= 8
    assert most_running > 32


def test_a_long_list_is_answered_whole_and_in_order(tiny):
    rig, prompts = Rig(tiny, pages=40, prefill_tokens=64), [[3 + at] * 9 for at in range(150)]
    reply = rig.submit_call(prompts, n=2, **SMALL)
    rig.drain()
    found = choices(reply)
    assert [delta.index for delta in found] == list(range(300))
    for at in (0, 77, 149):
        alone = rig.run(prompts[at], n=2, **SMALL)
        assert [each.token_ids for each in alone] == [
            each.token_ids for each in found[2 * at :][:2]
        ]


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma4_unified"])
def test_a_reader_that_falls_behind_pauses_its_own_call(tmp_path, monkeypatch, family):
    monkeypatch.setattr(reply_module, "MAX_UNREAD_BYTES", 20_000)
    rig = Rig(write_tiny_model(tmp_path, **FAMILIES[family]), rows=4, context=200)
    job = {"n": 4, "logprobs": 5, "max_tokens": 40, "ignore_eos": True, "seed": 1}
    expected, made = rig.run([5] * 9, **job), rig.stepper.totals.generated_tokens
    reply, joined = rig.submit([5] * 9, stream=True, **job), {}
    while rig.stepper.busy:
        rig.step()
    assert reply.is_behind and rig.stepper.totals.generated_tokens - made < 60
    # It holds every row, until another call wants one.
    assert not rig.cache_manager.free_rows and steps_until_answered(rig, [9] * 10, **SMALL) <= 9
    for deltas in reply:
        for delta in deltas:
            if (earlier := joined.setdefault(delta.index, delta)) is not delta:
                earlier.absorb(delta)
        while rig.stepper.busy:
            rig.step()
    assert_same_choices([*joined.values()], expected)


@pytest.mark.parametrize("search", [{"n": 12}, {"n": 12, "use_beam_search": True}])
def test_masks_past_a_calls_turn_wait_for_later_steps(tiny, monkeypatch, search):
    job = {"structure": LETTERS, "max_tokens": 5, "seed": 0} | search
    expected, rig = Rig(tiny).run([5] * 9, **job), Rig(tiny, turn_s=-1)
    masks, allowed = [], GrammarConstraint.allowed
    monkeypatch.setattr(GrammarConstraint, "allowed", lambda self: masks.append(1) or allowed(self))
    reply, neighbour = rig.submit([5] * 9, **job), rig.submit([7], max_tokens=400, ignore_eos=True)
    [sequence] = [*rig.scheduler.groups][-1].waiting
    for step in range(400):
        masks.clear()
        rig.step()
        assert len(masks) <= 2 and len(sequence.output_ids) >= step - 2
        if reply not in rig.stepper.calls:
            break
    neighbour.abort()
    assert_same_choices(choices(reply), expected)


def test_one_endless_mask_of_a_callers_grammar_stops_nobody_else(tiny, monkeypatch):
    job = {"structure": Structure("grammar", "start: /[a-h ]{20}/"), "max_tokens": 5, "seed": 0}
    expected, rig = Rig(tiny).run([5] * 9, **job), Rig(tiny, turn_s=0.001)
    reply = rig.submit([5] * 9, **job)
    while not rig.stepper.totals.generated_tokens:
        rig.step()
    may_end, allowed = threading.Event(), GrammarConstraint.allowed
    monkeypatch.setattr(
        GrammarConstraint, "allowed", lambda self: may_end.wait(60) and allowed(self)
    )
    assert steps_until_answered(rig, [9] * 10, max_tokens=20, ignore_eos=True) <= 24
    assert not rig.stepper.busy
    # It holds its row no longer than another job can wait for it.
    monkeypatch.setattr(host_work, "_OVERDUE_S", 0)
    assert steps_until_answered(rig, [9], n=64, use_beam_search=True, max_tokens=2) <= 8
    may_end.set()
    rig.drain()
    assert_same_choices(choices(reply), expected)


def test_nothing_of_a_call_outlives_it(tiny):
    rig = Rig(tiny)
    rig.submit([5], logit_bias={7: 1.0}, stop_token_ids=(8, 9), min_tokens=2, max_tokens=3)
    [request] = [search.request for search in rig.scheduler.groups]
    held = [
        weakref.ref(each) for each in (request, request.sampler_config.bias, request.filter._early)
    ]
    del request
    rig.drain()
    gc.collect()
    assert [each() for each in held] == [None] * 3


def test_prompts_share_what_does_not_depend_on_them(tiny):
    rig = Rig(tiny)
    params = {"bad_words": ("ab",), "logit_bias": {7: 1.0}, "stop": ("x",), "structure": LETTERS}
    rig.submit_call([[5], [6, 7]], **params)
    first, second = (search.request for search in rig.scheduler.groups)
    assert first.filter is second.filter and first.constraint is second.constraint
    assert (
        first.sampler_config.bias is second.sampler_config.bias
        and first.detokenizer._stops is second.detokenizer._stops
    )


def test_only_equal_salts_share_a_prefix(tiny):
    rig, found = Rig(tiny), []
    for salt in (None, "a", "b", "a", None):
        before = rig.cache_manager.cached_tokens
        rig.run([5] * 40, cache_salt=salt, **SMALL)
        found.append(rig.cache_manager.cached_tokens - before)
    assert found == [0, 0, 0, 32, 32]


def test_the_models_max_new_tokens_caps_every_job(tmp_path):
    model = write_tiny_model(tmp_path)
    (model / "generation_config.json").write_text('{"max_new_tokens": 3}')
    for asked, expected in [(None, 3), (9, 3), (2, 2)]:
        [choice] = Rig(model).run([5], max_tokens=asked, ignore_eos=True)
        assert (choice.output_tokens, choice.finish_reason) == (expected, "length")


@pytest.mark.parametrize("seed", range(20))
def test_bans_equal_brute_force(seed):
    rng = random.Random(seed)
    period = rng.choices([0, 1, 0xD800, 70_000], k=rng.randint(1, 5))
    history = [rng.randrange(5) if rng.random() < 0.02 else each for each in period * 90]
    for size in (1, 2, 9, 10, 30, len(history)):
        runs = [history[at : at + size] for at in range(len(history) - size + 1)]
        expected = {run[-1] for run in runs if run[:-1] == history[len(history) - size + 1 :]}
        assert set(ngram_ends(np.array(history, np.int32), size)) == expected
    words = [(*history[-rng.randint(1, 9) :][: rng.randint(1, 9)], at) for at in range(30)]
    expected = {last for *start, last in words if history[-len(start) :] == start}
    assert set(BadWords(words).ends_after(history)) == expected


@pytest.mark.parametrize("ticks", [3, 7, 20])
def test_a_turn_may_end_anywhere_while_choices_start_in_waves(tiny, monkeypatch, ticks):
    options = Structure("choice", ("abc def", "the dog", "xyz", "the cat"))
    job = {"n": 70, "seed": 1, "structure": options}
    expected = Rig(tiny).run([5] * 8, **job)
    monkeypatch.setattr(host_work, "thread_time", itertools.count().__next__)
    assert_same_choices(Rig(tiny, rows=30, turn_s=ticks).run([5] * 8, **job), expected)


def test_more_choices_than_start_together_may_all_end_at_once(tiny):
    assert len(Rig(tiny).run([5], n=17, max_tokens=1, structure=LETTERS)) == 17


def test_many_required_phrases_take_bounded_time_and_memory_a_step(tiny, monkeypatch):
    rng, rig, worked_out = random.Random(0), Rig(tiny, turn_s=-1), []
    words = [[" " + "".join(rng.choices("abcdef", k=6)) for _ in range(64)] for _ in range(64)]
    rig.submit([5], n=8, use_beam_search=True, force_words=words, max_tokens=200)
    [generation] = rig.scheduler.groups
    advancing = PhraseProgress.advancing_tokens
    monkeypatch.setattr(
        PhraseProgress, "advancing_tokens", lambda p: worked_out.append(1) or advancing(p)
    )
    while rig.stepper.totals.generated_tokens < 30:
        worked_out.clear()
        rig.step()
        assert len(worked_out) <= 2 and len(generation.request.phrases._phrases._progresses) < 200


def test_a_step_packs_no_jobs_settings_twice(tiny, monkeypatch):
    rig, packed, record = Rig(tiny, rows=300, pages=700, prefill_tokens=300), [], draw_table._record
    monkeypatch.setattr(draw_table, "_record", lambda config: packed.append(1) or record(config))
    rig.run_together([([5], SMALL | {"logit_bias": {job: 1.0}}) for job in range(300)])
    assert len(packed) == 300
