"""Each start is its own process, since huggingface_hub reads its settings when imported."""

import json
import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from threading import Thread

import numpy as np
import pytest
import safetensors.numpy

from prong.engine.checkpoint.hub_cache import truncated_files
from tests.engine.checkpoint.mock_hub import REPO, MockHub

START = """
import json, sys
from prong.engine.config import EngineConfig
from prong.engine.errors import StartupError
from prong.engine.models.config import description
from prong.engine.checkpoint import hub

hub._PAUSES_S = (0, 0)
config = EngineConfig(**json.loads(sys.argv[1]))
try:
    result = {"vocab_size": description.read_description(hub.fetch_metadata(config)).vocab_size}
    result["tokenizer"] = (hub.fetch_tokenizer(config) / "tokenizer_config.json").read_text()
    result["weights"] = [path.read_text() for path in hub.fetch_weights(config)]
except StartupError as error:
    result = {"error": str(error)}
result["imported"] = sorted({"huggingface_hub", "torch", "transformers"} & sys.modules.keys())
print(json.dumps(result))
"""
FIND_PROCESSOR = """
import json, sys
from prong.engine.config import EngineConfig
from prong.engine.checkpoint import hub

config = json.loads(sys.argv[1])
hub._PROCESSOR_WAIT_S = config.pop("wait_s", 60)
found = (hub.fetch_processor(EngineConfig(**config)) / "preprocessor_config.json").exists()
print(json.dumps({"found": found, "online": "huggingface_hub" in sys.modules}))
"""
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
DUPLICATES = {"consolidated.safetensors": "x", "pytorch_model.bin": "x", "onnx/config.json": "x"}
FOLDER = "models--Acme--Tiny-Model"


def model_files(version=100):
    return {
        "config.json": json.dumps({"model_type": "llama", "vocab_size": version}),
        "generation_config.json": "{}",
        "tokenizer_config.json": f"tokenizer {version}",
        "tokenizer.json": "vocabulary",
        "chat_template.jinja": "template",
        "chat_template.json": '{"chat_template": ""}',
        "model.safetensors.index.json": json.dumps(
            {"weight_map": {"a": SHARDS[1], "b": SHARDS[0], "c": SHARDS[1]}}
        ),
        SHARDS[0]: f"first {version}",
        SHARDS[1]: f"second {version}",
    }


def started(version=100, online=False):
    return {
        "vocab_size": version,
        "tokenizer": f"tokenizer {version}",
        "weights": [f"first {version}", f"second {version}"],
        "imported": ["huggingface_hub"] if online else [],
    }


def without(files, prefix):
    return {name: text for name, text in files.items() if not name.startswith(prefix)}


def write_files(folder, files):
    folder.mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def write_snapshot(repo_folder, commit, files, ref=None):
    if ref:
        (repo_folder / "refs").mkdir(parents=True, exist_ok=True)
        (repo_folder / "refs" / ref).write_text(commit)
    return write_files(repo_folder / "snapshots" / commit, files)


@pytest.fixture
def hub():
    with MockHub() as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def start(hub, tmp_path):
    def run(environment=None, program=START, **config):
        own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "127.0.0.1"}
        inherited = without(dict(os.environ), ("HF_", "HUGGING", "TRANSFORMERS_", "no_proxy"))
        process = subprocess.run(
            [sys.executable, "-c", program, json.dumps({"model": REPO} | config, default=str)],
            env=inherited | own | {"HF_HUB_DISABLE_TELEMETRY": "1"} | (environment or {}),
            cwd=Path(__file__).parents[3],
            stdout=subprocess.PIPE,
            check=True,
        )
        # Parsing all of stdout shows that no progress bar was written to it.
        result = json.loads(process.stdout)
        assert "\n" not in result.get("error", "")
        return result

    return run


def test_only_needed_files_download_and_only_once(hub, start):
    hub.publish(model_files() | DUPLICATES | {"vocab.json": "x", "merges.txt": "x"})
    assert start() == started(online=True)
    assert hub.files_asked == model_files().keys()

    hub.requests.clear()
    assert start() == started()
    assert hub.requests == []


def test_a_single_file_and_an_older_tokenizer_download_to_the_chosen_folder(hub, start, tmp_path):
    files = without(model_files(), ("model", "tokenizer.json"))
    files |= {"model.safetensors": "whole", "vocab.json": "v", "merges.txt": "m"}
    hub.publish(files | DUPLICATES)
    assert start(download_dir=tmp_path / "chosen")["weights"] == ["whole"]
    assert hub.files_asked == files.keys()
    assert not (tmp_path / "home/hub" / FOLDER).exists()
    assert start(download_dir=tmp_path / "chosen")["imported"] == []


def test_a_processor_that_the_cache_lacks_downloads_once_or_is_done_without(hub, start, tmp_path):
    hub.publish(model_files() | {"preprocessor_config.json": "{}"})
    start(download_dir=tmp_path / "baked")
    next(tmp_path.glob("baked/*/snapshots/*/preprocessor_config.json")).unlink()
    hub.files_asked.clear()
    find = partial(start, program=FIND_PROCESSOR, model_caches=[tmp_path / "baked"])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        assert not find(endpoint, wait_s=0.5)["found"]
    assert find() == {"found": True, "online": True}
    assert find() == {"found": True, "online": False}
    assert hub.files_asked == {"preprocessor_config.json"}


def test_an_unsupported_model_is_refused_before_its_weights_download(hub, start):
    config = {"model_type": "mamba", "architectures": ["MambaForCausalLM"]}
    hub.publish(model_files() | {"config.json": json.dumps(config)})
    assert "MambaForCausalLM" in start()["error"]
    assert hub.files_asked == {"config.json", "generation_config.json"}


def test_a_cached_revision_does_not_stand_for_another(hub, start):
    hub.publish(model_files(100))
    hub.publish(model_files(200), "v2")
    assert start(revision="v2") == started(200, online=True)
    assert start() == started(100, online=True)
    assert start(tokenizer_revision="v2") == started(100) | {"tokenizer": "tokenizer 200"}


def test_a_gated_model_needs_its_token(hub, start):
    hub.publish(model_files())
    hub.token = "made-up"
    error = start()["error"]
    assert "gated" in error and "HF_TOKEN" in error
    assert start(hf_token="made-up") == started(online=True)


@pytest.mark.parametrize(
    ("absent", "config", "advice"),
    [
        ((), {"model": "Acme/Typo"}, "check MODEL_NAME"),
        ((), {"model": "not a/repo/name"}, "check MODEL_NAME"),
        ((), {"model": "./no-such-folder"}, "not a folder"),
        ((), {"tokenizer": "Acme/Typo"}, "check TOKENIZER_NAME"),
        ((), {"revision": "v9"}, "no revision v9: check MODEL_REVISION"),
        ("config", {}, "no config.json"),
        ("tokenizer", {}, "set TOKENIZER_NAME"),
        ("model", {}, "saved as safetensors"),
        (SHARDS[1], {}, f"lacks {SHARDS[1]}"),
    ],
)
def test_a_failure_says_what_to_change(hub, start, absent, config, advice):
    hub.publish(without(model_files(), absent) | DUPLICATES)
    assert advice in start(**config)["error"]
    assert not hub.files_asked & DUPLICATES.keys()


def test_offline_with_nothing_cached_says_so(hub, start):
    assert "unset HF_HUB_OFFLINE" in start({"HF_HUB_OFFLINE": "1"})["error"]
    assert hub.requests == []


def test_a_folder_is_used_as_it_is(start, tmp_path):
    model = write_files(tmp_path / "model", model_files(100))
    other = write_files(tmp_path / "other", model_files(200))
    assert start(model=model) == started(100)
    assert start(model=model, tokenizer=other) == started(100) | {"tokenizer": "tokenizer 200"}


@pytest.mark.parametrize("folder", [FOLDER, FOLDER.lower()])
def test_a_cached_model_is_found_with_no_network_call(hub, start, tmp_path, folder):
    repo_folder = tmp_path / "volume" / folder
    write_snapshot(repo_folder, "b" * 40, model_files(100), ref="main")
    write_snapshot(repo_folder, "a" * 40, model_files(200), ref="v2")
    caches = [tmp_path / "unmounted", tmp_path / "volume"]
    assert start(model_caches=caches) == started(100)
    assert start(model_caches=caches, revision="v2") == started(200)
    assert start(model_caches=caches, revision="a" * 40) == started(200)
    assert hub.requests == []


def test_a_lone_snapshot_with_no_refs_is_only_the_default_revision(hub, start, tmp_path):
    write_snapshot(tmp_path / "volume" / FOLDER, "a" * 40, model_files(100))
    hub.publish(model_files(200), "v2")
    caches = [tmp_path / "volume"]
    assert start(model_caches=caches) == started(100)
    assert start(model_caches=caches, revision="v2") == started(200, online=True)


def test_an_incomplete_snapshot_gives_way_to_a_download_of_one_commit(hub, start, tmp_path):
    stale = write_snapshot(tmp_path / "volume" / FOLDER, "a" * 40, model_files(100), ref="main")
    (stale / SHARDS[1]).unlink()
    (stale / SHARDS[1]).symlink_to("../../blobs/never-finished")
    hub.publish(model_files(200))
    result = start(model_caches=[tmp_path / "volume"])
    assert result == started(200, online=True)


def test_an_interrupted_download_fetches_only_what_it_lacks(hub, start, tmp_path):
    commit = hub.publish(model_files())
    start()
    repo_folder = tmp_path / "home/hub" / FOLDER
    (repo_folder / "snapshots" / commit / SHARDS[0]).resolve().unlink()
    assert "unset HF_HUB_OFFLINE" in start({"HF_HUB_OFFLINE": "1"})["error"]

    hub.files_asked.clear()
    assert start() == started(online=True)
    assert hub.files_asked == {SHARDS[0]}


def test_a_passing_refusal_at_any_stage_is_tried_again(hub, start):
    hub.publish(model_files())
    hub.refusals = {"/revision/": [429, 503], "/tokenizer.json": [503], SHARDS[1]: [500]}
    assert start() == started(online=True)
    assert not any(hub.refusals.values())


@pytest.mark.parametrize(("status", "tries"), [(429, 3), (403, 1)])
def test_a_lasting_refusal_gives_its_status(hub, start, status, tries):
    hub.publish(model_files())
    hub.refusals = {"/revision/": [status] * 9}
    error = start(hf_token="my-secret")["error"]
    assert f"status {status}" in error and "secret" not in error
    assert len(hub.refusals["/revision/"]) == 9 - tries


def test_an_unfinished_cache_does_not_hide_a_refusal(hub, start, tmp_path):
    files = without(model_files(), "model")
    write_snapshot(tmp_path / "home/hub" / FOLDER, hub.publish(model_files()), files, ref="main")
    hub.refusals = {"/revision/": [503] * 99}
    assert "status 503" in start()["error"]


def test_a_branch_that_moves_during_the_start_is_not_followed(hub, start):
    hub.publish(model_files(100))
    hub.on_request = lambda: hub.publish(model_files(200))
    assert start() == started(100, online=True)
    assert sum("/main" in path for path in hub.requests) == 1


def test_truncated_files_in_the_cache_are_fetched_again(hub, start, tmp_path):
    snapshot = tmp_path / "home/hub" / FOLDER / "snapshots" / hub.publish(model_files())
    start()
    for names in ([SHARDS[0], "tokenizer.json"], ["chat_template.jinja"], list(model_files())):
        for name in names:
            os.truncate(snapshot / name, 1)
        hub.files_asked.clear()
        assert start() == started(online=True)
        assert hub.files_asked == set(names)
        assert {name: (snapshot / name).read_text() for name in model_files()} == model_files()


def test_a_truncated_file_in_a_cache_that_is_not_ours_gives_way_to_a_download(hub, start, tmp_path):
    files = model_files() | {"config.json": '{"model_type": "lla'}
    write_snapshot(tmp_path / "volume" / FOLDER, hub.publish(model_files()), files, ref="main")
    assert start(model_caches=[tmp_path / "volume"]) == started(online=True)
    assert start(model_caches=[tmp_path / "volume"]) == started()


def test_with_no_listing_every_cut_of_a_file_is_told_from_the_whole(tmp_path):
    weights = safetensors.numpy.save({"a": np.ones(3), "b": np.ones(5)}, {"format": "pt"})
    snapshot = write_snapshot(tmp_path, "a" * 40, {})
    for name, whole in (("model.safetensors", weights), ("config.json", b'{"a": [1, 2]}')):
        for size in range(len(whole) + 1):
            (snapshot / name).write_bytes(whole[:size])
            assert truncated_files(snapshot, ["*"]) == [name] * (size < len(whole))
