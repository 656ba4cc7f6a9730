"""Triton's cache of compiled code, made safe to damage, to share and to mount read-only.

Triton's own trusts whatever it finds, and a truncated launcher crashes the process that loads it.
"""

import functools
import hashlib
import os
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton
from triton.runtime import cache
from triton.runtime.jit import DependenciesFinder

_KEY_FILE = "triton_key"


def use_checked_cache() -> None:
    """Makes Triton use the checked cache. Call it before the first launch."""
    triton.knobs.cache.manager_class = _CheckedCache
    DependenciesFinder._update_hash = _hash_callee_first
    cache.triton_key = _compiler_key


def _hash_callee_first(
    finder: Any, callee: Any, update: Any = DependenciesFinder._update_hash
) -> None:
    """Makes a kernel's key stable: Triton counts a callee's constants only once it is hashed."""
    hash(callee)
    update(finder, callee)


@functools.cache
def _compiler_key(compute: Callable[[], str] = cache.triton_key) -> str:
    """Triton's digest of its own files. It reads 400 MB, so it is kept in the cache, under the
    digests that the installer recorded for those files."""
    records = sorted(Path(triton.__file__).parents[1].glob("*triton-*.dist-info/RECORD"))
    if not records:  # Built in place.
        return compute()
    kept = _CheckedCache(_digest(b"".join(map(Path.read_bytes, records))).decode())
    return Path(kept.get_file(_KEY_FILE) or kept.put(compute(), _KEY_FILE)).read_text()


class _CheckedCache(cache.CacheManager):
    """Triton's file cache, in which a file without its digest is a miss, and is compiled again."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        knobs = triton.knobs.cache
        root = knobs.dump_dir if dump else knobs.override_dir if override else knobs.dir
        self._folder = Path(root, key)
        self._edited_by_hand = override

    def get_file(self, filename: str) -> str | None:
        path = self._folder / filename
        try:
            data = path.read_bytes()
            is_whole = self._edited_by_hand or _digest_path(path).read_bytes() == _digest(data)
        except OSError:
            return None
        return str(path) if is_whole else None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()
        try:
            return _store(self._folder / filename, content)
        except OSError:  # Read-only, or full.
            return _store(Path(_scratch().name, self._folder.name, filename), content)

    def get_group(self, filename: str) -> dict[str, str] | None:
        listing = self.get_file(f"{filename}.group")
        if listing is None:
            return None
        names = Path(listing).read_text().splitlines()
        paths = {name: path for name in names if (path := self.get_file(name))}
        return paths if len(paths) == len(names) else None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        # Names and not paths, so that the cache may be moved.
        self.put("\n".join(group), f"{filename}.group")


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="prong-kernels-")


def _store(path: Path, content: bytes) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    for target, data in ((path, content), (_digest_path(path), _digest(content))):
        draft = path.with_name(uuid.uuid4().hex)
        draft.write_bytes(data)
        os.replace(draft, target)
    return str(path)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def _digest_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")
