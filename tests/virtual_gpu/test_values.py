"""Right kernels give right answers, and instructions that the machine lacks are refused."""

import pytest
import torch
import triton
import triton.language as tl

pytestmark = [pytest.mark.gpu, pytest.mark.virtual]

E4M3 = torch.float8_e4m3fn


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def needs_fp8():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 needs sm_89")


@triton.jit
def product(
    out, a, b, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TRANSPOSED: tl.constexpr
):
    rows, columns = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, depth, K):
        steps = start + tl.arange(0, K)
        down = steps[:, None]
        right = b + (down * N + columns if TRANSPOSED else columns * depth + down)
        total = tl.dot(tl.load(a + rows * depth + steps[None, :]), tl.load(right), total)
    tl.store(out + rows * N + columns, total)


def multiplied(a, b, step, transposed=False, kernel=product):
    out = torch.empty(len(a), len(b), device="cuda")
    stored = b.T.contiguous() if transposed else b
    kernel[(1,)](out, a.cuda(), stored.cuda(), a.shape[1], len(a), len(b), step, transposed)
    return out.cpu()


@pytest.mark.parametrize(
    ("dtype", "rows", "columns", "step", "transposed", "tolerance"),
    [
        (torch.bfloat16, 16, 32, 64, False, 2e-4),
        (torch.bfloat16, 64, 32, 32, False, 2e-4),
        (torch.bfloat16, 64, 128, 64, True, 2e-4),
        (torch.float16, 16, 32, 64, True, 2e-4),
        (torch.float16, 64, 16, 16, False, 2e-4),
        (torch.float16, 64, 32, 32, True, 2e-4),
        (torch.float32, 64, 16, 16, False, 0.1),  # As TF32.
        (E4M3, 64, 16, 64, False, 0.05),
    ],
)
def test_products(dtype, rows, columns, step, transposed, tolerance):
    if dtype == E4M3:
        needs_fp8()
    a, b = noise(rows, 256).to(dtype), noise(columns, 256, seed=1).to(dtype)
    found = multiplied(a, b, step, transposed).double()
    torch.testing.assert_close(found, a.double() @ b.double().T, atol=tolerance, rtol=0)


def test_bits_follow_the_order_of_k_and_not_the_tile():
    a, b = noise(64, 512).bfloat16(), noise(32, 512, seed=1).bfloat16()
    whole = multiplied(a, b, 32)
    assert torch.equal(multiplied(a[:16], b, 64), whole[:16])
    halves = [multiplied(a[:, part], b[:, part], 32) for part in (slice(256), slice(256, 512))]
    assert not torch.equal(sum(halves), whole)


def test_a_copy_that_is_not_waited_for_is_nan(edited):
    hasty = edited(product, "cp.async.wait_group", "nanosleep.u32")
    a, b = noise(16, 256).bfloat16(), noise(32, 256).bfloat16()
    assert multiplied(a, b, 64, kernel=hasty).isnan().all()


@triton.jit
def convert(out, x):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + at, tl.load(x + at).to(out.dtype.element_ty))


def converted(x, dtype):
    out = torch.empty(len(x), dtype=dtype, device="cuda")
    convert[(len(x) // 256,)](out, x.cuda())
    return out.cpu()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, E4M3])
def test_every_code_of_a_format_and_every_tie_between_two(dtype):
    if dtype == E4M3:
        needs_fp8()
    # For sm_89, Triton rounds a float32 to FP8 twice, by way of a half.
    integers, wide = (torch.int8, torch.half) if dtype == E4M3 else (torch.int16, torch.float32)
    codes = torch.arange(256**integers.itemsize).to(integers).view(dtype)
    exactly = {"atol": 0, "rtol": 0, "equal_nan": True}
    values = codes.to(wide)
    torch.testing.assert_close(converted(codes, wide), values, **exactly)

    ties = values / 2 + values.roll(1) / 2
    near = torch.cat([values, ties, ties.nextafter(values), ties.nextafter(values.roll(1))])
    torch.testing.assert_close(converted(near, dtype).float(), near.to(dtype).float(), **exactly)


@triton.jit
def integer_formulas(out, x, y):
    at = tl.arange(0, 256)
    a, b = tl.load(x + at), tl.load(y + at)
    results = a // b, a % b, a * b, a >> (b & 31), a << (b & 31), tl.minimum(a, b), tl.cumsum(a, 0)
    for row in tl.static_range(len(results)):
        tl.store(out + row * 256 + at, results[row])
    tl.store(out + 7 * 256 + at, tl.max(a) + tl.sum(b))


def test_integers_scans_and_reductions():
    generator = torch.Generator().manual_seed(0)
    a = torch.randint(-(2**31), 2**31, (256,), generator=generator)
    b = torch.randint(-500, 500, (256,), generator=generator) | 1
    out = torch.empty(8, 256, dtype=torch.int32, device="cuda")
    integer_formulas[(1,)](out, a.int().cuda(), b.int().cuda())
    exact = [
        *(a.div(b, rounding_mode="trunc"), a.fmod(b), a * b, a >> (b & 31), a << (b & 31)),
        *(a.minimum(b), a.cumsum(0), (a.max() + b.sum()).expand(256)),
    ]
    assert torch.equal(out.cpu(), torch.stack(exact).int())


@triton.jit
def softmax(out, x):
    at = tl.arange(0, 128)
    values = tl.load(x + at)
    weights = tl.exp(values - tl.max(values))
    tl.store(out + at, weights / tl.sum(weights))


def run_softmax(kernel):
    out = torch.empty(128, device="cuda")
    kernel[(1,)](out, noise(128).cuda())
    return out.cpu()


def test_floats_across_warps():
    torch.testing.assert_close(run_softmax(softmax), noise(128).double().softmax(0).float())


def test_a_missing_barrier_in_shared_memory_gives_wrong_values_in_either_order(edited):
    hasty = edited(softmax, "bar.sync", "nanosleep.u32")
    for _ in range(8):
        assert not torch.allclose(run_softmax(hasty), noise(128).softmax(0), rtol=0.01)


@pytest.mark.parametrize(("base", "message"), [("0", "outside the"), ("1025", "not aligned")])
def test_a_wrong_address_in_shared_memory(edited, next_fault, base, message):
    x = torch.zeros(128, device="cuda")
    edited(softmax, ", global_smem;", f", {base};")[(1,)](x, x)
    printed = next_fault()
    assert message in printed
    assert "shared memory" in printed


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("ex2.approx.f32", "ex3.approx.f32", "ex3.approx.f32"),
        ("div.full.f32", "div.rz.f32", "div.rz.f32"),
        ("%tid.x", "%clock", "the operand %clock"),
    ],
)
def test_what_the_machine_lacks_is_named_and_never_run(edited, old, new, named):
    strange = edited(softmax, old, new)
    with pytest.raises(NotImplementedError, match=f"the virtual GPU lacks {named}"):
        run_softmax(strange)
    with pytest.raises(RuntimeError, match="kernel image is invalid"):
        run_softmax(strange)
