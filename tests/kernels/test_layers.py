"""The decoder's kernels and their twins, against float64."""

import numpy as np
import pytest
import torch

from prong.kernels.activation import GELU, SILU
from prong.kernels.embed import embed
from prong.kernels.layer_inputs import gate_layer_input
from prong.kernels.linear import linear
from prong.kernels.matrix import Matrix
from prong.kernels.norm import add_normed, rms_norm
from prong.kernels.rotary import Rotation, rotate_and_cache
from prong.kernels.soft_cap import soft_cap
from prong.kernels.tables import DRAW, ITEM, TOKEN, pack
from tests.support.gpu import slow

DTYPES = [slow(torch.float32), slow(torch.float16), torch.bfloat16]
UNTOUCHED = 7.0


def table_of(layout, count, device, **columns):
    records = np.zeros(count, layout)
    for name, values in columns.items():
        records[name] = values
    return torch.from_numpy(pack(records, np.zeros(0, ITEM), [])).to(device)


def noise(*shape, dtype, device, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def assert_close(found, exact):
    tolerance = max(3 * torch.finfo(found.dtype).eps, 1e-5)
    torch.testing.assert_close(found.double(), exact, atol=tolerance, rtol=tolerance)


def gelu(values):
    return torch.nn.functional.gelu(values.double(), approximate="tanh")


def rms(values, scale):
    values = values.double()
    return values / (values.square().mean(-1, keepdim=True) + 1e-5).sqrt() * scale.double()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["plain", "biased", "gated", "gelu", "residual"])
@pytest.mark.parametrize(("bucket", "count"), [(16, 1), (32, 19), (256, 131)])
def test_linear(device, dtype, kind, bucket, count):
    width, depth, gated = 70, 272, kind in ("gated", "gelu")
    x = noise(bucket, depth, dtype=dtype, device=device)
    x[count:] = torch.nan
    weight = noise(width * (1 + gated), depth, dtype=dtype, device=device) / 16
    bias = None if kind == "plain" else noise(len(weight), dtype=dtype, device=device)
    out = torch.full((bucket, width), UNTOUCHED, dtype=dtype, device=device)
    table, activation = table_of(TOKEN, count, device), GELU if kind == "gelu" else SILU
    linear(out, x, Matrix(weight), bias, table, gated, kind == "residual", activation=activation)

    exact = x[:count].double() @ weight.double().T + (0 if bias is None else bias.double())
    if gated:
        exact = (gelu if kind == "gelu" else torch.nn.functional.silu)(exact[:, :width]) * exact[
            :, width:
        ]
    assert_close(out[:count], exact + UNTOUCHED * (kind == "residual"))
    assert (out[count:] == UNTOUCHED).all()


@pytest.mark.parametrize("residual", [False, True])
def test_a_gain_multiplies_the_product_and_its_bias_alone(device, residual):
    options = {"dtype": torch.bfloat16, "device": device}
    x, weight, bias = (noise(*shape, **options) / 4 for shape in [(16, 272), (70, 272), (70,)])
    out = torch.full((16, 70), UNTOUCHED, **options)
    linear(out, x, Matrix(weight), bias, table_of(TOKEN, 16, device), residual=residual, gain=0.263)
    exact = 0.263 * (x.double() @ weight.double().T + bias.double())
    assert_close(out, exact + UNTOUCHED * residual)


def test_a_tall_product_covers_every_band(gpu):
    options = {"dtype": torch.float32, "device": gpu}
    x, weight = noise(1024, 16, **options), noise(130, 16, **options)
    out = torch.zeros(1024, 130, **options)
    linear(out, x, Matrix(weight), None, table_of(TOKEN, 700, gpu))
    assert_close(out[:700], x[:700].double() @ weight.double().T)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("drawn", [False, True])
def test_rms_norm(device, dtype, drawn):
    hidden, scale = (noise(*shape, dtype=dtype, device=device) for shape in [(6, 1100), (1100,)])
    out = torch.full_like(hidden[:4], UNTOUCHED)
    rms_norm(out, hidden, scale, table_of(DRAW, 3, device, hidden=[5, 0, 5]), 1e-5, drawn)
    assert_close(out[:3], rms(hidden[[5, 0, 5]] if drawn else hidden[:3], scale))
    assert (out[3] == UNTOUCHED).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("head_dim", "normed"), [(64, False), (80, True), (256, True)])
def test_rotary_and_cache_write(device, dtype, head_dim, normed):
    heads, kv_heads, positions, slots = 9, 3, [0, 17, 4], [11, 2, 30]
    qkv = noise(4, heads + 2 * kv_heads, head_dim, dtype=dtype, device=device)
    given = qkv.clone()
    cache = torch.full((2, 32, kv_heads, head_dim), UNTOUCHED, dtype=dtype, device=device)
    turns = noise(20, head_dim // 2, dtype=torch.float32, device=device)
    scales = noise(2, head_dim, dtype=dtype, device=device) if normed else (None, None)
    table = table_of(TOKEN, 3, device, position=[0, 7, 4], rope_offset=[0, 10, 0], slot=slots)
    rotate_and_cache(qkv, *cache, torch.cat([turns.cos(), turns.sin()], 1), *scales, table, 1e-5)

    def rotated(values, scale):
        values = rms(values, scale) if normed else values.double()
        turned = torch.complex(*values.chunk(2, -1)) * (1j * turns[positions, None].double()).exp()
        return torch.cat([turned.real, turned.imag], -1)

    queries, keys, values = given[:3].split([heads, kv_heads, kv_heads], 1)
    assert_close(qkv[:3, :heads], rotated(queries, scales[0]))
    assert_close(cache[0, slots], rotated(keys, scales[1]))
    assert torch.equal(cache[1, slots], values)
    assert (cache != UNTOUCHED).any(-1).sum() == 2 * 3 * kv_heads


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("head_dim", "turning"), [(256, 64), (80, 20)])
def test_partial_rotary_of_gated_queries_with_an_offset_norm(device, dtype, head_dim, turning):
    projected = noise(3, 2 * 7 + 2, head_dim, dtype=dtype, device=device)
    qkv = torch.full_like(projected[:, :9], UNTOUCHED).contiguous()
    cache, scales = qkv.new_zeros(2, 4, 1, head_dim), noise(2, head_dim, dtype=dtype, device=device)
    turns = noise(5, turning // 2, dtype=torch.float32, device=device)
    table = table_of(TOKEN, 2, device, position=[4, 1], slot=[3, 0])
    angles = torch.cat([turns.cos(), turns.sin()], 1)
    rotate_and_cache(qkv, *cache, angles, *scales, table, 1e-5, None, projected, 1.0)

    def rotated(values, scale):
        values = rms(values, scale.double() + 1)
        pairs = torch.complex(*values[..., :turning].chunk(2, -1))
        pairs *= (1j * turns[[4, 1], None].double()).exp()
        return torch.cat([pairs.real, pairs.imag, values[..., turning:]], -1)

    assert_close(qkv[:2, :7], rotated(projected[:2, :14:2], scales[0]))
    assert_close(cache[0, [3, 0]], rotated(projected[:2, 14:15], scales[1]))
    assert torch.equal(cache[1, [3, 0]], projected[:2, 15:]) and (qkv[2] == UNTOUCHED).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kv_parts", [0, 1, 2])
def test_spread_rotary_with_growing_queries_and_normed_values(device, dtype, kv_parts):
    """The projection has no keys, or keys that are values too, or both."""
    heads, kv_heads, positions = 7, 2, [9, 3]
    projected = noise(3, heads + kv_parts * kv_heads, 512, dtype=dtype, device=device)
    qkv = projected.new_full((3, heads + 2 * kv_heads, 512), UNTOUCHED)
    cache, scales = qkv.new_zeros(2, 4, kv_heads, 512), noise(2, 512, dtype=dtype, device=device)
    turns = noise(10, 64, dtype=torch.float32, device=device)
    table = table_of(TOKEN, 2, device, position=positions, slot=[0, 2], side_slot=[3, 1])
    rotate_and_cache(
        qkv, *cache, torch.cat([turns.cos(), turns.sin()], 1), *scales, table, 1e-5,
        projected=projected, side=True, rotation=Rotation(True, True, 0.1, 4),
    )  # fmt: skip

    def rotated(values, scale):
        angles = torch.nn.functional.pad(turns[positions, None].double(), (0, 192))
        pairs = torch.complex(*rms(values, scale).chunk(2, -1)) * (1j * angles).exp()
        return torch.cat([pairs.real, pairs.imag], -1)

    queries = rotated(projected[:2, :heads], scales[0])
    queries[0] *= 1 + 0.1 * np.log(3)
    assert_close(qkv[:2, :heads], queries)
    assert cache.any(-1).sum() == (2 * 2 * kv_heads if kv_parts else 0)
    if kv_parts:
        assert_close(cache[0, [3, 1]], rotated(projected[:2, heads:][:, :kv_heads], scales[1]))
        assert_close(cache[1, [3, 1]], rms(projected[:2, -kv_heads:], torch.tensor(1)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scalar", [None, 0.75])
def test_add_normed(device, dtype, scalar):
    hidden, branch, (scale, *_) = noise(3, 4, 1100, dtype=dtype, device=device)
    given, factor = hidden.double().clone(), scalar and hidden.new_tensor([scalar])
    add_normed(hidden, branch, scale, table_of(TOKEN, 3, device), 1e-5, 1.0, factor)
    assert_close(hidden[:3], (given + rms(branch, scale.double() + 1))[:3] * (scalar or 1))
    assert torch.equal(hidden[3].double(), given[3])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_layers_own_embedding(device, dtype):
    gates, projected, embedding, scale = (
        noise(*shape, dtype=dtype, device=device) for shape in [(3, 36), (3, 108), (9, 108), (36,)]
    )
    given, slot_tokens = gates.clone(), torch.tensor([4, 0, 8], device=device).int()
    table = table_of(TOKEN, 2, device, slot=[2, 0])
    gate_layer_input(gates, projected, embedding, scale, slot_tokens, table, 1, 1e-5, GELU)
    inputs = rms(projected[:2, 36:72], scale) + 6 * embedding[[8, 4], 36:72].double()
    assert_close(gates[:2], gelu(given[:2]) * inputs / 2**0.5)
    assert torch.equal(gates[2], given[2])


def test_soft_cap(device):
    logits = 40 * noise(3, 5000, dtype=torch.float32, device=device)
    given = logits.double()
    soft_cap(logits, table_of(DRAW, 2, device), 30.0)
    assert_close(logits[:2], 30 * (given[:2] / 30).tanh())
    assert torch.equal(logits[2].double(), given[2])


def test_embed_takes_unknown_tokens_from_the_device(device):
    embedding = noise(10, 5000, dtype=torch.float16, device=device)
    hidden = torch.zeros_like(embedding[:3])
    slot_table, slot_tokens = (torch.zeros(shape, device=device).int() for shape in [(3, 8), 40])
    next_tokens = torch.ones(3, 16, device=device).int()
    next_tokens[2, 7] = 9
    table = table_of(TOKEN, 2, device, id=[4, -1], row=[0, 2], position=[3, 7], slot=[19, 33])
    embed(hidden, embedding, table, slot_table, slot_tokens, next_tokens, gain=1.5)
    assert torch.equal(hidden[:2], 1.5 * embedding[[4, 9]]) and not hidden[2].any()
    assert slot_table.nonzero().tolist() == [[0, 3], [2, 7]]
    assert slot_tokens[slot_table[[0, 2], [3, 7]]].tolist() == [4, 9]
