"""benchmarks.counts meters one step, of the product that it is asked for."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch

from benchmarks.counts import commits
from benchmarks.counts.steps import decode_step, of_modules, total
from benchmarks.shapes import SHAPES
from benchmarks.synthetic_model import write_model
from prong.kernels.embed import _embed
from prong.kernels.truncate import _truncate
from tests.support.worker import ROOT
from tests.virtual_gpu import meter

EMBED, TRUNCATE = _embed.__name__, _truncate.__name__


class MeteredLLM:
    """Reads 1,000 bytes for a new prompt, 100 for any job, and 7 for each token."""

    def __init__(self):
        self.read, self.jobs = 0, 0

    def generate(self, prompt, max_tokens, **fields):
        self.read += 1000 * (not self.jobs) + 100 + 7 * max_tokens
        self.jobs += 1

    def counts(self):
        return {EMBED: Counter(read=self.read), TRUNCATE: Counter(read=self.jobs)}


def test_a_step_leaves_out_the_prompt_and_the_job(monkeypatch):
    llm = MeteredLLM()
    monkeypatch.setattr(meter, "counts", llm.counts)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    step = decode_step(llm)
    assert total(step, "read") == total(of_modules(step, "embed"), "read") == 7
    with pytest.raises(LookupError, match="truncate"):
        of_modules(step, "truncate")


def test_only_a_commits_product_is_exported(tmp_path, monkeypatch):
    repository, folder = tmp_path / "repository", tmp_path / "export"
    for name in ("prong", "engine", "kernels", "tests"):
        (repository / name).mkdir(parents=True)
        (repository / name / "a.py").write_text("committed")
    git = ["git", "-C", repository, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for arguments in ("init -q", "add .", "commit -qm first"):
        subprocess.run([*git, *arguments.split()], check=True)
    (repository / "kernels/a.py").write_text("edited")
    monkeypatch.setattr(commits, "ROOT", repository)
    folder.mkdir()
    commits.export("HEAD", folder)
    found = {path.parent.name: path.read_text() for path in folder.glob("*/a.py")}
    assert found == dict.fromkeys(["prong", "engine", "kernels"], "committed")
    with pytest.raises(SystemExit, match="could not export no-such-commit"):
        commits.export("no-such-commit", folder)


@pytest.mark.gpu
@pytest.mark.virtual
@pytest.mark.slow
def test_the_command_counts_a_commit():
    arguments = [sys.executable, "-m", "benchmarks.counts", "HEAD", "--only", "forks"]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    group, times, *_ = done.stdout.split()
    assert group == "forks" and 1 <= float(times) <= 64


def test_the_hosts_cost_is_printed_for_each_case(tmp_path):
    write_model(replace(SHAPES["tiny"], layers=1), tmp_path)
    options = ["--via=handler", "--only", "plain_256", "beam", "--scale=0.03", "--repeats=1"]
    arguments = [sys.executable, "-m", "benchmarks.counts.host", "--tokenizer", tmp_path, *options]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines()[1:]]
    assert [row[:2] for row in rows] == [["handler", "plain_256"], ["handler", "beam"]]
    assert all(float(cost) > 0 for _, _, cost in rows)
