"""Wrong accesses to global memory are caught, and the right ones beside them are not."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

pytestmark = [pytest.mark.gpu, pytest.mark.virtual]

READ, WRITE, ATOMIC = range(3)
PAIRS = list(itertools.product((READ, WRITE, ATOMIC), repeat=2))
HARMLESS = [(READ, READ), (ATOMIC, ATOMIC)]
# Of two programs of 128 threads.
OTHER_WARP, OTHER_PROGRAM = 127, 128
# The order of warps and programs flips at random, so these many launches meet both.
REPEATS = 8


@triton.jit(do_not_specialize=["source", "target"])
def copy_word(x, source, target):
    """The offsets are in bytes."""
    start = x.to(tl.pointer_type(tl.int8))
    tl.store((start + target).to(x.dtype), tl.load((start + source).to(x.dtype)))


def test_the_first_and_last_words_are_in_bounds():
    x = torch.arange(4.0, device="cuda")
    copy_word[(1,)](x, 12, 0)
    assert x.tolist() == [3, 1, 2, 3]


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (16, 0, "outside the storage"),
        (-4, 0, "outside the storage"),
        (0, 16, "outside the storage"),
        (2, 8, "not aligned to 4 bytes"),
        (0, 6, "not aligned to 4 bytes"),
    ],
)
def test_bounds_and_alignment(next_fault, source, target, message):
    copy_word[(1,)](torch.arange(4.0, device="cuda"), source, target)
    printed = next_fault()
    assert message in printed
    assert "copy_word, program (0, 0, 0), test_memory.py:" in printed


@triton.jit
def touch(cell, seen, kind, value, active):
    threads = tl.arange(0, 128)
    place = cell + 0 * threads
    reads = active & (kind == 0)
    tl.store(seen + threads, tl.load(place, reads), reads)
    tl.store(place, value, active & (kind == 1))
    tl.atomic_add(place, value, active & (kind == 2), sem="relaxed")


@triton.jit(do_not_specialize=["first", "second", "first_value", "other", "barrier"])
def two_accesses(cell, seen, first, second, first_value, other, barrier):
    """Thread 0 makes the first access, and thread `other` the second, with the value 2."""
    thread = tl.program_id(0) * 128 + tl.arange(0, 128)
    touch(cell, seen, first, first_value, thread == 0)
    if barrier:
        tl.debug_barrier()
    touch(cell, seen + 128, second, 2, thread == other)


def access_twice(first, second, other, barrier=False, first_value=1, size=1):
    cell, seen = (torch.zeros(each, dtype=torch.int32, device="cuda") for each in (size, 256))
    two_accesses[(2,)](cell, seen, first, second, first_value, other, int(barrier))
    return cell


@pytest.mark.parametrize(("first", "second"), [pair for pair in PAIRS if pair not in HARMLESS])
@pytest.mark.parametrize(
    ("other", "barrier", "who"),
    [(OTHER_WARP, False, "another warp"), (OTHER_PROGRAM, True, "another program")],
)
def test_every_race_is_caught_every_time(next_fault, first, second, other, barrier, who):
    for _ in range(REPEATS):
        access_twice(first, second, other, barrier)
        printed = next_fault()
        assert "a race" in printed
        assert who in printed


def test_a_race_in_a_large_tensor(next_fault):
    access_twice(READ, WRITE, OTHER_WARP, size=9 << 20)
    assert "a race" in next_fault()


def test_a_store_of_the_old_value_races_with_a_change(next_fault):
    for _ in range(REPEATS):
        access_twice(WRITE, WRITE, OTHER_PROGRAM, first_value=0)
        assert "a race" in next_fault()


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_a_barrier_orders_warps(first, second):
    after_first = int(first != READ)
    expected = {READ: after_first, WRITE: 2, ATOMIC: after_first + 2}[second]
    for _ in range(REPEATS):
        assert access_twice(first, second, OTHER_WARP, barrier=True).item() == expected


@pytest.mark.parametrize("other", [OTHER_WARP, OTHER_PROGRAM])
@pytest.mark.parametrize(("kind", "expected"), [(READ, 0), (WRITE, 2), (ATOMIC, 4)])
def test_reads_equal_writes_and_atomics_need_no_order(other, kind, expected):
    for _ in range(REPEATS):
        assert access_twice(kind, kind, other, first_value=2).item() == expected


@triton.jit(do_not_specialize=["writes"])
def early_access(out, x, writes):
    if writes:
        tl.store(out, 0.0)
    value = tl.load(x)
    gdc_wait()
    tl.store(out, value)


@pytest.fixture
def start_early():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("programmatic dependent launch needs sm_90")
    return lambda *args: early_access[(1,)](*args, launch_pdl=True)


def test_a_write_before_the_wait_for_the_kernel_before(start_early, next_fault):
    start_early(torch.ones(1, device="cuda"), torch.ones(1, device="cuda"), 1)
    assert "a write before griddepcontrol.wait" in next_fault()


def test_an_early_read_is_wrong_only_of_what_the_kernel_before_wrote(start_early, next_fault):
    written, weights, out = (torch.arange(4.0, device="cuda") + 5 for _ in range(3))
    copy_word[(1,)](written, 4, 0)
    start_early(out, weights * 2, 0)
    assert out[0].item() == 10

    copy_word[(1,)](written, 8, 0)
    weights.copy_(weights.clone())
    start_early(out, written, 0)
    assert out[0].item() == written[0].item()

    copy_word[(1,)](written, 8, 0)
    start_early(out, written, 0)
    assert "a read, before griddepcontrol.wait" in next_fault()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_fresh_memory_is_nan(dtype):
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        fresh = torch.empty(12 << 20, dtype=torch.uint8, device="cuda")
    assert fresh.cpu().view(dtype).isnan().all()


def test_running_out_of_memory_is_torchs_usual_error_and_harms_nothing():
    kept = torch.ones(4, device="cuda")
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info()
    most = torch.empty(free - (32 << 20), dtype=torch.uint8, device="cuda")
    assert torch.cuda.mem_get_info()[0] <= 32 << 20
    for size in (64 << 20, 1 << 62):
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(size, dtype=torch.uint8, device="cuda")
    assert (kept + 1).tolist() == [2] * 4

    del most
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] == free
