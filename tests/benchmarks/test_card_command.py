"""The real command, from start to end."""

import subprocess
import sys

import pytest

from benchmarks.card.options import STAGES
from prong.kernels import tiles
from tests.support.worker import ROOT, environment

ONE_TEST = "tests/kernels/test_layers.py::test_a_tall_product_covers_every_band"


@pytest.mark.gpu
@pytest.mark.slow
def test_the_rehearsal_runs_every_stage_to_its_end(tmp_path):
    shipped = tiles.TABLE.read_text()
    command = [sys.executable, "-m", "benchmarks.card", "tiny", "--minutes=inf"]
    done = subprocess.run(
        [
            *command,
            f"--work={tmp_path}",
            f"--vllm={ROOT}/tests/benchmarks/stand_in",
            "--",
            ONE_TEST,
        ],
        env=environment(KV_CACHE_TOKENS=4096, MAX_NUM_SEQS=16, MAX_NUM_BATCHED_TOKENS=16),
        cwd=ROOT,
    )
    page = (tmp_path / "tiny/report.md").read_text()
    assert done.returncode == 0, page
    for stage in set(STAGES) - {"memcheck", "racecheck"}:
        assert f"| {stage} | passed |" in page
    assert "| `_linear` |" in page
    assert "| plain gated, 16 x 128 | 2 | 0 |" in page
    assert str(tmp_path) not in page
    assert tiles.TABLE.read_text() == shipped
