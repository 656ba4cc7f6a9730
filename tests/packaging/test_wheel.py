"""The wheel, built from the source archive as a release would be."""

import json
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.models import reference_model, write_tiny_model
from tests.support.worker import ROOT, environment

PACKAGES = {"prong": "prong", "engine": "prong/engine", "kernels": "prong/kernels"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    # From a copy: stale files in a checkout's build/ would hide a missing package.
    source = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    # As Git for Windows checks the links out.
    for name in ("engine", "kernels"):
        (source / "prong" / name).unlink()
        (source / "prong" / name).write_text(f"../{name}")
    for name in ("pyproject.toml", "README.md", "handler.py"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True)
    [built] = source.glob("dist/*.whl")
    return built


def test_it_holds_every_source_module_and_nothing_beside_prong(wheel):
    sources = {
        f"{installed}/{path.relative_to(ROOT / name)}"
        for name, installed in PACKAGES.items()
        for path in (ROOT / name).rglob("*.py")
    }
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert {"prong/engine/engine.py", "prong/kernels/launch.py"} <= sources
    assert {name for name in names if name.endswith(".py")} == sources
    assert {name.partition("/")[0] for name in names} == {"prong"}


def test_a_checkout_without_links_runs_a_job(wheel, tiny):
    source, job = wheel.parents[1], json.dumps({"input": {"prompt": "Hi", "max_tokens": 2}})
    settings = environment(PYTHONPATH=source, MODEL_NAME=tiny, DEVICE="cpu", KV_CACHE_TOKENS=1024)
    command = [sys.executable, "-v", "handler.py", "--test_input", job]
    done = subprocess.run(command, cwd=source, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    assert f"{source}/kernels/" in done.stderr
    assert not [name for name in PACKAGES if f"{ROOT / name}/" in done.stderr]


def test_installed_outside_the_checkout_its_command_runs_a_job(wheel, tmp_path):
    site, model = tmp_path / "site", write_tiny_model(tmp_path / "model", eos_ids=[])
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
    subprocess.run([*pip, "--target", site, wheel], check=True)
    job = {"prompt": "Hello there", "temperature": 0, "max_tokens": 6, "return_token_ids": True}
    done = subprocess.run(
        [sys.executable, "-v", site / "bin/prong", "--test_input", json.dumps({"input": job})],
        cwd=tmp_path,
        env=environment(PYTHONPATH=site, MODEL_NAME=model, DEVICE="cpu", KV_CACHE_TOKENS=1024),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    # An editable install would supply whatever the wheel lacks.
    assert f"{site}/prong/kernels/" in done.stderr
    assert not [name for name in PACKAGES if f"{ROOT / name}/" in done.stderr]

    prompt = AutoTokenizer.from_pretrained(model).encode(job["prompt"])
    expected = reference_model(model).generate(torch.tensor([prompt]), max_new_tokens=6)
    [[choice]] = json.loads(done.stdout)["output"]
    assert choice["token_ids"] == expected[0, len(prompt) :].tolist()
