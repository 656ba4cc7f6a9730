"""Work beside the steps stays out of their graphs, however many streams a process has taken."""

from concurrent.futures import ThreadPoolExecutor, wait

import torch
from safetensors.torch import save_file

from prong.engine.checkpoint.tensors import Checkpoint, copy_tensors
from prong.engine.device.graphs import capture_cuda_graph
from prong.engine.streams import side_stream


def test_copies_on_side_streams_run_during_a_capture(gpu):
    # Over twice what torch has.
    streams = [side_stream(torch.device(gpu)) for _ in range(70)]
    sent, count = torch.arange(70.0).pin_memory(), torch.zeros(1, device=gpu)
    arrived = torch.full((70,), -1.0, device=gpu)
    count.add_(1)
    torch.cuda.synchronize()

    def copy(at):
        with torch.cuda.stream(streams[at]):
            arrived[at].copy_(sent[at], non_blocking=True)

    def work():
        count.add_(1)
        with ThreadPoolExecutor(1) as pool:
            list(pool.map(copy, range(70)))

    capture_cuda_graph(work)
    torch.cuda.synchronize()
    assert arrived.tolist() == sent.tolist() and count.item() == 1


def test_another_engines_weights_load_without_breaking_a_capture(gpu, tmp_path):
    stored, path = torch.arange(64.0), tmp_path / "model.safetensors"
    save_file({"weight": stored}, path)
    loaded, count = torch.zeros(64, device=gpu), torch.zeros(1, device=gpu)
    count.add_(1)
    loads = []

    def work():
        count.add_(1)
        loads.append(pool.submit(copy_tensors, [(Checkpoint([path]).get("weight"), loaded)]))
        wait(loads, timeout=0.2)

    with ThreadPoolExecutor(1) as pool:
        replay = capture_cuda_graph(work)
    loads[0].result()
    replay()
    assert loaded.tolist() == stored.tolist() and count.item() == 2
