import dataclasses

import pytest

from prong.engine.config import EngineConfig
from prong.engine.errors import StartupError
from prong.settings import LOCAL_MODEL, Settings, checked_config
from tests.support.worker import SETTING_NAMES


@pytest.fixture
def config(monkeypatch, tmp_path):
    for name in [*SETTING_NAMES, "HF_HOME", "HF_HUB_CACHE"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("BASE_PATH", str(tmp_path / "volume"))

    def read(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return Settings.read().engine_config(on_platform=False)

    return read


@pytest.mark.parametrize("unset", ["", "auto", " AUTO "])
def test_empty_and_auto_leave_the_engines_defaults(config, unset):
    assert config(**dict.fromkeys(SETTING_NAMES, unset)) == EngineConfig(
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
        "HF_TOKEN": ("hf_fake", "hf_token", "hf_fake"),
        "DEVICE": ("CPU", "device", "cpu"),
        "DTYPE": ("half", "dtype", "float16"),
        "MAX_MODEL_LEN": ("512", "max_model_len", 512),
        "GPU_MEMORY_UTILIZATION": ("0.5", "gpu_memory_utilization", 0.5),
        "KV_CACHE_TOKENS": ("4096", "kv_cache_tokens", 4096),
        "MAX_NUM_SEQS": ("8", "max_num_seqs", 8),
        "MAX_NUM_BATCHED_TOKENS": ("64", "max_num_batched_tokens", 64),
        "ENABLE_PREFIX_CACHING": ("false", "enable_prefix_caching", False),
        "ENFORCE_EAGER": ("1", "enforce_eager", True),
        "SPECULATION": ("False", "speculation", False),
        "LOGITS_PROCESSORS": ("a.b:C, d:E", "logits_processors", ("a.b:C", "d:E")),
    }
    read = config(**{name: text for name, (text, _, _) in settings.items()})
    assert dataclasses.asdict(read) == {field: value for _, field, value in settings.values()} | {
        "model_caches": (cache,),
        "download_dir": cache,
    }
    assert "hf_fake" not in repr(Settings.read())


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
        ("LOGITS_PROCESSORS", "a.B", "should list classes as module:Class"),
    ],
)
def test_a_wrong_setting_is_named(config, name, value, problem):
    with pytest.raises(StartupError, match=f"^{name}: {problem}"):
        config(**{name: value})


def test_python_options_follow_the_same_rules():
    assert checked_config("m", dtype="float", download_dir="d") == EngineConfig(
        "m", dtype="float32", download_dir="d"
    )
    with pytest.raises(StartupError, match=r"^max_num_seqs: should be greater"):
        checked_config("m", max_num_seqs=0)
    with pytest.raises(TypeError, match="max_len"):
        checked_config("m", max_len=1)
