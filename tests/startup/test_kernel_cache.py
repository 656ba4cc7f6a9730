"""What the image build compiles is what a worker launches, and losing any of it costs only time.

Each part runs in a process of its own, since this one's kernels were built for the interpreter.
"""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import triton
from triton.runtime.cache import get_cache_manager

from prong.kernels.cache import use_checked_cache
from tests.startup.fake_cuda import build_library
from tests.support.worker import ROOT, environment

TARGET = 90
KEY = "ab" * 32


def python(*arguments, **settings):
    command = [sys.executable, *map(str, arguments)]
    run = subprocess.run(
        command, env=environment(**settings), cwd=ROOT, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-3000:]
    return run.stdout


def test_the_default_build_covers_well_known_models():
    assert python("-m", "tests.startup.variants", TARGET) == ""


def test_a_worker_launches_what_was_built_and_mends_what_is_damaged(tiny, tmp_path):
    built, moved = tmp_path / "built", tmp_path / "moved"
    build = f"from builder.precompile import *; compile_for({TARGET}, wanted_models(['{tiny}']))"
    python("-c", build, TRITON_CACHE_DIR=built, DTYPE="bfloat16")
    shutil.move(built, moved)
    settings = build_library(tmp_path / "driver") | {"TRITON_CACHE_DIR": moved}

    def start():
        return json.loads(python("-m", "tests.startup.fake_cuda", TARGET, tiny, **settings))

    whole = start()
    assert (whole["compiled"], whole["gcc"]) == ([], 0)
    assert whole["launches"] > len(whole["binaries"]) > 10
    assert not {"sympy", "torch._dynamo"} & set(whole["modules"])

    for pattern in ("_rms_norm.cubin", "_embed.json", "__triton_launcher*.so"):
        path = min(moved.glob(f"*/{pattern}"))
        os.truncate(path, path.stat().st_size // 2)
    mended = start()
    assert (sorted(mended["compiled"]), mended["gcc"]) == (["_embed", "_rms_norm"], 1)
    assert mended["binaries"] == whole["binaries"]


@pytest.fixture
def root(tmp_path):
    with triton.knobs.cache.scope():
        use_checked_cache()
        triton.knobs.cache.dir = str(tmp_path / "cache")
        yield tmp_path / "cache"


def store(files):
    cache = get_cache_manager(KEY)
    paths = {name: cache.put(data, name) for name, data in files.items()}
    cache.put_group("k.json", paths)
    return paths


def test_damage_to_any_file_of_a_kernel_is_a_miss(root):
    files = {"k.cubin": b"\x7fELF code", "k.json": '{"name": "k"}'}
    paths = store(files)
    for path in list(root.glob("*/*")):
        data = path.read_bytes()
        for damaged in (b"", data[:-1], bytes([data[0] ^ 1]) + data[1:], None):
            assert get_cache_manager(KEY).get_group("k.json") == paths
            path.unlink() if damaged is None else path.write_bytes(damaged)
            assert get_cache_manager(KEY).get_group("k.json") is None
            store(files)


def test_a_cache_that_cannot_be_written_still_gives_back_what_was_compiled(root):
    root.write_text("Even root can make no folder here.")
    [path] = store({"k.cubin": b"code"}).values()
    assert Path(path).read_bytes() == b"code"
    assert get_cache_manager(KEY).get_group("k.json") is None


def test_workers_that_share_a_cache_see_only_whole_files(root):
    versions = [bytes([each]) * 100_000 for each in range(4)]

    def write_and_read(turn):
        written = get_cache_manager(KEY).put(versions[turn % 4], "launcher.so")
        found = get_cache_manager(KEY).get_file("launcher.so")
        return all(Path(path).read_bytes() in versions for path in (written, found) if path)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(100)))
