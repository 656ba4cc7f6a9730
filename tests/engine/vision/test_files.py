"""What is read of a vision model before transformers is imported."""

import json
import logging

import pytest
import torch
from transformers import AutoConfig

from prong.engine.config import EngineConfig
from prong.engine.errors import StartupError
from prong.engine.execution.image_inputs import step_bytes
from prong.engine.memory_plan import plan_memory
from prong.engine.model_parts import find_parts
from prong.engine.models.config.description import read_description
from prong.engine.vision.families import FAMILIES
from prong.engine.vision.files import find_vision
from prong.engine.vision.tower import empty_tower
from tests.engine.vision.oracle import SeeingRig, chat_text
from tests.support.images import noise_image, taking_images
from tests.support.rig import Rig


def write_configs(folder, config, processor=None):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor or {}))
    return folder


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_plan_bounds_a_towers_weights_closely(tmp_path, model_type):
    """With every field of the tower left to transformers' defaults."""
    heads = {"num_attention_heads": 28, "num_key_value_heads": 4}
    text = {"num_hidden_layers": 2, "hidden_size": 3584, **heads}
    config = {"model_type": model_type, "text_config": text, "vision_config": {}}
    found = find_vision(write_configs(tmp_path, config), EngineConfig(str(tmp_path)))
    tensors = empty_tower(found.family, found.config).state_dict().values()
    assert 1 <= found.family.parameters / sum(each.numel() for each in tensors) < 1.01


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "idefics3"])
def test_a_text_model_has_transformers_defaults(tmp_path, model_type):
    write_configs(tmp_path, {"model_type": model_type, "text_config": {"num_hidden_layers": 2}})
    implied = read_description(tmp_path)
    saved = AutoConfig.from_pretrained(tmp_path).to_dict()
    saved["text_config"].pop("tie_word_embeddings", None)
    assert read_description(write_configs(tmp_path, saved)) == implied


def test_qwen2_5_vl_as_published_has_no_text_config(tmp_path):
    rope = {"type": "mrope", "mrope_section": [8, 12, 12]}
    flat = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    write_configs(tmp_path, {"model_type": "qwen2_5_vl", "rope_scaling": rope, **flat})
    model = read_description(tmp_path)
    assert model.images.rope_axes == (0,) * 8 + (1,) * 12 + (2,) * 12
    yarn = EngineConfig("", hf_overrides={"rope_scaling": {"type": "yarn", "factor": 2}})
    assert read_description(tmp_path, yarn).images == model.images
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert read_description(tmp_path) == model


@pytest.mark.parametrize(
    ("family", "asked", "tokens"),
    [
        ("qwen3_vl", {}, 64),
        ("qwen3_vl", {"max_pixels": 1024}, 16),
        ("qwen3_vl", {"min_pixels": 160 * 160}, 400),
        ("qwen3_vl", {"size": {"longest_edge": 10**6}}, 256),
        ("idefics3", {"do_image_splitting": False}, 4),
        ("idefics3", {"size": {"longest_edge": 32}}, 20),
        ("gemma4", {"max_soft_tokens": 140}, 121),
        ("mistral3", {"size": {"longest_edge": 32}}, 16),
    ],
)
def test_the_operator_chooses_an_images_size(vision_model, family, asked, tokens):
    rig = SeeingRig(vision_model(family), settings={"mm_processor_kwargs": asked})
    (image,) = rig.prompt(chat_text(family, 1), noise_image(0, 128, 128)).images
    assert len(image.features.rows) == tokens


def test_qwens_own_limit_is_lowered_unless_the_operator_gives_one(tmp_path):
    config = {"model_type": "qwen3_vl", "vision_config": {}}
    write_configs(tmp_path, config, {"size": {"shortest_edge": 65536, "longest_edge": 2**24}})
    usual, raised = (
        find_vision(tmp_path, EngineConfig(str(tmp_path), mm_processor_kwargs=each)).family
        for each in ({}, {"max_pixels": 2**23})
    )
    assert usual.settings["size"] == {"shortest_edge": 65536, "longest_edge": 2048 * 32 * 32}
    assert raised.working_values == 4 * usual.working_values


def test_a_bad_setting_fails_the_start_and_a_foreign_one_is_logged(vision_model, caplog):
    folder = vision_model("gemma4")
    with pytest.raises(StartupError, match="MM_PROCESSOR_KWARGS: max_soft_tokens must be one of"):
        find_vision(folder, EngineConfig(str(folder), mm_processor_kwargs={"max_soft_tokens": 100}))
    with caplog.at_level(logging.WARNING):
        assert find_vision(folder, EngineConfig(str(folder), mm_processor_kwargs={"fps": 2})).family
    assert "fps has no effect" in caplog.text


def test_language_model_only_gives_the_memory_back(vision_model):
    with_tower, without = (
        plan_memory(
            find_parts(EngineConfig(str(vision_model("qwen3_vl")), language_model_only=each)),
            torch.float32, False, 200 << 20,
        ).capacity.pages
        for each in (False, True)
    )  # fmt: skip
    assert with_tower < without


def test_a_tower_that_shortens_the_context_says_how_to_get_it_back(vision_model):
    def plan(room, **settings):
        config = EngineConfig(str(vision_model("qwen3_vl")), **small, **settings)
        return plan_memory(find_parts(config), torch.float32, False, room)

    small = {"max_num_seqs": 4, "max_num_batched_tokens": 16}
    tight = 6 << 20
    context = plan(tight, language_model_only=True).capacity.context
    assert plan(tight).capacity.context < context and f" {context:,} tokens" in plan(tight).advice
    assert not plan(2**30).advice and not plan(tight, max_model_len=64).advice


def test_the_plan_has_what_a_runner_allocates_for_images(vision_model):
    def size(rig):
        return sum(each.nbytes for each in rig.runner.decoder.angles.values())

    plain, rig = Rig(vision_model("qwen3_vl")), Rig(vision_model("qwen3_vl"), equip=taking_images)
    inputs = rig.runner._images
    more = size(rig) - size(plain) + inputs._features.nbytes + inputs._table.nbytes
    assert step_bytes(rig.model, torch.float32, rig.capacity) == more
