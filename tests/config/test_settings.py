import dataclasses
import os

import pytest

from prong.config import vllm_settings
from prong.config.settings import LOCAL_MODEL, Settings, checked_config
from prong.engine.config import EngineConfig
from prong.engine.errors import StartupError
from tests.support.worker import SETTING_NAMES, VLLM_NAMES


@pytest.fixture
def config(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setenv("BASE_PATH", str(tmp_path / "volume"))

    def read(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return Settings.read().engine_config(on_platform=False)

    return read


@pytest.mark.parametrize("unset", ["", "auto", " AUTO ", "None"])
def test_empty_and_auto_leave_the_engines_defaults(config, unset):
    assert config(**dict.fromkeys(SETTING_NAMES | VLLM_NAMES, unset)) == EngineConfig(
        LOCAL_MODEL,
        model_caches=("/runpod-volume/huggingface-cache/hub",),
        download_dir=config().download_dir,
    )


def test_every_engine_option_has_a_setting(config, tmp_path):
    (tmp_path / "volume").mkdir()
    cache = str(tmp_path / "volume/huggingface-cache/hub")
    settings = {
        "MODEL_NAME": ("Org/Model", "model", "Org/Model"),
        "MODEL_REVISION": ("v1", "revision", "v1"),
        "TOKENIZER_NAME": ("Org/Other", "tokenizer", "Org/Other"),
        "TOKENIZER_REVISION": ("2", "tokenizer_revision", "2"),
        "CUSTOM_CHAT_TEMPLATE": (" {{ A }}\n", "chat_template", " {{ A }}\n"),
        "DEFAULT_CHAT_TEMPLATE_KWARGS": ('{"a": 1}', "default_chat_template_kwargs", {"a": 1}),
        "HF_OVERRIDES": (' {"b": [2]}', "hf_overrides", {"b": [2]}),
        "GENERATION_CONFIG": ("vllm", "generation_config", "vllm"),
        "OVERRIDE_GENERATION_CONFIG": ('{"top_k": 3}', "override_generation_config", {"top_k": 3}),
        "HF_TOKEN": ("hf_fake", "hf_token", "hf_fake"),
        "DEVICE": ("CPU", "device", "cpu"),
        "DTYPE": ("half", "dtype", "float16"),
        "MAX_MODEL_LEN": ("512", "max_model_len", 512),
        "GPU_MEMORY_UTILIZATION": ("0.5", "gpu_memory_utilization", 0.5),
        "QUANTIZATION": ("FP8", "quantization", "fp8"),
        "KV_CACHE_DTYPE": ("fp8", "kv_cache_dtype", "fp8"),
        "KV_CACHE_TOKENS": ("4096", "kv_cache_tokens", 4096),
        "MAX_NUM_SEQS": ("8", "max_num_seqs", 8),
        "MAX_NUM_BATCHED_TOKENS": ("64", "max_num_batched_tokens", 64),
        "ENABLE_PREFIX_CACHING": ("false", "enable_prefix_caching", False),
        "ENFORCE_EAGER": ("1", "enforce_eager", True),
        "SPECULATION": ("False", "speculation", False),
        "SPECULATIVE_CONFIG": ('{"model": "Org/D"}', "speculative_config", {"model": "Org/D"}),
        "LORA_MODULES": ("a=Org/A", "lora_modules", {"a": "Org/A"}),
        "MAX_LORAS": ("2", "max_loras", 2),
        "LANGUAGE_MODEL_ONLY": ("true", "language_model_only", True),
        "LIMIT_MM_PER_PROMPT": ("image=3", "limit_mm_per_prompt", {"image": 3}),
        "MM_PROCESSOR_KWARGS": ('{"max_pixels": 9}', "mm_processor_kwargs", {"max_pixels": 9}),
        "ALLOWED_MEDIA_DOMAINS": ("a.test,b.test", "allowed_media_domains", ("a.test", "b.test")),
        "ALLOW_PRIVATE_MEDIA": ("1", "allow_private_media", True),
        "LOGITS_PROCESSORS": ("a.b:C, d:E", "logits_processors", ("a.b:C", "d:E")),
    }
    read = config(**{name: text for name, (text, _, _) in settings.items()})
    assert dataclasses.asdict(read) == {field: value for _, field, value in settings.values()} | {
        "model_caches": (cache,),
        "download_dir": cache,
    }
    assert "hf_fake" not in repr(Settings.read()) + repr(read)


def test_downloads_go_to_the_volume_only_if_there_is_one_and_no_other_cache(config, tmp_path):
    assert config().download_dir is None
    (tmp_path / "volume").mkdir()
    assert config().download_dir is not None
    assert config(HF_HOME=str(tmp_path)).download_dir is None


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("DTYPE", "int8", "should be 'auto', 'bfloat16', 'float16' or 'float32'"),
        ("GPU_MEMORY_UTILIZATION", "92", "should be less than or equal to 1"),
        ("GPU_MEMORY_UTILIZATION", "nan", "should be"),
        ("MAX_CONCURRENCY", "0", "should be greater than or equal to 1"),
        ("ENFORCE_EAGER", "maybe", "should be true or false"),
        ("OUTPUT_FORMAT", "vllm", "should be 'native', 'openai' or 'worker-vllm'"),
        ("CUSTOM_CHAT_TEMPLATE", "missing.jinja", "should be a Jinja template, or the path"),
        ("MAX_MODEL_LEN", "long", "should be an integer"),
        ("TENSOR_PARALLEL_SIZE", "2", "Prong runs a model on one GPU; unset it"),
        ("LORA_MODULES", '[{"name": "a"}]', "should list adapters as"),
        ("QUANTIZATION", "bitsandbytes", "should be one of fp8, awq"),
        ("KV_CACHE_DTYPE", "fp8_e5m2", "should be 'auto' or 'fp8'"),
        ("RAW_OPENAI_OUTPUT", "0", "OpenAI streams"),
        ("HF_OVERRIDES", "{'a': 1}", "should be a JSON object, and is not valid JSON"),
        ("HF_OVERRIDES", "[1]", "should be an object"),
        ("DEFAULT_CHAT_TEMPLATE_KWARGS", '{"a": NaN}', "should hold only finite"),
        ("OVERRIDE_GENERATION_CONFIG", '{"top_p": 2}', "top_p should be less than or equal to 1"),
        ("OVERRIDE_GENERATION_CONFIG", '{"max_new_tokens": 0}', "max_new_tokens should be"),
        ("GENERATION_CONFIG", "/a/folder", "should be 'auto' or 'vllm'"),
        ("LOGITS_PROCESSORS", "a.B", "should list classes as module:Class"),
    ],
)
def test_a_wrong_setting_is_named(config, name, value, problem):
    with pytest.raises(StartupError, match=f"^{name}: {problem}"):
        config(**{name: value})


def test_what_worker_vllms_form_fills_in_starts_with_one_log_line(config, caplog):
    caplog.set_level("INFO", "prong")
    harmless = {"TENSOR_PARALLEL_SIZE": "1", "ENABLE_LORA": "false", "LORA_MODULES": "[]"}
    harmless |= {"RAW_OPENAI_OUTPUT": "true", "OPENAI_RESPONSE_ROLE": "assistant"}
    zeros = {"MAX_NUM_BATCHED_TOKENS": "0", "MAX_MODEL_LEN": "-1"}
    assert config() == config(**harmless, **zeros, SWAP_SPACE="4", BLOCK_SIZE="16")
    [line] = caplog.messages
    assert line.endswith("no effect here: BLOCK_SIZE, ENABLE_LORA, SWAP_SPACE")


def test_every_refused_setting_is_named_at_once(config):
    with pytest.raises(StartupError) as refusal:
        config(**dict.fromkeys(vllm_settings.REFUSED, "2"))
    assert all(f"{name}: " in str(refusal.value) for name in vllm_settings.REFUSED)


def test_vllms_other_spellings(config, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{{ é }}", "utf-8-sig")
    read = config(TOKENIZER="a/b", TOKENIZER_NAME="", CHAT_TEMPLATE=str(template), DOWNLOAD_DIR="d")
    assert (read.tokenizer, read.chat_template, read.download_dir) == ("a/b", "{{ é }}", "d")
    assert config(TOKENIZER_NAME="c/d").tokenizer == "c/d"
    lengths = [config(MAX_MODEL_LEN=text).max_model_len for text in ("32k", "32K", "25.6k")]
    assert lengths == [32_000, 32_768, 25_600]


def test_the_served_name_stays_as_configured_and_any_key_counts(config):
    config(MODEL_NAME="Org/Model", API_KEY="auto")
    assert Settings.read().serving().model_names == ("Org/Model",)
    assert Settings.read().api_key == "auto"
    config(OPENAI_SERVED_MODEL_NAME_OVERRIDE="Mine", API_KEY="")
    assert Settings.read().serving().model_names == ("Mine", "Org/Model")
    assert Settings.read().api_key is None


def test_whitespace_around_a_value_is_dropped(config):
    values = {"MODEL_NAME": "Org/Model", "MODEL_REVISION": "v1", "TOKENIZER": "Org/Other"}
    values |= {"HF_TOKEN": "hf_fake", "ENFORCE_EAGER": "true", "MAX_MODEL_LEN": "2k"}
    values |= {"DOWNLOAD_DIR": "d", "BASE_PATH": "b", "DEVICE": "cpu", "API_KEY": "{key}"}
    clean = config(**values), Settings.read()
    padded = {name: f" {value} \r\n" for name, value in values.items()}
    assert (config(**padded), Settings.read()) == clean
    assert checked_config("m\n", hf_token="hf_fake\n") == EngineConfig("m", hf_token="hf_fake")


@pytest.mark.parametrize("token", ["hf_secret\nhf_secret", "Bearer hf_secret", "hf_secret\u200b"])
def test_a_token_that_no_header_can_hold_is_refused_and_not_shown(config, token):
    with pytest.raises(StartupError, match=r"^HF_TOKEN: should be one word") as refusal:
        config(HF_TOKEN=token)
    assert "secret" not in str(refusal.value)


def test_python_options_follow_the_same_rules():
    assert checked_config("m", dtype="float", download_dir="d") == EngineConfig(
        "m", dtype="float32", download_dir="d"
    )
    with pytest.raises(StartupError, match=r"^max_num_seqs: should be greater"):
        checked_config("m", max_num_seqs=0)
    with pytest.raises(TypeError, match="max_len"):
        checked_config("m", max_len=1)
