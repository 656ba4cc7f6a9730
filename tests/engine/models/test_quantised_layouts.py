"""The tests' own packers, against words that each quantiser packed from the same numbers:
AutoAWQ 0.2.9, AutoGPTQ 0.7.1, GPTQModel 7.7.0 and compressed-tensors 0.21.0."""

from functools import partial

import pytest
import torch

from tests.support.checkpoints import pack_awq, pack_compressed, pack_gptq

# The top left 2 x 2 of each tensor.
PACKED = {
    "awq": (
        pack_awq,
        {
            "qweight": [0x39F5E4A0, 0xB17D6C28, 0x8D3838D3, 0x38D3D38D],
            "qzeros": [0x5678DEF1, 0x12349ABC, 0x9ABC2345, 0x5678DEF1],
        },
    ),
    "gptq": (
        pack_gptq,
        {
            "qweight": [0x52FC9630, 0xC952FB85, 0xDA741EB8, 0x730D963F],
            "qzeros": [0x4C5D6E70, 0x08192A3B, 0x8192A3B4, 0x4C5D6E70],
        },
    ),
    "gptq_v2": (
        partial(pack_gptq, version=2),
        {"qzeros": [0x5D6E7F81, 0x192A3B4C, 0x92A3B4C5, 0x5D6E7F81]},
    ),
    "compressed-tensors": (
        pack_compressed,
        {
            "weight_packed": [0x52FC9630, 0xDA741EB8, 0xC952FB85, 0x730D963F],
            "weight_zero_point": [0x5D6E7F81, 0x92A3B4C5, 0x192A3B4C, 0x5D6E7F81],
        },
    ),
}


@pytest.mark.parametrize("library", PACKED)
def test_a_packer_agrees_with_its_library(library):
    rows, columns = torch.arange(32)[:, None], torch.arange(64)
    codes = (5 * rows + 3 * columns + rows * columns // 3) % 16
    zeros = 1 + (7 * rows + 4 * torch.arange(2)) % 15
    pack, expected = PACKED[library]
    tensors = pack(codes, torch.ones(32, 2), zeros, columns // 32)
    for name, words in expected.items():
        assert [word % 2**32 for word in tensors[name][:2, :2].flatten().tolist()] == words
