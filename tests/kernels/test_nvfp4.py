"""NVFP4's products, against float64."""

import pytest
import torch

from prong.kernels import nvfp4
from prong.kernels.linear import linear
from prong.kernels.matrix import Matrix, pack_int4
from prong.kernels.tables import TOKEN
from tests.kernels.test_layers import table_of
from tests.support.checkpoints import E4M3, FP4_VALUES
from tests.support.gpu import slow


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16), slow(torch.float32)])
def test_every_code_is_exact_with_every_scale(device, dtype):
    height, depth = 128, 144
    rows, columns = torch.arange(height)[:, None], torch.arange(depth)
    # Each group has every code. Each place in a run meets every scale but zero and NaN.
    codes = (rows + 5 * columns) % 16
    scales = (1 + (rows + 29 * torch.arange(depth // 16)) % 126).byte().view(E4M3)
    matrix = Matrix(
        pack_int4(codes).to(device), "nvfp4", nvfp4.pack_scales(scales).contiguous().to(device), 16,
        padding=112, tensor_scales=torch.tensor([[4.0, 1], [1, 2]], device=device),
    )  # fmt: skip
    x = torch.eye(depth, dtype=dtype, device=device)
    out = x.new_zeros(depth, height)
    linear(out, x, matrix, None, table_of(TOKEN, depth, device))
    exact = FP4_VALUES[codes] * scales.double().repeat_interleave(16, 1)
    assert torch.equal(out.T.double().cpu(), exact * torch.where(rows < 64, 4, 0.5))
