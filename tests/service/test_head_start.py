"""What a new worker imports, and what it does before torch."""

import json
import os
import subprocess
import sys

import pytest

from prong.engine.checkpoint import read_ahead
from prong.engine.checkpoint.read_ahead import ReadAhead
from prong.service.deferred_imports import deferring
from tests.support.worker import ROOT, environment, python

NOT_NEEDED = {"transformers", "huggingface_hub", "jinja2", "sympy", "torch._dynamo", "llguidance"}
NOT_NEEDED |= {"jsonschema_rs", "jsonschema_specifications", "referencing"}
NOT_NEEDED |= {"torch._refs", "torch.export", "PIL", "prong.images"}
WATCHED_RUN = """
import json, sys
from prong.worker.local import run_local

torch_at_spawn = []
sys.addaudithook(
    lambda event, args: event == "subprocess.Popen" and "side_process" in str(args[1])
    and torch_at_spawn.append("torch" in sys.modules)
)
run_local(sys.argv[1])
print(json.dumps([torch_at_spawn, list(sys.modules)]))
"""


def run_job(job, **settings):
    command = [sys.executable, "-c", f"import logging; logging.basicConfig(level=20){WATCHED_RUN}"]
    run = subprocess.run(
        [*command, json.dumps({"input": job})],
        env=environment(DEVICE="cpu", **settings),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    answer, (torch_at_spawn, modules) = map(json.loads, run.stdout.splitlines())
    return answer, torch_at_spawn, set(modules), run.stderr


def test_a_chat_with_a_cached_model_imports_nothing_heavy_but_torch(tiny, tmp_path):
    snapshots = tmp_path / "models--some--model" / "snapshots"
    snapshots.mkdir(parents=True)
    (snapshots / ("a" * 40)).symlink_to(tiny)
    job = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2, "top_p": 0.9}
    answer, torch_at_spawn, modules, log = run_job(
        job, MODEL_NAME="some/model", HF_HUB_CACHE=tmp_path
    )
    assert "output" in answer, log
    assert torch_at_spawn == [False]
    assert not modules & NOT_NEEDED
    for phase in ("config", "imports", "tokenizer", "device", "download", "cache", "weights"):
        assert f"{phase} " in log.partition("is ready")[2]
    assert "PyTorch" not in log


def test_an_unsupported_model_is_refused_before_torch_is_imported(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "architectures": ["Other"]}')
    answer, spawned, modules, _ = run_job({"prompt": "Hello"}, MODEL_NAME=tmp_path)
    assert "not supported" in answer["error"]
    assert not spawned and "torch" not in modules


def test_the_sdk_comes_without_its_command_line_or_its_debugger():
    modules = python("-c", "import sys, prong.worker.sdk; print(*sys.modules)").split()
    assert "runpod" in modules
    assert not {"paramiko", "tomlkit", "cpuinfo", "boto3", "fastapi", "torch"} & {*modules}


def test_a_deferred_module_is_imported_once_it_is_used(tmp_path, monkeypatch):
    (tmp_path / "late").mkdir()
    (tmp_path / "late/__init__.py").write_text("made = object()")
    (tmp_path / "late/part.py").write_text("from late import made")
    monkeypatch.syspath_prepend(tmp_path)
    with deferring("late", "json"):
        import late

        assert sys.modules["json"] is json
    assert "late" not in sys.modules
    assert late.made is late.made is sys.modules.pop("late").made
    with deferring("late"):
        from late.part import made
    assert made is sys.modules.pop("late").made is sys.modules.pop("late.part").made


EVERY_BUDGET = """
import sys
from prong.service.startup import import_torch
import_torch(whole=sys.argv[1] == "whole")
import torch
from builder.common_models import common_parts
from prong.engine.memory_plan import plan_memory

print("torch._refs" in sys.modules)
for parts in common_parts():
    plan = plan_memory(parts, torch.bfloat16, False, 2**36)
    print(plan.parts, plan.capacity)
"""


def test_the_budget_needs_none_of_torch_that_is_left_out():
    whole, lean = (python("-c", EVERY_BUDGET, kind).splitlines() for kind in ("whole", "lean"))
    assert (whole[0], lean[0]) == ("True", "False")
    assert whole[1:] == lean[1:] != []


@pytest.mark.parametrize("most_bytes", [0, 2500, 4100, 10**9])
def test_reading_ahead_covers_the_first_bytes_once_and_no_more(tmp_path, monkeypatch, most_bytes):
    files = [tmp_path / name for name in ("a", "missing", "b")]
    files[0].write_bytes(bytes(4000))
    files[2].write_bytes(bytes(1234))
    read, sendfile = [], os.sendfile

    def short_sendfile(target, source, start, count):
        sent = sendfile(target, source, start, min(count, 300))
        read.extend([(os.fstat(source).st_size, at) for at in range(start, start + sent)])
        return sent

    monkeypatch.setattr(os, "sendfile", short_sendfile)
    monkeypatch.setattr(read_ahead, "_PIECE_BYTES", 1000)
    for thread in ReadAhead(files, most_bytes).threads:
        thread.join()
    everything = [(size, at) for size in (4000, 1234) for at in range(size)]
    assert sorted(read) == sorted(everything[:most_bytes])


def test_a_containers_memory_limit_bounds_the_reading(tmp_path, monkeypatch):
    (tmp_path / "none").write_text("max\n")
    (tmp_path / "some").write_text("1000\n")
    paths = [tmp_path / name for name in ("none", "missing", "some")]
    monkeypatch.setattr(read_ahead, "_MEMORY_LIMITS", paths)
    assert 0 < read_ahead.spare_memory() < 1000
