"""Finds and checks a repository's snapshots in Hub caches, with no network or slow import."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..config import EngineConfig

_ENDS_BYTES = 64


def searched_caches(config: EngineConfig) -> tuple[str, ...]:
    return tuple(filter(None, (*config.model_caches, config.download_dir, _default_cache())))


def cached_snapshots(config: EngineConfig, repo: str, revision: str | None) -> Iterator[Path]:
    """A revision's folders in the caches, in the order of search. Any may lack files."""
    # RunPod lower-cases some of these folders.
    wanted = f"models--{repo.replace('/', '--')}".lower()
    for cache in searched_caches(config):
        for folder in _children(Path(cache).expanduser()):
            if folder.name.lower() == wanted:
                yield from _snapshots_at(folder, revision or "main")


def listed_sizes(snapshot: Path) -> dict[str, int]:
    """The Hub's size for each file, which huggingface_hub notes. Older caches have none."""
    try:
        listing = json.loads((snapshot.parents[1] / "trees" / f"{snapshot.name}.json").read_bytes())
        return {name: int(entry["size"]) for name, entry in listing["files"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def truncated_files(snapshot: Path, patterns: Iterable[str]) -> list[str]:
    """The files that match a pattern and were cut short, as a full disk or a crash leaves them."""
    sizes = listed_sizes(snapshot)
    paths = (path for pattern in patterns for path in snapshot.glob(pattern) if path.is_file())
    named = {path.relative_to(snapshot).as_posix(): path for path in paths}
    return [name for name, path in named.items() if _is_truncated(path, sizes.get(name))]


def _is_truncated(path: Path, listed_size: int | None) -> bool:
    try:
        size = path.stat().st_size
        return size < listed_size if listed_size is not None else _ends_too_soon(path, size)
    except (OSError, ValueError, LookupError, TypeError):
        return False  # Unreadable or damaged in some other way, which its reader reports.


def _ends_too_soon(path: Path, size: int) -> bool:
    """Whether it begins as JSON or safetensors, and is shorter than that format says."""
    with path.open("rb") as file:
        start = file.read(_ENDS_BYTES)
        if path.suffix == ".json" and start[:1] in (b"", b"{"):
            file.seek(max(size - _ENDS_BYTES, 0))
            return not file.read().rstrip().endswith(b"}")
        if path.suffix == ".safetensors" and start[8:9] in (b"", b"{"):
            data_start = 8 + int.from_bytes(start[:8], "little")
            if size < data_start:
                return True
            file.seek(8)
            entries = json.loads(file.read(data_start - 8))
            entries.pop("__metadata__", None)
            return size < data_start + max(each["data_offsets"][1] for each in entries.values())
    return False


def _snapshots_at(folder: Path, revision: str) -> list[Path]:
    snapshots = _children(folder / "snapshots")
    # A cache that was filled by commit has no refs. Its only snapshot may stand for the default
    # branch, but never for a revision that the operator named.
    if revision == "main" and len(snapshots) == 1 and not _children(folder / "refs"):
        return snapshots
    ref = folder / "refs" / revision
    commit = ref.read_text().strip() if ref.is_file() else revision
    return [snapshot for snapshot in snapshots if snapshot.name == commit]


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _default_cache() -> str:
    """Where huggingface_hub keeps its own."""
    setting = os.environ.get
    home = setting("HF_HOME") or f"{setting('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = setting("HF_HUB_CACHE") or setting("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return os.path.expandvars(cache)
