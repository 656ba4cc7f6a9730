import pytest
import torch
import transformers

from prong.engine.constraints.grammar import GrammarConstraint
from prong.engine.errors import RequestError
from prong.engine.request import ProcessorCall, Structure
from tests.engine.search import processors
from tests.engine.search.oracles import assert_ranking, beams
from tests.support.models import reference_model
from tests.support.rig import Rig, assert_same_choices

PROMPT = list(range(300, 340))
THEIRS = {
    "RepetitionPenaltyLogitsProcessor": {"penalty": 0.5},
    "NoRepeatNGramLogitsProcessor": {"ngram_size": 1},
    "SuppressTokensLogitsProcessor": {"suppress_tokens": list(range(200, 512))},
    "SequenceBiasLogitsProcessor": {"sequence_bias": [[[339, 9], 9.0], [[9, 10], 9.0]]},
    "ForcedEOSTokenLogitsProcessor": {"max_length": 44, "eos_token_id": 2},
    "TypicalLogitsWarper": {"mass": 0.3},
}
LISTED = [f"transformers:{name}" for name in THEIRS]
LISTED += [f"{processors.__name__}:{name}" for name in ("Faulty", "Once", "Script", "Learned")]
MODES = {"sampling": {"n": 2, "seed": 1}, "beams": beams(3)}
NEIGHBOURS = [(PROMPT, mode | {"max_tokens": 5}) for mode in MODES.values()]


@pytest.fixture(scope="module")
def rig(tiny):
    return Rig(tiny, processors=LISTED)


def using(name, **kwargs):
    return {"logits_processors": (ProcessorCall(name, kwargs),), "max_tokens": 6}


@pytest.mark.parametrize("name", THEIRS)
def test_transformers_own_classes(rig, tiny, name):
    def generate(**options):
        return reference_model(tiny).generate(
            torch.tensor([PROMPT]),
            logits_processor=[getattr(transformers, name)(**THEIRS[name])],
            max_new_tokens=6,
            pad_token_id=0,
            **options,
        )

    [greedy] = rig.run(PROMPT, temperature=0, **using(name, **THEIRS[name]))
    assert PROMPT + greedy.token_ids == generate()[0].tolist()
    answer = generate(
        num_beams=3, num_return_sequences=3, return_dict_in_generate=True, output_scores=True
    )
    ids = answer.sequences[:, len(PROMPT) :].tolist()
    expected = list(zip(ids, answer.sequences_scores.tolist(), strict=True))
    assert_ranking(rig.run(PROMPT, **beams(3), **using(name, **THEIRS[name])), expected)


def test_each_sampled_choice_has_its_own_instance(tiny, device):
    rig = Rig(tiny, device=device, processors=LISTED, draws=2)
    found = rig.run(PROMPT, n=3, **using("Script", ids=[9, 8, 7, 6, 5, 4]))
    assert [each.token_ids for each in found] == [[9, 8, 7, 6, 5, 4]] * 3


def test_a_processor_may_have_weights(rig):
    found = rig.run(PROMPT, seed=1, **using("Learned"))
    assert_same_choices(found, rig.run(PROMPT, seed=1, max_tokens=6))


def fail_among_neighbours(rig, job):
    alone = rig.run_together(NEIGHBOURS)
    failed, *others = rig.run_together([(PROMPT, job), *NEIGHBOURS])
    for found, expected in zip(others, alone, strict=True):
        assert_same_choices(found, expected)
    return failed


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("call", "logits_processors: Faulty raised KeyError"),
        ("nan", "logits_processors: a processor returned NaN"),
        ("one nan", "logits_processors: a processor returned NaN"),
        ("shape", "logits_processors: Faulty must return a tensor"),
        ("none", "logits_processors: Faulty must return a tensor"),
        ("nothing left", "sampling_params: no token is left"),
    ],
)
def test_a_fault_fails_its_own_job_only(rig, mode, fault, error, caplog):
    job = MODES[mode] | using("Faulty", fault=fault, at=42) | {"top_p": 0.9, "logprobs": 2}
    failed = fail_among_neighbours(rig, job)
    assert failed.startswith(error)
    assert "SECRET" not in failed + caplog.text


@pytest.mark.parametrize("mode", MODES)
def test_a_bad_index_fails_its_own_job_only(tiny, device, mode):
    rig = Rig(tiny, device=device, processors=LISTED)
    failed = fail_among_neighbours(rig, MODES[mode] | using("Faulty", fault="index", at=42))
    assert failed == "logits_processors: Faulty raised IndexError"


@pytest.mark.parametrize("mode", MODES)
def test_nan_from_a_processor_leaves_the_prompt_cached(tiny, device, mode):
    rig = Rig(tiny, device=device, processors=LISTED)
    job = MODES[mode] | using("Faulty", fault="one nan") | {"top_k": 3, "top_p": 0.5, "min_p": 0.1}
    with pytest.raises(RequestError, match="logits_processors: a processor returned NaN"):
        rig.run(PROMPT[:17], **job)
    rig.run(PROMPT[:17], max_tokens=1)
    assert rig.cache_manager.cached_tokens == 16


@pytest.mark.parametrize("mode", MODES)
def test_a_constructor_that_raises(rig, mode, monkeypatch):
    with pytest.raises(RequestError, match=r"Faulty refused its kwargs with ValueError$"):
        rig.submit(PROMPT, **MODES[mode], **using("Faulty", fault="constructor"))
    monkeypatch.setattr(processors.Once, "built", False)
    assert "MemoryError" in fail_among_neighbours(rig, MODES[mode] | using("Once"))


@pytest.mark.parametrize("mode", MODES)
def test_a_failed_grammar_leaves_its_processor_to_no_other_job(rig, mode, monkeypatch):
    def fail(self):
        raise RequestError("structured_outputs", "too slow")

    job = MODES[mode] | using("Faulty", fault="call") | {"structure": Structure("regex", "a+")}
    rig.preparer._compiler.compile(job["structure"])
    monkeypatch.setattr(GrammarConstraint, "allowed", fail)
    assert fail_among_neighbours(rig, job) == "structured_outputs: too slow"
