"""Adapters' files: where they are found, what they cost, and what is refused."""

import gc
import json
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from builder.download_model import download
from prong import LLM
from prong.engine.adapters.bank import adapter_bytes
from prong.engine.adapters.files import base_config, find_adapters
from prong.engine.config import EngineConfig
from prong.engine.errors import StartupError
from prong.engine.execution.buffers import total_bytes
from tests.engine.checkpoint import test_hub
from tests.engine.checkpoint.mock_hub import REPO
from tests.engine.checkpoint.test_hub import hub, start  # noqa: F401
from tests.support.adapters import with_adapters, write_adapter, write_adapters
from tests.support.models import write_tiny_model
from tests.support.rig import Rig
from tests.support.tokenizers import write_byte_level_tokenizer

QUERIES = "base_model.model.model.layers.0.self_attn.q_proj.lora_"
FIND = """
import json, sys
from prong.engine.adapters.files import base_config, find_adapters
from prong.engine.checkpoint import hub
from prong.engine.config import EngineConfig

config = EngineConfig(**json.loads(sys.argv[1]))
base, found = base_config(config), find_adapters(config)
adapters = [each.weights.read_text() for each in (found.own, *found.named.values()) if each]
tokenizer = (hub.fetch_tokenizer(base) / "tokenizer_config.json").read_text()
imported = sorted({"huggingface_hub", "torch"} & sys.modules.keys())
print(json.dumps({"found": [base.model, tokenizer, *adapters], "imported": imported}))
"""


def edited(folder, change):
    path = folder / "adapter_model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    save_file(change(tensors), path)


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): value for name, value in tensors.items()}


@pytest.mark.parametrize(
    ("fields", "change", "problem"),
    [
        ({"peft_type": "IA3"}, dict, "peft_type must be LORA, not 'IA3'"),
        ({"use_tomorrows_lora": True}, dict, "it sets use_tomorrows_lora, which"),
        ({"r": 8}, dict, r"is BF16 \[16, 160\], and this model at rank 8 needs"),
        ({"r": 1024}, dict, "r must be a rank of at most 512"),
        ({"lora_alpha": "high"}, dict, "lora_alpha must be a number"),
        ({"rank_pattern": {"(": 4}}, dict, "rank_pattern must be keyed by regular expressions"),
        ({}, renamed("layers.1", "layers.2"), r"layers\.2\.\S+, which is no linear layer"),
        ({}, renamed("model.layers", "transformer.h"), "which is no linear layer"),
        ({}, renamed("1.mlp.up", "1.mlp.experts.3.up"), "a routed expert"),
        ({}, lambda _: {}, "it changes none of this model's modules"),
        ({}, renamed(f"{QUERIES}B", "other"), "q_proj has only one of lora_A and lora_B"),
        ({}, lambda t: t | {f"{QUERIES}B.weight": torch.ones(32, 16)}, r"shape \[64, 16\]"),
        ({}, lambda t: t | {f"{QUERIES}B.weight": torch.full((64, 16), 6e4)}, "finite in float16"),
    ],
)
def test_a_faulty_adapter_is_refused_by_name(tiny, tmp_path, fields, change, problem):
    edited(write_adapter(tiny, tmp_path, fields=fields), change)
    with pytest.raises(StartupError, match=f"^the adapter mine: .*{problem}"):
        Rig(tiny, dtype=torch.float16, equip=with_adapters(tiny, {"mine": str(tmp_path)}))


def test_missing_and_damaged_files(tiny, tmp_path):
    config = EngineConfig(str(tiny), lora_modules={"a": str(tmp_path / "a")})
    with pytest.raises(StartupError, match=r"is not a folder: check LORA_MODULES$"):
        download(config)
    weights = write_adapter(tiny, tmp_path / "a") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(StartupError, match=r"^the adapter a: .* is truncated"):
        download(config)
    weights.rename(weights.with_name("adapter_model.bin"))
    with pytest.raises(StartupError, match=r"has no adapter_model\.safetensors: set LORA_MODULES"):
        download(config)
    lost = write_adapter(tiny, tmp_path / "b", fields={"base_model_name_or_path": "/gone/base"})
    with pytest.raises(StartupError, match=r"is an adapter, and its base .*/gone/base"):
        download(EngineConfig(str(lost)))


def test_the_plan_counts_all_that_the_bank_holds_and_closing_frees_it(tiny, tmp_path):
    modules = write_adapters(tiny, tmp_path)
    with LLM(tiny, device="cpu", kv_cache_tokens=256, lora_modules=modules, max_loras=2) as llm:
        runner = llm.engine._stepper.runner
        loras = runner.adapters.upload([]).by_module
        model, tokens = runner.decoder.network.builder.model, runner.capacity.tokens
        planned = adapter_bytes(find_adapters(llm.engine.config), model, torch.float32, tokens)
        assert planned == total_bytes(dict(loras))
        bank = weakref.ref(runner.adapters)
        del runner, loras
    gc.collect()
    assert bank() is None


def test_an_adapter_as_the_model_brings_its_template_or_its_tokenizer(tiny, tmp_path):
    folder = write_adapter(tiny, tmp_path)
    # Some trainers leave one.
    (folder / "config.json").write_bytes((tiny / "config.json").read_bytes())
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    config, chat = EngineConfig(str(folder)), [{"role": "user", "content": "Hi"}]
    assert base_config(config).chat_template.endswith("!")
    write_byte_level_tokenizer(folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}?")
    fields = {"max_tokens": 6, "temperature": 0, "return_token_ids": True}
    with LLM(folder, device="cpu", kv_cache_tokens=256) as llm:
        assert llm.engine.tokenizer.render_chat(chat) == "Hi?"
        [merged] = llm.generate([5, 6, 7], model=str(folder), **fields)
    rig = Rig(tiny, equip=with_adapters(tiny, {"a": str(folder)}))
    found = [rig.run([5, 6, 7], max_tokens=6, temperature=0, adapter=a)[0] for a in ("a", None)]
    assert list(found[0].token_ids) == merged["token_ids"] != list(found[1].token_ids)

    # Beside its merged model, it is not applied again.
    write_tiny_model(folder)
    assert base_config(config) == config and not find_adapters(config)


@pytest.mark.parametrize("role", ["model", "listed", "merged"])
def test_an_adapter_on_the_hub_downloads_once(hub, start, tmp_path, role):  # noqa: F811
    base = str(test_hub.write_files(tmp_path / "base", test_hub.model_files(7)))
    files = test_hub.model_files() | {"adapter_model.safetensors": "A and B", "optimizer.pt": "x"}
    files["adapter_config.json"] = json.dumps(
        {"peft_type": "LORA", "base_model_name_or_path": base}
    )
    hub.publish(files if role == "merged" else test_hub.without(files, "model"))
    config, found = {
        "model": ({}, [base, "tokenizer 100", "A and B"]),
        "listed": ({"model": base, "lora_modules": {"a": REPO}}, [base, "tokenizer 7", "A and B"]),
        "merged": ({}, [REPO, "tokenizer 100"]),
    }[role]
    assert start(program=FIND, **config) == {"found": found, "imported": ["huggingface_hub"]}
    assert "optimizer.pt" not in hub.files_asked
    if role != "merged":
        hub.requests.clear()
        assert start(program=FIND, **config) == {"found": found, "imported": []}
        assert not hub.requests
