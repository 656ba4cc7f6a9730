"""The settings that change a model's own files act as editing those files would."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from prong import LLM, StartupError
from prong.engine.config import EngineConfig
from prong.engine.models.config.description import read_description
from tests.support.models import write_tiny_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
SHAPE = {"model_type": "qwen3", "max_position_embeddings": 64}
SMALL = {"device": "cpu", "kv_cache_tokens": 256, "max_model_len": 64}
PROMPT = list(range(5, 45))


def described(folder, config, **options):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return read_description(folder, EngineConfig("", **options))


@pytest.mark.parametrize(
    "stated",
    [
        {"rope_theta": 500.0, "rope_scaling": None},
        {"rope_theta": 500.0, "rope_scaling": LLAMA3},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
        {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
    ],
)
def test_a_rope_is_changed_in_either_spelling_whichever_the_file_has(tmp_path, stated):
    def rope(config, **changes):
        return described(tmp_path, SHAPE | config, hf_overrides=changes).full_heads.rope

    yarn = rope({"rope_theta": 500.0, "rope_scaling": YARN})
    assert (yarn.kind, yarn.theta) == ("yarn", 500)
    assert rope(stated, rope_scaling=YARN) == rope(stated, rope_parameters=YARN) == yarn
    assert rope(stated, rope_scaling=None) == rope({"rope_theta": 500.0})
    changed = rope(stated, rope_theta=7.0)
    assert (changed.kind, changed.theta) == (rope(stated).kind, 7)


def test_the_text_model_of_a_container_is_changed_in_its_own_section(tmp_path, caplog):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    text = {"max_position_embeddings": 16, "num_hidden_layers": 4, "rope_parameters": rope}
    config = {"model_type": "qwen3_5", "text_config": text}
    found = described(tmp_path, config, hf_overrides={"text_config": {"rope_parameters": YARN}})
    assert (found.layers, found.max_context, found.full_heads.rope.theta) == (4, 64, 500)
    assert described(tmp_path, config, hf_overrides={"rope_scaling": YARN}).max_context == 16
    assert "rope_scaling has no effect outside text_config" in caplog.text


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_an_overridden_model_has_transformers_logprobs(tmp_path, family):
    folder = write_tiny_model(tmp_path, family)
    config = AutoConfig.from_pretrained(folder, rms_norm_eps=0.5)
    config.rope_parameters |= YARN
    reference = AutoModelForCausalLM.from_pretrained(folder, config=config)
    with torch.no_grad():
        expected = reference(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)
    with LLM(folder, hf_overrides={"rope_scaling": YARN, "rms_norm_eps": 0.5}, **SMALL) as llm:
        [choice] = llm.generate(PROMPT, max_tokens=0, prompt_logprobs=0)
    found = [row["logprob"] for row in choice["prompt_logprobs"][1:]]
    assert found == pytest.approx(expected[range(39), PROMPT[1:]].tolist(), abs=1e-4)


def test_sampling_defaults_are_overridden_or_left_out(tmp_path):
    generation = {"temperature": 0.5, "top_k": 7, "max_new_tokens": 9, "eos_token_id": 3}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    changes = {"override_generation_config": {"top_k": 2}}
    found = described(tmp_path, SHAPE, **changes)
    assert (found.sampling_defaults, found.max_new_tokens) == ({"temperature": 0.5, "top_k": 2}, 9)
    found = described(tmp_path, SHAPE, generation_config="vllm", **changes)
    assert (found.sampling_defaults, found.max_new_tokens) == ({"top_k": 2}, None)
    assert found.eos_ids == {3}


def test_the_operators_defaults_hold_unless_a_job_gives_its_own(tiny):
    options = SMALL | {
        "chat_template": "{{ messages[0].content }} {{ a }} {{ b }}",
        "default_chat_template_kwargs": {"a": "lazy", "b": "dog"},
        "override_generation_config": {"temperature": 0, "max_new_tokens": 5},
    }
    chat = {"messages": [{"role": "user", "content": "the"}], "ignore_eos": True, "seed": 1}
    greedy = {"temperature": 0, "max_tokens": 5, "ignore_eos": True, "seed": 1}
    with LLM(tiny, **options) as llm:
        assert llm.generate(**chat) == llm.generate("the lazy dog", **greedy)
        own = llm.generate(**chat, chat_template_kwargs={"a": "quick brown"})
        assert own == llm.generate("the quick brown dog", **greedy)
        assert llm.generate(**chat, temperature=5) != llm.generate(**chat)


def test_a_default_that_would_fail_every_chat_stops_the_start(tiny):
    with pytest.raises(StartupError, match=r"^DEFAULT_CHAT_TEMPLATE_KWARGS: tokenize is not"):
        LLM(tiny, default_chat_template_kwargs={"tokenize": True}, **SMALL)
