"""What the offline pack holds, and when it is used."""

import os
import sys
import tarfile
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks import offline

# What comes with torch and transformers.
THERE = {"huggingface-hub", "jinja2", "numpy", "tokenizers", "torch", "transformers", "triton"}
# The machine must have it too, since the packs are meant to stay small.
THERE |= {"pillow"}


def test_every_dependency_but_the_sdk_is_there_or_packed():
    project = tomllib.loads((offline.ROOT / "pyproject.toml").read_text())["project"]
    needed = {canonicalize_name(Requirement(line).name) for line in project["dependencies"]}
    assert needed - THERE - set(offline.PACKED.values()) == {"runpod"}


@pytest.mark.parametrize(("module", "is_used"), [("only_in_the_pack", True), ("json", False)])
def test_the_pack_is_used_only_where_something_is_missing(tmp_path, monkeypatch, module, is_used):
    (tmp_path / "only_in_the_pack.py").touch()
    with tarfile.open(tmp_path / "site.tar.xz", "w:xz") as archive:
        archive.add(tmp_path / "only_in_the_pack.py", "only_in_the_pack.py")
    monkeypatch.setattr(offline, "SITE_PACK", tmp_path / "site.tar.xz")
    monkeypatch.setattr(offline, "PACKED", {module: module})
    monkeypatch.setattr(offline, "_PYTHON", "{}.{}".format(*sys.version_info))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("PYTHONPATH", "earlier")
    offline.use_site_pack(tmp_path / "site")
    assert bool(offline.find_spec("only_in_the_pack")) == is_used
    assert os.environ["PYTHONPATH"] == (f"{tmp_path}/site:earlier" if is_used else "earlier")
