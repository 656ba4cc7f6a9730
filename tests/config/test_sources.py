"""vLLM's options and files as settings, and what the log says of the names that are none."""

import json
import os
import random
import shlex

import pytest
import yaml

from prong.arguments import parse_arguments
from prong.config.settings import Settings
from prong.engine.errors import StartupError
from prong.server.serve import choose_port
from tests.support.worker import python

SECRET = "s3cret"


@pytest.fixture
def read(monkeypatch, tmp_path, caplog):
    caplog.set_level("INFO", "prong")

    def settings(*arguments, file=None, **variables):
        if file is not None:
            path = tmp_path / "vllm.yaml"
            path.write_bytes(file if isinstance(file, bytes) else file.encode())
            variables.setdefault("VLLM_CONFIG_FILE", str(path))
        monkeypatch.setattr(os, "environ", variables)
        return Settings.read(arguments)

    return settings


# The option, its value, and the variable that says the same.
OPTIONS = [
    ("model", "Org/Model", "MODEL_NAME"),
    ("revision", 123, "MODEL_REVISION"),
    ("tokenizer", "Org/Other", "TOKENIZER_NAME"),
    ("chat-template", "{{ a }} 'b' -c", "CUSTOM_CHAT_TEMPLATE"),
    ("served-model-name", "my model", "OPENAI_SERVED_MODEL_NAME_OVERRIDE"),
    ("api-key", "none", "API_KEY"),
    ("max-model-len", -1, "MAX_MODEL_LEN"),
    ("max-num-batched-tokens", "2K", "MAX_NUM_BATCHED_TOKENS"),
    ("gpu-memory-utilization", 0.95, "GPU_MEMORY_UTILIZATION"),
    ("dtype", "auto", "DTYPE"),
    ("quantization", "fp8", "QUANTIZATION"),
    ("enforce-eager", True, "ENFORCE_EAGER"),
    ("enable-prefix-caching", False, "ENABLE_PREFIX_CACHING"),
    ("hf-overrides", {"rope_scaling": {"factor": 4.0}}, "HF_OVERRIDES"),
    ("tool-call-parser", "hermes", "TOOL_CALL_PARSER"),
    ("tensor-parallel-size", 1, "TENSOR_PARALLEL_SIZE"),
    ("enable-lora", False, "ENABLE_LORA"),
    ("trust-remote-code", True, "TRUST_REMOTE_CODE"),
]


def as_text(value):
    return value if isinstance(value, str) else json.dumps(value)


@pytest.mark.parametrize("seed", range(20))
def test_every_source_means_the_same(read, seed):
    draw = random.Random(seed)
    chosen, words = draw.sample(OPTIONS, 8), []
    for name, value, _ in chosen:
        name = draw.choice([name, name.replace("-", "_")])
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        else:
            words += draw.choice([[f"--{name}", as_text(value)], [f"--{name}={as_text(value)}"]])
    expected = read(**{variable: as_text(value) for _, value, variable in chosen})
    assert expected != read()
    text = yaml.safe_dump({name: value for name, value, _ in chosen}).replace("\n", "\r\n")
    assert read(file=text.encode(draw.choice(["utf-8", "utf-8-sig", "utf-16"]))) == expected
    assert read(VLLM_EXTRA_ARGS=shlex.join(words)) == expected
    assert read(*words) == expected


def test_the_file_yields_to_variables_those_to_extra_arguments_and_those_to_the_command(read):
    file = "model: a\nrevision: a\ntokenizer: a\ntokenizer-revision: a\ndtype: half"
    found = read(
        "--tokenizer-revision=d", file=file, MODEL_NAME="", MODEL_REVISION="b", TOKENIZER_NAME="b",
        VLLM_EXTRA_ARGS="--tokenizer x --tokenizer c --tokenizer-revision c --dtype auto",
    )  # fmt: skip
    assert (found.model, found.revision, found.tokenizer, found.tokenizer_revision) == (*"abcd",)
    assert found.dtype is None


def test_vllms_other_ways_to_write_an_option(read, tmp_path):
    (tmp_path / "other.yaml").write_text("max_num_seqs: 7\nno-enforce-eager: true\nseed:\n")
    found = read(
        VLLM_EXTRA_ARGS=f"--config {tmp_path}/other.yaml -q fp8 -O3 -tp 1 --hf-token "
        "--served-model-name a b --hf-overrides.x.y 4 --hf-overrides.x.z=yarn -cc.mode=3"
    )
    assert (found.max_num_seqs, found.enforce_eager, found.quantization) == (7, False, "fp8")
    assert (found.served_names, found.hf_token) == (("a", "b"), None)
    assert found.hf_overrides == {"x": {"y": 4, "z": "yarn"}}


def test_a_preset_with_a_drafter_starts_and_names_what_it_leaves_out(read, caplog):
    file = 'model: Org/M\ntrust-remote-code: true\nspeculative-config: \'{"model": "Org/D"}\''
    found = read(file=file, VLLM_EXTRA_ARGS="--from-the-future 3 -xy", VLLM_USE_V1="1", UDS="/a")
    assert (found.model, found.speculative_config) == ("Org/M", {"model": "Org/D"})
    [line] = caplog.messages
    names = "FROM_THE_FUTURE, TRUST_REMOTE_CODE, UDS, VLLM_USE_V1, XY"
    assert line.endswith(f"no effect here: {names}")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"VLLM_EXTRA_ARGS": "-tp 2"}, r"TENSOR_PARALLEL_SIZE: .* \(in VLLM_EXTRA_ARGS\)"),
        ({"file": "task: embed"}, r"TASK: .* \(in VLLM_CONFIG_FILE\)"),
        ({"file": "dtype: int8"}, r"DTYPE: should be .* \(in VLLM_CONFIG_FILE\)"),
        ({"VLLM_EXTRA_ARGS": "--max-model-len"}, "MAX_MODEL_LEN: needs a value"),
        ({"VLLM_EXTRA_ARGS": f"--api-key --{SECRET}"}, "API_KEY: needs a value"),
        ({"VLLM_EXTRA_ARGS": f"--api-key {SECRET} {SECRET}"}, "API_KEY: takes one value"),
        ({"VLLM_EXTRA_ARGS": f"--hf-token '{SECRET}"}, "VLLM_EXTRA_ARGS: cannot be split"),
        ({"VLLM_EXTRA_ARGS": SECRET}, "VLLM_EXTRA_ARGS: should start with an option"),
        ({"VLLM_EXTRA_ARGS": "--config"}, "VLLM_CONFIG_FILE: needs a value"),
        ({"file": f"a: 1\nhf-token: {SECRET}: x"}, "VLLM_CONFIG_FILE: .* YAML, at line 2"),
        ({"file": f"hf-token {SECRET}"}, "VLLM_CONFIG_FILE: .* should hold lines"),
        ({"file": f"hf-token {SECRET}: x"}, "VLLM_CONFIG_FILE: .* should hold lines"),
        ({"file": b"model: \xff"}, "VLLM_CONFIG_FILE: .* not valid YAML"),
        ({"VLLM_CONFIG_FILE": "missing.yaml"}, "VLLM_CONFIG_FILE: cannot read missing.yaml"),
        ({"TOOL_CALL_PARSER": "jamba"}, "TOOL_CALL_PARSER=jamba is not supported"),
        ({"REASONING_PARSER": "other"}, "REASONING_PARSER=other is not supported"),
    ],
)
def test_a_fault_names_its_source_and_quotes_no_key(read, caplog, given, message):
    with pytest.raises(StartupError, match=f"^{message}") as refusal:
        read(**given)
    assert SECRET not in (str(refusal.value) + caplog.text).lower()


def test_no_value_reaches_the_log(read, caplog):
    words = f"--api-key {SECRET} --unknown={SECRET} --hf-tokn {SECRET}"
    found = read(file=f"other: {SECRET}", VLLM_EXTRA_ARGS=words, HUGGING_FACE_HUB_TOKEN=SECRET)
    assert found.hf_token == found.api_key == SECRET
    assert len(caplog.messages) == 2
    assert SECRET not in (caplog.text + repr(found)).lower()


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("MAX_MODEL_LENGTH", "MAX_MODEL_LEN"),
        ("GPU_MEMORY_UTILISATION", "GPU_MEMORY_UTILIZATION"),
        ("KV_CACHE_TYPE", "KV_CACHE_DTYPE"),
        ("model_name", "MODEL_NAME"),
        ("MODEL", "MODEL_NAME"),
        ("VLLM_MAX_NUM_SEQS", "MAX_NUM_SEQS"),
        ("VLLM_EXTRA_ARG", "VLLM_EXTRA_ARGS"),
    ],
)
def test_a_likely_typo_is_named(read, caplog, name, meant):
    assert read(**{name: "1"}) == read()
    assert caplog.messages == [f"{name} is not a setting, and has no effect. Did you mean {meant}?"]


def test_other_programs_variables_are_no_typos(read, caplog):
    names = "PATH HOME HOSTNAME HF_HOME HF_TOKEN_PATH OPENAI_API_KEY RUNPOD_API_KEY SSL_CERT_FILE"
    names += " TOKENIZERS_PARALLELISM PYTHONPATH DATABASE_PATH TRITON_CACHE_DIR PUBLIC_KEY GPG_KEY"
    read(**dict.fromkeys(names.split(), "1"), RUNPOD_GPU_COUNT="1", ENFORCE_EAGER="false")
    assert not caplog.messages


@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        ({"ENFORCE_EAGER": "true"}, "ENFORCE_EAGER=true turns CUDA graphs off"),
        ({"RUNPOD_GPU_COUNT": "4"}, "3 of this worker's 4 GPUs would sit idle"),
        ({"RUNPOD_GPU_COUNT": "1", "DEVICE": "cpu"}, "1 of this worker's 1 GPUs would sit idle"),
        ({"OVERRIDE_GENERATION_CONFIG": '{"do_sample": true}'}, "no effect: do_sample"),
    ],
)
def test_waste_is_named(read, caplog, variables, warning):
    read(**variables)
    [line] = caplog.messages
    assert warning in line


@pytest.mark.parametrize(
    "words",
    [
        "serve m --port 1 --max-num-seqs 2",
        "serve --port=1 m --max-num-seqs=2",
        "serve '--chat-template={{ a }}' --max-num-seqs 2 --port 1 --model m",
        "batch --model m in out --max_num_seqs 2 --port 1",
    ],
)
def test_a_commands_arguments_are_settings(read, words):
    found = read(*parse_arguments(shlex.split(words)).settings, MODEL_NAME="other", PORT="9")
    assert (found.model, found.port, found.max_num_seqs) == ("m", 1, 2)


def test_a_command_refuses_an_option_that_is_neither_prongs_nor_vllms(read):
    assert read("--trust-remote-code") == read()
    with pytest.raises(StartupError, match=r"^--max-model-length: .* mean --max-model-len\?"):
        read("--max-model-length", "5")


def test_the_port_is_the_load_balancers_only_behind_it(read):
    assert [choose_port(read(), on_platform) for on_platform in (False, True)] == [8000, 80]
    assert choose_port(read(PORT="0"), on_platform=True) == 0


def test_only_a_file_brings_in_yaml():
    code = "import sys; from prong.config.settings import *; Settings.read(); print(*sys.modules)"
    imported = python("-c", code, VLLM_EXTRA_ARGS="--dtype half").split()
    assert not {"yaml", "prong.chat_formats"} & {*imported}


def test_a_model_after_an_ignored_switch_is_not_dropped():
    with pytest.raises(StartupError, match="--trust-remote-code: takes no value"):
        Settings.read(["--trust-remote-code", "Org/Mine"])
    words = ["--trust-remote-code", "--enable-chunked-prefill=False", "--model", "Org/Mine"]
    assert Settings.read(words).model == "Org/Mine"
