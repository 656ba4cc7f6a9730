"""Images and adapters together, and with all else that a worker or a job may have."""

import bisect
import gc
import json
import re
import weakref
from contextlib import suppress
from operator import itemgetter

import pytest
import torch
from transformers import AutoModelForImageTextToText

from prong import LLM
from prong.batch import command
from prong.config.settings import Settings
from prong.engine.config import EngineConfig
from prong.engine.errors import RequestError, StartupError
from prong.engine.execution import budget
from prong.engine.memory_plan import plan_memory
from prong.engine.model_parts import find_parts
from prong.engine.vision import encoder
from prong.service.startup import load_engine
from tests.engine.adapters.test_against_peft import adapted
from tests.engine.vision.oracle import chat_text, tiny_inputs
from tests.images.files import data_url, image_part, noise, saved, text_part
from tests.support.adapters import write_adapter
from tests.support.checkpoints import SHAPE, modelopt, nvfp4, quantise_modules
from tests.support.drafters import drafter_settings
from tests.support.images import write_vision_model
from tests.support.worker import Worker

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
TOOL = {"type": "function", "function": {"name": "look", "parameters": NOTHING}}


def chat(seed=0):
    """Its prompt is `chat_text`'s."""
    image = image_part(data_url(saved(noise(56, 40, seed))))
    parts = [text_part("A river runs"), image, text_part(" What is it?")]
    return [{"role": "user", "content": parts}]


def load(folder, **options):
    return LLM(folder, device="cpu", kv_cache_tokens=2048, **options)


def tokens(llm, messages, **fields):
    return llm.generate(messages=messages, **GREEDY | fields)[0]["token_ids"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("seeing"), "qwen3_vl")


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return write_adapter(model, tmp_path_factory.mktemp("adapter"), strength=1)


@pytest.fixture(scope="module")
def llm(model, adapter):
    with load(model, lora_modules={"a": adapter}) as llm:
        yield llm


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_an_adapter_on_a_chat_with_an_image_equals_peft(tmp_path, family):
    base, folder = write_vision_model(tmp_path / "base", family), tmp_path / "adapter"
    targets = r".*(text|language)_model.*_proj"
    theirs = adapted(base, folder, AutoModelForImageTextToText, target_modules=targets)
    inputs = tiny_inputs(base, family, chat_text(family, 1), [noise(56, 40)])
    ids = inputs["input_ids"][0]
    exact = theirs.generate(**inputs, max_new_tokens=6, eos_token_id=None)[0, len(ids) :].tolist()
    scores = theirs(**inputs).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]
    with load(base, lora_modules={"a": folder}) as llm:
        assert tokens(llm, chat()) != exact == tokens(llm, chat(), model="a")
        [scored] = llm.generate(messages=chat(), model="a", max_tokens=0, prompt_logprobs=0)
    found = torch.tensor([each["logprob"] for each in scored["prompt_logprobs"][1:]])
    torch.testing.assert_close(found, scores, atol=3e-4, rtol=0)
    with load(folder) as merged:
        assert tokens(merged, chat()) == exact


def test_grammars_and_beams(llm):
    def answers(**fields):
        both = [llm.generate(messages=chat(), model=name, **fields) for name in ("a", None)]
        assert both[0] != both[1]
        return both[0]

    for choice in answers(guided_regex="[a-z]{9}", n=2, seed=1):
        assert re.fullmatch("[a-z]{9}", choice["text"])
    assert len(answers(beam_width=3, n=3, max_tokens=4)) == 3


def test_a_call_of_a_tool(model, adapter):
    template = (
        "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{% for call in m.tool_calls or [] %}"
        "<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
        "{% endfor %}<|im_end|>{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )
    with load(model, lora_modules={"a": adapter}, chat_template=template) as llm:
        [choice] = llm.generate(
            messages=chat(), model="a", tools=[TOOL], tool_choice="required", max_tokens=200,
            parallel_tool_calls=False, seed=0,
        )  # fmt: skip
    call = choice["message"]["tool_calls"][0]["function"]
    assert (call["name"], json.loads(call["arguments"])) == ("look", {})


@pytest.mark.parametrize("kind", ["model", "eagle3", "mtp"])
def test_a_drafter_changes_no_answer(tmp_path, kind):
    base = write_vision_model(tmp_path / "base", "qwen3_5" if kind == "mtp" else "qwen3_vl")
    modules = {"a": write_adapter(base, tmp_path / "a")}
    asked = drafter_settings(kind, base, tmp_path / "drafter").get("speculative_config", {})
    asked |= {"num_speculative_tokens": 3, "adaptive": False}
    fields = {"model": "a", "max_tokens": 30, "allowed_token_ids": [7, 8], "seed": 1}
    fields |= {"temperature": 3, "return_token_ids": True}

    def answers(**options):
        with load(base, lora_modules=modules, max_num_batched_tokens=24, **options) as llm:
            found = llm.generate(messages=[chat(0), chat(1)], **fields)
            return [each["token_ids"] for [each] in found], llm.engine.stats().accepted_tokens

    drafted, accepted = answers(speculative_config=asked)
    assert accepted > 5
    assert drafted == answers(speculation=False)[0]


def test_nvfp4_with_its_head_and_an_fp8_cache(tmp_path):
    tower = {"out_hidden_size": SHAPE["hidden_size"]}
    shape = {name: SHAPE[name] for name in ("hidden_size", "intermediate_size")}
    base = write_vision_model(
        tmp_path / "base", "qwen3_vl", tower=tower, tie_word_embeddings=False, **shape
    )
    modules = {"a": write_adapter(base, tmp_path / "a", strength=1)}
    quantisers = {"visual": None, r"(_proj|lm_head)\.weight$": nvfp4}
    plain = quantise_modules(base, modelopt("NVFP4", "model.visual*"), quantisers)
    options = {"lora_modules": modules, "kv_cache_dtype": "fp8"}
    with load(base, **options) as packed, load(plain, **options) as exact:
        assert tokens(packed, chat(), model="a") == tokens(exact, chat(), model="a")
        assert tokens(packed, chat(), model="a") != tokens(packed, chat()) == tokens(exact, chat())


def test_a_list_of_chats_whose_features_cannot_be_held_at_once(model, llm, monkeypatch):
    chats = [*map(chat, range(6)), [{"role": "user", "content": "the dog"}]]
    expected = [tokens(llm, each) for each in chats]
    monkeypatch.setattr(encoder, "MOST_FEATURE_BYTES", 80 * 3 * 64 * 4)
    with load(model) as small:
        found = small.generate(messages=chats, **GREEDY)
    assert [each["token_ids"] for [each] in found] == expected
    broken = [{"role": "user", "content": [image_part(data_url(b"%PDF"))]}]
    with pytest.raises(RequestError, match=r"^messages\[1\]\[0\]\.content\[0\]: the file is a PDF"):
        llm.generate(messages=[chat(), broken], **GREEDY)


def test_a_job_that_ends_or_is_left_holds_neither_features_nor_a_slot(model, adapter):
    with load(model, lora_modules={"a": adapter}) as llm:
        cache, slots = llm.engine.vision._cache, llm.engine._stepper.runner.adapter_slots
        tokens(llm, chat())
        gc.collect()
        gc.disable()
        try:
            for fields in {"n": 2}, {"beam_width": 2}, {"guided_regex": "[a-z]+"}:
                llm.generate(messages=chat(), model="a", max_tokens=3, **fields)
                next(llm.stream(messages=chat(), model="a", max_tokens=8, **fields))
            llm.generate("the", max_tokens=2)
            assert cache.claim({b"all": cache.most_tokens}) and not slots.adapters["a"].holders
        finally:
            gc.enable()


def test_the_error_of_a_list_holds_no_features(model):
    with load(model) as llm:
        fields = GREEDY | {"max_tokens": 1500}
        tokens(llm, chat())
        with pytest.raises(RequestError, match="cannot take an image of 1000 x 1") as kept:
            thin = [{"role": "user", "content": [image_part(data_url(saved(noise(1000, 1))))]}]
            llm.generate(messages=[chat(), chat(), thin], **fields)
        llm.generate("the", max_tokens=2)
        gc.collect()
        cache = llm.engine.vision._cache
        assert cache.claim({b"all": cache.most_tokens}) and kept.value


def test_closing_frees_the_features(model):
    with load(model) as llm:
        tokens(llm, chat())
        [rows] = map(weakref.ref, llm.engine.vision._cache._alive.values())
    assert rows() is None


def test_a_limit_of_no_images_leaves_the_tower_out(model):
    with load(model, limit_mm_per_prompt="image=0") as llm:
        assert llm.engine.vision is None
        with pytest.raises(RequestError, match="LIMIT_MM_PER_PROMPT allows 0"):
            tokens(llm, chat())


def test_a_context_that_fits_only_without_the_tower(model, adapter, llm, monkeypatch, caplog):
    options = {"lora_modules": {"a": str(adapter)}, "max_model_len": 512, "kv_cache_tokens": 528}
    parts = find_parts(EngineConfig(str(model), language_model_only=True, **options))

    def fits(room):
        with suppress(StartupError):
            return bool(plan_memory(parts, torch.float32, True, room))
        return False

    room = bisect.bisect_left(range(0, 1 << 28, 1 << 16), True, key=fits) << 16
    monkeypatch.setattr(budget, "usable_bytes", lambda *_: room)
    text = [{"role": "user", "content": "the dog"}]
    with LLM(model, device="cpu", **options) as small:
        assert "no room for the vision tower" in caplog.text
        assert tokens(small, text, model="a") == tokens(llm, text, model="a")
        with pytest.raises(RequestError, match="its tower was left out"):
            tokens(small, chat())


def test_the_queues_worker(model, adapter, llm, tmp_path):
    modules = f"b={write_adapter(model, tmp_path, seed=1)},a={adapter}"
    settings = {"DEVICE": "cpu", "KV_CACHE_TOKENS": 2048, "LORA_MODULES": modules, "MAX_LORAS": 1}
    body = {"messages": chat(1), "temperature": 0, "max_tokens": 6}
    with Worker(MODEL_NAME=model, **settings) as worker:
        native = worker.queue.submit({"messages": chat(), "model": "a", **GREEDY})
        call = worker.queue.submit({"route": "/v1/chat/completions", "body": body})
        assert worker.choices(native)[0]["token_ids"] == tokens(llm, chat(), model="a")
        [choice] = worker.choices(call)["choices"]
        assert choice["message"]["content"] == llm.generate(**body)[0]["text"]
        assert not re.search("river|base64|Traceback", worker.log())


def test_a_batch(model, adapter, llm, tmp_path, monkeypatch, caplog):
    caplog.set_level("NOTSET", "prong.job")  # So that it is put back.
    monkeypatch.setattr(command, "start_engine", load_engine)
    jobs = [{"messages": chat(seed), "model": name} for seed, name in ((0, "a"), (1, None))]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(json.dumps(job | GREEDY) for job in jobs))
    settings = Settings(
        MODEL_NAME=str(model), DEVICE="cpu", KV_CACHE_TOKENS=2048, LORA_MODULES=f"a={adapter}"
    )
    assert command.run_batch(settings, source, target) == 0
    records = sorted(map(json.loads, target.read_bytes().splitlines()), key=itemgetter("line"))
    found = [each["output"][0][0]["token_ids"] for each in records]
    assert found == [tokens(llm, **job) for job in jobs]
