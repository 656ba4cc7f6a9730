"""Writing and reading keys and values in FP8."""

import pytest
import torch

from prong.kernels.attention import Partials, attend
from prong.kernels.attention_tiles import heights_for, tile_rows
from prong.kernels.rotary import rotate_and_cache
from prong.kernels.tables import pack
from tests.kernels.test_attention import SEGMENT, _stamps, plan
from tests.kernels.test_layers import DTYPES, noise


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_sees_each_head_rounded_to_four_bits_of_its_own_size(device, dtype):
    count, heads, kv_heads, head_dim = 70, 4, 2, 80
    qkv = noise(count, heads + 2 * kv_heads, head_dim, dtype=dtype, device=device)
    qkv[::3, -1] *= 1000
    qkv[1::3, -2] /= 100
    qkv[5, heads:] = 0
    tokens, items = plan([(0, 0, count, 0)], heads // kv_heads, 1)
    slots = torch.arange(128, device=device).int().flip(0)[None]
    tokens["slot"] = slots[0, :count].tolist()
    table = torch.from_numpy(pack(tokens, items, [], next(_stamps))).to(device)
    cache = torch.full((2, 128, kv_heads, head_dim), torch.nan).to(device, torch.float8_e4m3fn)
    scales = torch.full(cache.shape[:3], torch.nan, device=device)
    no_turn = torch.eye(2, device=device)[0].repeat_interleave(head_dim // 2).repeat(count, 1)
    rotate_and_cache(qkv, *cache, no_turn, None, None, table, 1e-5, scales)

    held = cache.float() * scales[..., None]
    exact = torch.stack(qkv[:, heads:].float().chunk(2, 1))
    allowed = exact.abs() / 16 + exact.abs().amax(-1, keepdim=True) / 2**17
    assert ((held[:, slots[0, :count]] - exact).abs() <= allowed).all()
    assert scales[:, : 128 - count].isnan().all()

    partials = Partials(*(scales.new_empty(1, heads, width) for width in (head_dim, 2)))
    found, expected = qkv.new_empty(2, count, heads, head_dim)
    attend(found, qkv, *cache, slots, table, partials, 0, SEGMENT, scales)
    for height in heights_for(qkv, cache):
        rows = tile_rows(head_dim, height)
        _, items = plan([(0, 0, count, 0)], heads // kv_heads, 1, rows=rows)
        cut = torch.from_numpy(pack(tokens, items, [], next(_stamps))).to(device)
        attend(expected, qkv, *cache, slots, cut, partials, 0, SEGMENT, scales, height=height)
        assert torch.equal(expected, found), height
    attend(expected, qkv, *held.to(dtype), slots, table, partials, 0, SEGMENT)
    # A GPU may add a tile's keys in another order when they come from bytes.
    tolerance = 0 if device.type == "cpu" else 0.02 * expected.abs().max().item()
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
