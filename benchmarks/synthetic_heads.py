"""Writes drafting heads of a real one's size, with random weights."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.acceptance import DRAFT_LENGTH
from benchmarks.shapes import Shape

_DRAFT_VOCAB = 32000
_INDEX, _MTP_FILE = "model.safetensors.index.json", "mtp.safetensors"

Sizes = dict[str, tuple[int, ...]]


def write_eagle(shape: Shape, model: Path, folder: Path) -> None:
    """An EAGLE-3 head in the speculators package's format. It shares the model's embedding."""
    hidden, layers = shape.hidden, shape.layers
    layer = {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "vocab_size": shape.vocab,
        "hidden_size": hidden,
        "intermediate_size": shape.intermediate * shape.chosen,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.key_heads,
        "head_dim": shape.head_size,
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": shape.context,
        "rope_theta": shape.rope["rope_theta"],
    }
    config = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": DRAFT_LENGTH}],
            "verifier": {"name_or_path": str(model), "architectures": []},
        },
        "transformer_layer_config": layer,
        "draft_vocab_size": _DRAFT_VOCAB,
        "norm_before_residual": True,
        # The usual three, as near as a model of few layers has them.
        "eagle_aux_hidden_state_layer_ids": [min(2, layers), layers // 2, max(layers - 3, 0)],
        "dtype": "bfloat16",
    }
    sizes = _layer(shape, 2 * hidden, shape.query_width) | {"layers.0.hidden_norm": (hidden,)}
    sizes |= {"fc": (hidden, 3 * hidden), "norm": (hidden,), "lm_head": (_DRAFT_VOCAB, hidden)}
    own_ids = torch.arange(_DRAFT_VOCAB)
    ids = own_ids * shape.vocab // _DRAFT_VOCAB
    is_drafted = torch.zeros(shape.vocab, dtype=torch.bool).index_fill(0, ids, True)
    tensors = _random(sizes, norms=1) | {"d2t": ids - own_ids, "t2d": is_drafted}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def write_with_mtp(shape: Shape, model: Path, folder: Path) -> None:
    """A hybrid's checkpoint with an MTP head. The model's own files are links."""
    hidden = shape.hidden
    # Each query has a gate.
    sizes = _layer(shape, hidden, 2 * shape.query_width) | {"fc": (hidden, 2 * hidden)}
    sizes |= {f"layers.0.self_attn.{name}_norm": (shape.head_size,) for name in "qk"}
    sizes |= dict.fromkeys(("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), (hidden,))
    # This family adds 1 to a norm's weights.
    tensors = _random({f"mtp.{name}": size for name, size in sizes.items()}, norms=0)
    save_file(tensors, folder / _MTP_FILE, metadata={"format": "pt"})
    config = json.loads((model / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    files = dict.fromkeys(tensors, _MTP_FILE)
    for path in model.iterdir():
        if path.suffix == ".safetensors":
            # A file of the usual name would be read in the index's place.
            link = folder / f"base-{path.name}"
            link.symlink_to(path)
            with safe_open(path, "pt") as stored:
                files |= dict.fromkeys(stored.keys(), link.name)
        elif path.name not in ("config.json", _INDEX):
            (folder / path.name).symlink_to(path)
    (folder / _INDEX).write_text(json.dumps({"weight_map": files}))


def _layer(shape: Shape, inputs: int, queries: int) -> Sizes:
    """The modules of a layer whose attention reads and makes so many columns."""
    hidden, inner = shape.hidden, shape.intermediate * shape.chosen
    sizes = {
        "self_attn.q_proj": (queries, inputs),
        "self_attn.k_proj": (shape.key_width, inputs),
        "self_attn.v_proj": (shape.key_width, inputs),
        "self_attn.o_proj": (hidden, shape.query_width),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    return {f"layers.0.{name}": size for name, size in sizes.items()}


def _random(sizes: Mapping[str, tuple[int, ...]], norms: float) -> dict[str, Tensor]:
    generator, tensors = torch.Generator().manual_seed(1), {}
    for module, size in sizes.items():
        values = 0.02 * torch.randn(size, generator=generator) + (norms if len(size) == 1 else 0)
        tensors[f"{module}.weight"] = values.bfloat16()
    return tensors
