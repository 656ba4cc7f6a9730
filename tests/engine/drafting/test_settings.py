"""SPECULATIVE_CONFIG, as an operator meets it."""

import json
import logging
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from prong import LLM
from prong.engine.config import EngineConfig
from prong.engine.errors import StartupError
from prong.engine.execution.buffers import total_bytes
from prong.engine.loading import Loading
from prong.engine.memory_plan import plan_memory
from prong.engine.model_parts import find_parts
from tests.support.drafters import add_mtp_head, record_drafts, write_eagle, write_noisy_copy
from tests.support.models import FAMILIES, write_tiny_model
from tests.support.worker import ROOT

JOB = {"max_tokens": 40, "ignore_eos": True, "temperature": 0.7, "seed": 1}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return add_mtp_head(write_tiny_model(tmp_path_factory.mktemp("hybrid"), **FAMILIES["qwen3_5"]))


def drafter_of(model, /, **asked):
    return find_parts(EngineConfig(str(model), speculative_config=asked)).drafter


def answer(model, **settings):
    with LLM(str(model), kv_cache_tokens=1024, **settings) as llm:
        return llm.generate("Once upon a time", **JOB), llm.engine


def test_the_docs_settings_give_the_same_answer_in_half_the_steps(tiny, tmp_path):
    page = (ROOT / "docs" / "speculation.md").read_text()
    examples = [json.loads(text) for text in re.findall(r"`(\{.*?\})`", page)]
    [fixed] = [each for each in examples if each.get("adaptive") is False]
    fixed["model"] = str(write_noisy_copy(tiny, tmp_path / "drafter"))
    (expected, plain), (found, drafting) = answer(tiny), answer(tiny, speculative_config=fixed)
    assert found == expected and 2 * drafting.stats().steps <= plain.stats().steps


def test_an_mtp_head_is_used_unless_the_operator_says_otherwise(hybrid, tiny):
    assert drafter_of(hybrid).kind == drafter_of(hybrid, method="qwen3_next_mtp").kind == "mtp"
    assert drafter_of(hybrid, num_speculative_tokens=2).length == (2, True)
    assert not (drafter_of(hybrid, method="ngram") or drafter_of(tiny))
    assert not find_parts(EngineConfig(str(hybrid), speculation=False)).drafter
    (expected, _), (found, engine) = answer(hybrid, speculation=False), answer(hybrid)
    assert found == expected and engine.stats().drafted_tokens


def test_a_head_that_fine_tuning_dropped_is_missed_only_if_it_was_asked_for(tmp_path):
    model = add_mtp_head(write_tiny_model(tmp_path, **FAMILIES["qwen3_5"]))
    tensors = load_file(model / "model.safetensors")
    save_file({k: v for k, v in tensors.items() if "mtp" not in k}, model / "model.safetensors")
    assert answer(model)[0] == answer(model, speculation=False)[0]
    with pytest.raises(StartupError, match=r"SPECULATIVE_CONFIG: .* no tensor mtp\."):
        answer(model, speculative_config={"method": "mtp"})


def test_a_head_that_nobody_asked_for_never_shortens_the_context(hybrid):
    def plan(room, **settings):
        config = EngineConfig(str(hybrid), max_num_seqs=4, max_num_batched_tokens=16, **settings)
        return plan_memory(find_parts(config), torch.float32, True, room)

    roomy = plan(2**30, kv_cache_tokens=2048 + 16)
    tight = sum(roomy.parts.values()) - roomy.parts["drafter"] - 2**20
    assert roomy.kept.drafter and not roomy.left_out
    assert plan(tight).capacity == plan(tight, speculation=False).capacity
    assert not plan(tight).kept.drafter and "MTP" in plan(tight).left_out[0]


def test_the_plan_is_what_is_allocated(hybrid, tmp_path):
    asked = {"model": str(write_eagle(hybrid, tmp_path))}
    config = EngineConfig(str(hybrid), kv_cache_tokens=1024, speculative_config=asked)
    with Loading(config) as loading:
        stage = (loaded := loading.finish()).drafter
    loaded.tokenizer.close()
    taken = stage.network.builder.nbytes + total_bytes([stage._buffers, stage._angles])
    planned = plan_memory(find_parts(config), torch.float32, True, 2**34).parts["drafter"]
    assert taken <= planned < 1.05 * taken


@pytest.mark.parametrize(
    ("eagle", "problem"),
    [
        ({"layer": {"hidden_size": 128}}, "a hidden size of 128, and the model has 64"),
        ({"layer": {"vocab_size": 600}}, "a vocabulary of 600, and the model has 512"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 18, 33]}, "reads layers"),
        ({"layer": {"num_hidden_layers": 2}}, "num_hidden_layers must be 1"),
    ],
)
def test_another_models_head_is_refused(tiny, tmp_path, eagle, problem):
    with pytest.raises(StartupError, match=f"SPECULATIVE_CONFIG: .*{problem}"):
        drafter_of(tiny, method="eagle3", model=str(write_eagle(tiny, tmp_path, **eagle)))


def test_other_mismatches_are_refused(tiny, tmp_path):
    other = write_tiny_model(tmp_path / "other", tokenizer="sentencepiece")
    for asked, problem in (
        ({"model": str(other)}, "another vocabulary"),
        ({"model": str(other), "method": "eagle3"}, "does not describe an EAGLE-3 head"),
        ({"model": str(tmp_path / "absent")}, "is not a folder: check its model"),
        ({"method": "eagle3"}, "needs a model"),
        ({"method": "mtp"}, "has no MTP head"),
        ({"model": 3}, "model must be a string"),
        ({"num_speculative_tokens": "many"}, "must be a whole number"),
    ):
        with pytest.raises(StartupError, match=f"SPECULATIVE_CONFIG: .*{problem}"):
            drafter_of(tiny, **asked)


def test_a_drafter_of_a_kind_that_prong_lacks_is_named_and_left_out(tiny, hybrid, caplog):
    with caplog.at_level(logging.WARNING):
        assert not drafter_of(tiny, method="medusa", model="Org/Heads")
        assert not drafter_of(tiny, model=str(hybrid))
    assert "no medusa drafter" in caplog.text and "recurrent layers" in caplog.text


def test_a_head_as_eagles_authors_save_it_drafts_the_same(tiny, tmp_path):
    ours, theirs = write_eagle(tiny, tmp_path / "a"), write_eagle(tiny, tmp_path / "b")
    stated = json.loads((theirs / "config.json").read_text())
    flat = stated["transformer_layer_config"] | {"architectures": ["LlamaForCausalLMEagle3"]}
    flat |= {
        "draft_vocab_size": 256,
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
    }
    (theirs / "config.json").write_text(json.dumps(flat))
    tensors = load_file(theirs / "model.safetensors")
    del tensors["embed_tokens.weight"]
    renamed = {name.replace("layers.0", "midlayer"): tensor for name, tensor in tensors.items()}
    save_file(renamed, theirs / "model.safetensors")
    found, expected = (
        record_drafts(tiny, {"speculative_config": {"model": str(each)}}) for each in (theirs, ours)
    )
    torch.testing.assert_close(found, expected)
