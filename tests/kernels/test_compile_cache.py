"""Losing any file of the kernel cache costs only time."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import triton
from triton.runtime.cache import get_cache_manager

from prong.kernels import compile_cache
from prong.kernels.compile_cache import use_checked_cache

KEY = "ab" * 32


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


def test_tritons_key_is_computed_once_for_each_installation(root, tmp_path, monkeypatch):
    record = tmp_path / "triton-1.dist-info" / "RECORD"
    record.parent.mkdir()
    monkeypatch.setattr(triton, "__file__", str(tmp_path / "triton" / "__init__.py"))
    keys = iter("abcde")

    def key_in_a_new_process():
        return compile_cache._compiler_key.__wrapped__(keys.__next__)

    assert [key_in_a_new_process(), key_in_a_new_process()] == ["a", "b"]
    record.write_text("one")
    assert [key_in_a_new_process(), key_in_a_new_process()] == ["c", "c"]
    next(root.glob("*/triton_key")).write_text("damaged")
    assert [key_in_a_new_process(), key_in_a_new_process()] == ["d", "d"]
    record.write_text("another")
    assert key_in_a_new_process() == "e"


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
