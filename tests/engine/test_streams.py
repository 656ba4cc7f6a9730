"""Work beside the steps stays out of their graphs, however many streams a process has taken."""

from concurrent.futures import ThreadPoolExecutor

import torch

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
