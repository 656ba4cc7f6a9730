import pytest

from benchmarks import cold_start
from benchmarks.offline import ROOT
from benchmarks.shapes import SHAPES
from benchmarks.synthetic_model import write_model


@pytest.mark.gpu
@pytest.mark.slow
def test_a_start_is_timed_to_its_chats_first_token(tmp_path):
    pytest.importorskip("runpod")
    write_model(SHAPES["tiny"], tmp_path)
    small = {"MODEL_NAME": str(tmp_path), "MAX_NUM_SEQS": "4", "MAX_NUM_BATCHED_TOKENS": "12"}
    worker = cold_start.time_worker(ROOT, cold_start.JOBS["chat"], **small)
    assert worker.ready_line.startswith("is ready on cuda") and "kernels " in worker.ready_line
    assert worker.seconds > float(worker.ready_line.partition("after ")[2].split()[0])
    floor, capability = cold_start.time_floor()
    assert floor.seconds > 0 and capability >= 80
