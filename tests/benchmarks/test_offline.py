"""Unpacking the offline pack."""

import os
import sys
import tarfile

import pytest

from benchmarks import offline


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
