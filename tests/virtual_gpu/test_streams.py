"""Streams run as late as CUDA allows, captures keep its rules, and faults fail the next wait."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

from prong.engine.device.graphs import capture_cuda_graph
from tests.virtual_gpu import is_virtual
from tests.virtual_gpu.meter import counts, skip_kernels

pytestmark = [pytest.mark.gpu, pytest.mark.virtual]


@triton.jit
def double(x):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(x + at, 2 * tl.load(x + at))


@pytest.fixture
def ones():
    """With `double` loaded, which a capture may not do."""
    x = torch.full((128,), 0.5, device="cuda")
    double[(1,)](x)
    torch.cuda.synchronize()
    return x


def test_a_missing_wait_gives_stale_data(ones):
    target = torch.zeros(128).pin_memory()
    target.copy_(ones, non_blocking=True)
    copied = torch.cuda.current_stream().record_event()
    assert (target.sum(), copied.query()) == (0, False)
    copied.synchronize()
    assert (target.sum(), copied.query()) == (128, True)


@pytest.mark.parametrize(("waits", "expected"), [(False, 1), (True, 2)])
def test_a_stream_sees_anothers_work_only_after_a_wait(ones, waits, expected):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        double[(1,)](ones)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    assert ones[0].item() == expected
    side.synchronize()


@pytest.mark.parametrize(("pinned", "expected"), [(True, 2), (False, 1)])
def test_a_pinned_buffer_that_is_reused_too_soon_sends_the_later_data(pinned, expected):
    source = torch.ones(4, pin_memory=pinned)
    uploaded = source.to("cuda", non_blocking=True)
    source.numpy()[:] = 2
    assert uploaded.tolist() == [expected] * 4


def test_device_memory_that_is_freed_too_soon_is_overwritten(ones):
    side, source = torch.cuda.Stream(), ones.clone()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        total = source.sum()
    address = source.data_ptr()
    del source
    reused = torch.zeros_like(ones)
    assert (reused.data_ptr(), reused[0].item()) == (address, 0)
    side.synchronize()
    assert total.item() == 0


def test_a_graph_runs_at_each_replay_and_not_before(ones):
    replay = capture_cuda_graph(lambda: (double[(1,)](ones), ones.add_(1)))
    assert ones[0].item() == 1
    replay()
    replay()
    assert ones.tolist() == [7] * 128


FORBIDDEN = {
    "a read": lambda x: x[0].item(),
    "a wait for the stream": lambda x: torch.cuda.current_stream().synchronize(),
    "a wait for the device": lambda x: torch.cuda.synchronize(),
    "a query": lambda x: torch.cuda.default_stream().record_event().query(),
    "a kernel's first launch": lambda x: triton.jit(double.fn)[(1,)](x),
}


@pytest.mark.parametrize("name", FORBIDDEN)
def test_a_forbidden_call_breaks_its_capture_and_no_later_one(ones, name):
    def work():
        double[(1,)](ones)
        with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
            FORBIDDEN[name](ones)
        for launch in (lambda: double[(1,)](ones), ones.zero_, ones.neg_):
            with pytest.raises(RuntimeError, match="previous error during capture"):
                launch()

    with pytest.raises(RuntimeError, match="previous error during capture"):
        capture_cuda_graph(work)
    capture_cuda_graph(lambda: double[(1,)](ones))()
    assert ones.tolist() == [2] * 128


@pytest.mark.parametrize(("mode", "breaks"), [("thread_local", False), ("global", True)])
def test_only_a_global_capture_binds_other_threads(ones, mode, breaks):
    graph, event = torch.cuda.CUDAGraph(), torch.cuda.current_stream().record_event()
    with torch.cuda.stream(torch.cuda.Stream()), ThreadPoolExecutor(1) as other:
        graph.capture_begin(capture_error_mode=mode)
        double[(1,)](ones)
        assert (other.submit(event.synchronize).exception() is not None) == breaks
        if breaks:
            with pytest.raises(RuntimeError, match="previous error during capture"):
                graph.capture_end()
        else:
            graph.capture_end()


def test_work_on_another_stream_escapes_a_capture(ones, next_fault):
    def work():
        double[(1,)](ones)
        with torch.cuda.stream(torch.cuda.default_stream()):
            double[(1,)](ones)

    capture_cuda_graph(work)
    assert "work escapes a capture" in next_fault()


def test_a_bad_index_in_torch_fails_the_next_wait_only(ones, next_fault):
    ones[torch.tensor([128], device="cuda")]
    assert "index 128 is out of bounds" in next_fault()
    assert ones.sum().item() == 128


def test_torchs_operations_have_their_values_in_any_thread():
    x = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))

    def compute(x):
        return (x @ x.T).softmax(1).sort().values[x > 0].cpu()

    with ThreadPoolExecutor(1) as other:
        assert torch.equal(other.submit(compute, x.cuda()).result(), compute(x))
    with pytest.raises(RuntimeError, match="same device"):
        x @ x.cuda()


def work_of(name, launch):
    torch.cuda.synchronize()
    before = counts()[name]
    launch()
    torch.cuda.synchronize()
    return counts()[name] - before


def test_counts_of_programs_instructions_and_bytes(ones):
    x = ones.repeat(3)
    work = work_of("double", lambda: (double[(3,)](x), double[(1,)](x)))
    # The kernel has no branch, so each of its four warps runs each statement once.
    text = double[(1,)](x).asm["ptx"]
    lines = [line.strip() for line in text[text.index("\n{") :].splitlines()]
    length = sum(line.endswith(";") and not line.startswith(".") for line in lines)
    traffic = {"read": 4 * 128 * 4, "written": 4 * 128 * 4}
    steps = {"steps": 4 * 4 * length, "longest": 2 * length}
    assert work == {"launches": 2, "programs": 4, **steps, **traffic}


@triton.jit
def square(out, x):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + at, tl.dot(tl.load(x + at), tl.load(x + at)))


def test_the_count_of_flops():
    out, x = torch.empty(64, 64, device="cuda"), torch.ones(64, 64, device="cuda").half()
    square[(1,)](out, x)
    assert work_of("square", lambda: square[(1,)](out, x))["flops"] == 2 * 64**3
    assert (out == 64).all()


def test_skipped_kernels_change_and_count_nothing(ones):
    skip_kernels(True)
    try:
        assert not work_of("double", lambda: double[(1,)](ones))
    finally:
        skip_kernels(False)
    assert ones.tolist() == [1] * 128


def test_a_child_process_has_the_same_gpu():
    code = (
        "import torch, tests.virtual_gpu as gpu;"
        "print(gpu.is_virtual(), torch.cuda.get_device_capability(), torch.ones(3).cuda().sum())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert is_virtual()
    assert printed == f"True {torch.cuda.get_device_capability()} tensor(3.)\n"
