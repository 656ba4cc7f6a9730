"""A contract that cannot see a package passes in silence, so each is shown a violation."""

import os
import re
import shutil
import subprocess
import sys
import tomllib

from tests.support.worker import ROOT

# By contract: the file that breaks it, and what that file imports.
PLANTED = {
    "The package imports nothing that sits on top of it": ("kernels/tiles.py", "handler"),
    "The engine imports the kernels, never the front": (
        "engine/output_stream.py",
        "prong.jobs.limits",
    ),
    "The kernels import neither the engine nor the front": (
        "kernels/norm.py",
        "prong.engine.errors",
    ),
    "The front reaches the kernels only through the engine": (
        "prong/cli.py",
        "prong.kernels.tiles",
    ),
    "The front's layers": ("prong/jobs/job.py", "prong.service.payload"),
    "Only the table of routes knows Anthropic's": ("prong/llm.py", "prong.anthropic.errors"),
    "The engine's layers": ("engine/models/layers/rope.py", "prong.engine.scheduling.pages"),
    "The models' layers": ("engine/models/config/rope.py", "prong.engine.models.decoder"),
    "Scheduling, search, text and constraints know no tensors": ("engine/plan.py", "torch"),
    "pydantic stays in the front": ("kernels/gumbel_sample.py", "pydantic"),
    "triton has one home": ("engine/loading.py", "triton"),
    "transformers has one home for text, and one for models": ("kernels/embed.py", "transformers"),
    "runpod has one home": ("prong/worker/local.py", "runpod"),
    "huggingface_hub has one home": ("engine/loading.py", "huggingface_hub"),
    "llguidance has one home": ("engine/preparation.py", "llguidance"),
}
LINT = "from importlinter.cli import lint_imports_command as lint; lint()"


def test_every_contract_catches_its_violation(tmp_path):
    for name in ("prong", "engine", "kernels"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for path, module in PLANTED.values():
        with (tmp_path / path).open("a") as file:
            file.write(f"import {module}\n")
    report = subprocess.run(
        [sys.executable, "-c", LINT],
        cwd=tmp_path,
        env=os.environ | {"COLUMNS": "200"},
        capture_output=True,
        text=True,
    ).stdout

    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    assert {contract["name"] for contract in settings["contracts"]} == set(PLANTED)
    _, *parts = re.split(r"^(.+)\n-+\n", report.partition("Broken contracts")[2], flags=re.M)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    for contract, (path, module) in PLANTED.items():
        importer = path.removesuffix(".py").replace("/", ".")
        assert f"{importer} -> {module} " in sections[contract], report
