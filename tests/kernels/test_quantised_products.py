"""Products with quantised matrices, against float64."""

import pytest
import torch

from prong.kernels import nvfp4, operands
from prong.kernels.linear import linear
from prong.kernels.matrix import Matrix, pack_int4
from prong.kernels.norm import rms_norm
from prong.kernels.operands import Staging
from prong.kernels.tables import TOKEN
from tests.kernels.test_layers import DTYPES, UNTOUCHED, noise, table_of
from tests.support.checkpoints import E4M3, FP4_VALUES

# Kind, depth, columns that share a scale, and whether they are reordered.
CASES = {
    "fp8_channels": ("fp8", 272, 272, False),
    "fp8_blocks": ("fp8", 272, 128, False),
    "int4_128": ("int4", 384, 128, False),
    "int4_32": ("int4", 288, 32, False),
    "int4_channels": ("int4", 288, 288, False),
    "int4_reordered": ("int4", 320, 64, True),
    "nvfp4": ("nvfp4", 272, 16, False),
}


def random_matrix(kind, depth, group, reordered, height, dtype, device):
    """With the float64 weights that it stands for."""
    generator = torch.Generator().manual_seed(depth)
    of_column = torch.arange(depth) // group
    scales = 0.5 + torch.rand(of_column[-1] + 1, height, generator=generator)
    if kind == "fp8":
        codes = torch.randint(256, (height, depth), generator=generator).byte()
        codes[codes & 127 == 127] = 0
        scales = scales[:, : height // 2].contiguous() / 2048
        exact = codes.view(E4M3).double() * scales.repeat_interleave(2, 1)[of_column].T
        return Matrix(codes.to(device), kind, scales.to(device), group), exact.to(device)
    codes = torch.randint(16, (height, depth), generator=generator)
    if kind == "nvfp4":
        # Each pair of rows has a multiplier and a divisor of its own.
        whole = (0.5 + torch.rand(height // 2, 2, generator=generator)) * torch.tensor([1, 2**14])
        scales = (scales.T * 200).to(E4M3)
        factors = (whole[:, :1].double() / whole[:, 1:]).repeat_interleave(2, 0)
        exact = FP4_VALUES[codes] * scales.double()[:, of_column] * factors
        matrix = Matrix(
            pack_int4(codes).to(device), kind, nvfp4.pack_scales(scales).contiguous().to(device),
            group, padding=-depth % 128, tensor_scales=whole.to(device),
        )  # fmt: skip
        return matrix, exact.to(device)
    scales, zeros = (scales / 128).to(dtype), torch.randint(17, scales.shape, generator=generator)
    exact = ((codes - zeros[of_column].T) * scales[of_column].T).double()
    order = torch.randperm(depth, generator=generator).int().to(device) if reordered else None
    pairs = torch.stack([scales, zeros.to(dtype)], 2).to(device)
    exact = exact.to(device)
    if reordered:
        exact[:, order] = exact.clone()
    return Matrix(pack_int4(codes).to(device), kind, pairs, group, order), exact


def staging_for(x):
    values = torch.full((x.nbytes,), 255, dtype=torch.uint8, device=x.device)
    return Staging(values, torch.full((len(x),), torch.nan, device=x.device))


def rounded_to_fp8(x):
    scales = x.float().abs().amax(1, keepdim=True).cpu() / 448
    return ((x.float().cpu() / scales).to(E4M3).double() * scales).to(x.device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("bucket", "count", "gated"), [(16, 3, True), (64, 17, False)])
def test_product(device, dtype, case, bucket, count, gated):
    width = 18
    matrix, weights = random_matrix(*CASES[case], width * (1 + gated), dtype, device)
    x = noise(bucket, matrix.in_features, dtype=dtype, device=device)
    x[1] /= 1000
    x[count:] = torch.nan
    out = torch.full((bucket, width), UNTOUCHED, dtype=dtype, device=device)
    staging = staging_for(x)
    linear(out, x, matrix, None, table_of(TOKEN, count, device), gated, staging=staging)

    in_fp8 = not staging.scales[0].isnan()
    exact = (rounded_to_fp8(x[:count]) if in_fp8 else x[:count].double()) @ weights.T
    if gated:
        exact = torch.nn.functional.silu(exact[:, :width]) * exact[:, width:]
    # FP8 tensor cores keep about 13 bits of a sum.
    tolerance = max(6 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(out[:count].double(), exact, atol=tolerance, rtol=tolerance)
    assert (out[count:] == UNTOUCHED).all()


def test_inputs_are_rounded_by_token_from_sm_89_on(gpu):
    # Every float16 that FP8 can hold, then the same at another scale, then zeros.
    every = torch.arange(0x5F01, dtype=torch.int16).view(torch.float16)
    every = torch.cat([every, -every[:-2]])
    x = torch.stack([every, every / 7, every * 0]).to(gpu)
    matrix, _ = random_matrix("fp8", x.shape[1], x.shape[1], False, 2, x.dtype, gpu)
    staging = staging_for(x)
    _, form = operands.operands(x, matrix, table_of(TOKEN, 3, gpu), staging)
    assert form == ("fp8" if torch.cuda.get_device_capability() >= (8, 9) else "fp8_weights")
    if form == "fp8":
        codes = staging.values[: x.numel()].view(E4M3).view(x.shape)
        found = codes.double() * staging.scales[:, None]
        assert torch.equal(found[:2], rounded_to_fp8(x[:2])) and not found[2].any()


def test_inputs_that_their_norm_rounds_give_the_same_product(gpu):
    hidden, scale = (
        noise(*shape, dtype=torch.bfloat16, device=gpu) for shape in [(16, 272), (272,)]
    )
    matrix, _ = random_matrix(*CASES["fp8_channels"], 80, hidden.dtype, gpu)
    table, products = table_of(TOKEN, 5, gpu), torch.zeros(2, 16, 80, device=gpu)
    filled = operands.filled_by_norm(staging_for(hidden), hidden, matrix)
    assert (filled is not None) == operands.multiplies_in_fp8(hidden.dtype)
    for product, staging in zip(products, (filled, None), strict=True):
        normed = torch.full_like(hidden, torch.nan)
        rms_norm(normed, hidden, scale, table, 1e-5, staging=staging)
        linear(product, normed, matrix, None, table, staging=staging or staging_for(hidden))
    assert torch.equal(*products) and products[:, :5].all()


@pytest.mark.parametrize("rounds", [False, True])
def test_fp8_blocks_may_have_scales_of_any_size_and_of_zero(device, rounds):
    x = noise(16, 640, dtype=torch.bfloat16, device=device)
    matrix, _ = random_matrix("fp8", 640, 128, False, 80, x.dtype, device)
    matrix.scales.mul_(torch.tensor([1e3, 0, 1e-30, 1, 0], device=device)[:, None])
    out = torch.zeros(16, 80, dtype=x.dtype, device=device)
    linear(
        out,
        x,
        matrix,
        None,
        table_of(TOKEN, 16, device),
        staging=staging_for(x) if rounds else None,
    )
    exact = x.double() @ matrix.dequantised(torch.float64).T
    assert (out - exact).norm() < (0.04 if rounds else 0.01) * exact.norm()
