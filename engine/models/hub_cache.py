"""Finds a repository's snapshots in Hub caches, with no network call and no slow import."""

import os
from collections.abc import Iterator
from pathlib import Path

from prong.engine.config import EngineConfig


def cached_snapshots(config: EngineConfig, repo: str, revision: str | None) -> Iterator[Path]:
    """In the order of search. Any of them may lack files."""
    # RunPod lower-cases some of these folders.
    wanted = f"models--{repo.replace('/', '--')}".lower()
    for cache in filter(None, (*config.model_caches, config.download_dir, _default_cache())):
        for folder in _children(Path(cache).expanduser()):
            if folder.name.lower() == wanted:
                yield from _snapshots_at(folder, revision or "main")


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
