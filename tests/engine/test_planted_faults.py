"""The quick GPU tests, which CI runs, fail on a copy of the product with a fault planted in it."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.worker import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.virtual, pytest.mark.slow]

# A file, its sound text, the faulty one, a test that must notice, and what that test says.
FAULTS = {
    "the order of a matmul's sum": (
        "kernels/matrix.py",
        "start = done + run * STEP\n",
        "start = (tl.cdiv(depth, DEPTH) - 1) * DEPTH - done if SWAPPED else done\n",
        "tests/kernels/test_tiles.py -k plain",
        "Left contains",
    ),
    "the order of attention's sum": (
        "kernels/attention.py",
        "state = partial * heads + head",
        "state = (2 * end - tl.minimum(seen, partials) - 1 - partial) * heads + head",
        "tests/kernels/test_attention.py -k bits",
        "torch.equal",
    ),
    "a missing barrier after a write": (
        "kernels/penalties.py",
        "        tl.debug_barrier()\n        pairs",
        "        pairs",
        "tests/kernels/test_sampling.py -k penalties",
        "a race",
    ),
    "a missing barrier after a read": (
        "kernels/follow_beams.py",
        "        tl.debug_barrier()\n",
        "",
        "tests/kernels/test_sampling.py -k widest",
        "a race",
    ),
    "a missing wait for a step's results": (
        "engine/sampling/sampler.py",
        "        self.fence.wait()\n",
        "",
        "tests/kernels/test_sampling.py -k greedy",
        "1 failed",
    ),
    "a missing wait for a staging buffer": (
        "engine/checkpoint/tensors.py",
        "self._wait()  # The next read overwrites the buffer.",
        "pass",
        "tests/engine/models/test_weights.py -k shards",
        "not equal",
    ),
}
if os.environ.get("VGPU_ARCH") in ("90", "120"):
    FAULTS["a missing wait for the kernel before"] = (
        "kernels/launch.py",
        "        gdc_wait()\n",
        "        pass\n",
        "tests/kernels/test_layers.py -k soft_cap",
        "griddepcontrol.wait",
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_quick_set(tmp_path, fault):
    path, sound, faulty, tests, complaint = FAULTS[fault]
    for folder in ("prong", "engine", "kernels", "builder", "benchmarks", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    source = (tmp_path / path).read_text()
    assert source.count(sound) == 1
    (tmp_path / path).write_text(source.replace(sound, faulty))
    command = [sys.executable, "-m", "pytest", "-xq", "-m", "gpu", *tests.split()]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 1 and complaint in run.stdout, run.stdout[-3000:] + run.stderr[-1000:]
