import json
import logging
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from prong.engine.checkpoint import tensors as checkpoint
from prong.engine.checkpoint.hub import fetch_weights
from prong.engine.checkpoint.tensors import copy_tensors
from prong.engine.config import EngineConfig
from prong.engine.errors import StartupError
from prong.engine.models.config.description import read_description
from prong.engine.models.network import Network, weight_bytes
from tests.support.models import FAMILIES, GEMMAS, HYBRIDS, reference_model, write_tiny_model

# Their checkpoints stack gate and up in one module.
STACKED = ("phi3", "phi4_mini", "granite4")


def load(folder, dtype=torch.float32, device="cpu"):
    description = read_description(folder)
    weights = Network(description, dtype, device)
    copy_tensors(weights.locate(fetch_weights(EngineConfig(str(folder)))))
    return weights


def assert_holds(weights, model):
    def fuse(kind, *modules):
        parts = [getattr(module, kind, None) for module in modules]
        return None if parts[0] is None else torch.cat(parts)

    def assert_same(ours, theirs):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)

    assert_same(weights.embedding, model.model.embed_tokens.weight)
    assert_same(weights.norm, model.model.norm.weight)
    assert_same(weights.head_matrix.values, model.lm_head.weight)
    tied = model.lm_head.weight is model.model.embed_tokens.weight
    assert (weights.head_matrix.values is weights.embedding) == tied
    for ours, layer in zip(weights.layers, model.model.layers, strict=True):
        (attention, mlp), theirs = ours.parts, layer.self_attn
        assert_same(attention.norm, layer.input_layernorm.weight)
        assert_same(attention.sinks, getattr(theirs, "sinks", None))
        assert_same(attention.q_norm, fuse("weight", getattr(theirs, "q_norm", None)))
        assert_same(attention.k_norm, fuse("weight", getattr(theirs, "k_norm", None)))
        assert_same(mlp.norm, layer.post_attention_layernorm.weight)
        stacks = [
            (attention.qkv, [theirs.q_proj, theirs.k_proj, theirs.v_proj]),
            (attention.output, [theirs.o_proj]),
        ]
        # test_mixtures.py holds experts to transformers' logits.
        assert hasattr(mlp, "router") == hasattr(layer.mlp, "experts")
        if not hasattr(mlp, "router"):
            stacks.append((mlp.gate_up, [layer.mlp.gate_proj, layer.mlp.up_proj]))
            stacks.append((mlp.down, [layer.mlp.down_proj]))
        for projection, modules in stacks:
            named = [(model.get_submodule(name), rows) for name, rows in projection.modules.items()]
            assert named == [(module, module.out_features) for module in modules]
            assert_same(projection.matrix.values, fuse("weight", *modules))
            assert_same(projection.bias, fuse("bias", *modules))


def edit_checkpoint(folder, edit):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, metadata={"format": "pt"})


@pytest.mark.parametrize(
    "family", [name for name in FAMILIES if name not in (*HYBRIDS, *GEMMAS, *STACKED)]
)
def test_every_family_loads_as_in_transformers(tmp_path, family):
    model = reference_model(write_tiny_model(tmp_path, **FAMILIES[family]))
    assert_holds(load(tmp_path), model)
    assert weight_bytes(read_description(tmp_path), torch.bfloat16) == 2 * model.num_parameters()


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        (torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.float16),
        (torch.float16, torch.bfloat16),
        (torch.float32, torch.bfloat16),
    ],
)
def test_shards_load_in_small_chunks_and_convert(tmp_path, monkeypatch, stored, wanted, device):
    monkeypatch.setattr(checkpoint, "CHUNK_BYTES", 1000)
    whole = write_tiny_model(tmp_path / "whole", "qwen3", attention_bias=True)
    sharded = tmp_path / "sharded"
    reference_model(whole, stored).save_pretrained(sharded, max_shard_size="50KB")
    assert len(list(sharded.glob("*.safetensors"))) > 3
    assert_holds(load(sharded, wanted, device), reference_model(sharded, wanted))


@pytest.mark.parametrize("head", ["equal", "different", "alone"])
def test_a_tied_checkpoint_that_stores_its_head_loads_as_in_transformers(tmp_path, head):
    def store_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        if head == "different":
            tensors["lm_head.weight"][-1, -1] += 1
        if head == "alone":
            del tensors["model.embed_tokens.weight"]

    edit_checkpoint(
        write_tiny_model(tmp_path, tie_word_embeddings=True, vocab_size=1500), store_head
    )
    assert_holds(load(tmp_path), reference_model(tmp_path))


def test_weights_made_in_inference_mode_can_be_filled(tmp_path):
    write_tiny_model(tmp_path)
    with torch.inference_mode():
        weights = load(tmp_path)
    assert_holds(weights, reference_model(tmp_path))


def test_sizing_a_model_allocates_nothing(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    llama_7b = read_description(tmp_path)
    assert weight_bytes(llama_7b, torch.float16) == 2 * 6_738_415_616
    huge = Network(replace(llama_7b, vocab_size=10**10), torch.float32, "meta")
    assert huge.head_matrix.values.is_meta


KEY = "model.layers.1.self_attn.k_proj.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(KEY), f"no tensor {KEY}"),
        (lambda tensors: tensors.pop("lm_head.weight"), "no tensor lm_head.weight"),
        (lambda tensors: tensors.update({KEY: torch.zeros(64, 32)}), rf"{KEY}.*\[64, 32\]"),
        (lambda tensors: tensors.update({KEY: tensors[KEY].to(torch.int8)}), f"{KEY}.*I8"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, edit, message):
    edit_checkpoint(write_tiny_model(tmp_path), edit)
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


def test_a_damaged_file_is_named(tmp_path):
    path = write_tiny_model(tmp_path) / "model.safetensors"
    whole = path.read_bytes()
    truncated = [whole[:length] for length in (0, 5, 100, len(whole) // 2, len(whole) - 1)]
    for contents in [*truncated, b"version 1\noid sha256:0\nsize 9\n"]:
        path.write_bytes(contents)
        with pytest.raises(StartupError, match=r"model\.safetensors is truncated"):
            load(tmp_path)


def test_only_a_slow_load_logs_progress(tmp_path, monkeypatch, caplog):
    write_tiny_model(tmp_path)
    caplog.set_level(logging.INFO, checkpoint.logger.name)
    for seconds, logs in ((float("inf"), False), (0, True)):
        monkeypatch.setattr(checkpoint, "PROGRESS_SECONDS", seconds)
        load(tmp_path)
        assert ("GB of weights" in caplog.text) == logs
