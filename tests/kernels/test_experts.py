"""Routing, the experts' matmul and the combine, and their twins, against float64."""

from dataclasses import replace

import pytest
import torch
from transformers.integrations.mxfp4 import FP4_VALUES

from prong.kernels import experts as experts_module
from prong.kernels.experts import Gate, expert_linear
from prong.kernels.matrix import Matrix, pack_int4
from prong.kernels.operands import multiplies_in_fp8
from prong.kernels.routing import NextNorm, Routes, combine, route
from prong.kernels.tables import TOKEN
from tests.kernels.test_layers import DTYPES, UNTOUCHED, assert_close, noise, rms, table_of
from tests.kernels.test_quantised_products import CASES, random_matrix, rounded_to_fp8, staging_for
from tests.support.gpu import ON_CARD, slow

CLAMPED = Gate(slope=1.702, limit=0.8, shift=1.0)


def routed(logits, count, chosen, renormalise=True):
    """The routes and the table."""
    (tokens, experts), device = logits.shape, logits.device
    routes = Routes(
        torch.zeros(experts, dtype=torch.int32, device=device),
        torch.full((experts, tokens), 2**30, dtype=torch.int32, device=device),
        torch.full((tokens, chosen), UNTOUCHED, device=device),
    )
    table = table_of(TOKEN, count, device)
    route(logits, routes, table, renormalise)
    return routes, table


def experts_of(routes, count):
    """[count, chosen], from lists in which every pair must stand exactly once."""
    listed = sorted(
        (pair, expert)
        for expert, length in enumerate(routes.counts.tolist())
        for pair in routes.pairs[expert, :length].tolist()
    )
    assert [pair for pair, _ in listed] == list(range(count * routes.shares.shape[1]))
    return torch.tensor([expert for _, expert in listed]).view(count, -1)


@pytest.mark.parametrize("renormalise", [False, True])
@pytest.mark.parametrize(("experts", "chosen"), [(3, 3), (8, 1), (130, 4), (512, 10)])
def test_the_best_experts_with_ties_to_the_lowest_id(device, experts, chosen, renormalise):
    logits = (3 * noise(8, experts, dtype=torch.float32, device=device)).round()
    logits[0], logits[1] = 0, logits[1] + 500
    routes, _ = routed(logits, 5, chosen, renormalise)

    best = [sorted(range(experts), key=lambda at: -row[at])[:chosen] for row in logits[:5].tolist()]
    assert experts_of(routes, 5).tolist() == best
    shares = logits[:5].double().softmax(1).gather(1, torch.tensor(best, device=device))
    assert_close(routes.shares[:5], shares / shares.sum(1, True) if renormalise else shares)
    assert (routes.shares[5:] == UNTOUCHED).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_broken_logits_take_real_experts_and_stay_broken(device):
    logits = noise(5, 6, dtype=torch.float32, device=device)
    logits[0], logits[1], logits[2], logits[3, 4] = torch.nan, -torch.inf, torch.inf, torch.nan
    routes, _ = routed(logits, 5, 3)
    assert all(len(set(row)) == 3 for row in experts_of(routes, 5).tolist())
    assert routes.shares.isnan().any(1).tolist() == [True] * 4 + [False]


def exact_product(x, weights, bias, experts, gate):
    x = x[: len(experts), None] if gate else x[: len(experts)]
    product = (weights.double()[experts] @ x.double()[..., None])[..., 0]
    product += 0 if bias is None else bias[experts]
    if gate is None:
        return product
    opening, up = product.chunk(2, -1)
    if gate == Gate():
        return torch.nn.functional.silu(opening) * up
    opening = opening.clamp(max=0.8)
    return opening / (1 + (-1.702 * opening).exp()) * (up.clamp(-0.8, 0.8) + 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("gate", "biased"), [(None, True), (Gate(), False), (CLAMPED, True)])
@pytest.mark.parametrize(("bucket", "count", "experts"), [(16, 1, 200), (64, 37, 9)])
def test_product(device, monkeypatch, dtype, gate, biased, bucket, count, experts):
    # Each program takes several tiles.
    monkeypatch.setattr(experts_module, "_PROGRAMS", 2)
    width, depth, chosen, options = 70, 144, 2, {"dtype": dtype, "device": device}
    logits = noise(bucket, experts, dtype=torch.float32, device=device)
    # One expert overflows a tile, and the first, the last and one between have no token.
    logits[:, 5], logits[:, [0, 3, -1]] = 9, -9
    routes, table = routed(logits, count, chosen)
    x = noise(bucket, *[chosen] * (not gate), depth, **options)
    x[count:] = torch.nan
    weights = noise(experts, width * (2 if gate else 1), depth, **options) / 12
    bias = noise(*weights.shape[:2], **options) if biased else None
    out = torch.full((bucket, chosen, width), UNTOUCHED, **options)
    expert_linear(out, x, Matrix(weights), bias, routes, table, gate)
    assert_close(out[:count], exact_product(x, weights, bias, experts_of(routes, count), gate))
    assert (out[count:] == UNTOUCHED).all()


@pytest.mark.parametrize("gate", [slow(None), Gate()])
@pytest.mark.parametrize(
    "case", ["fp8_channels", "fp8_blocks", "int4_128", slow("int4_32"), "nvfp4"]
)
def test_quantised_product(gpu, case, gate):
    experts, width, options = 3, 20, {"dtype": torch.float16, "device": gpu}
    height = width * (2 if gate else 1)
    tall, weights = random_matrix(*CASES[case], experts * height, *options.values())
    matrix = replace(
        tall,
        values=tall.values.unflatten(0, (experts, -1)),
        scales=torch.stack(tall.scales.chunk(experts, 1)),
        tensor_scales=tall.tensor_scales.view(experts, -1, 2) if case == "nvfp4" else None,
    )
    routes, table = routed(noise(16, experts, dtype=torch.float32, device=gpu), 4, 2)
    x = noise(16, *[2] * (not gate), matrix.in_features, **options)
    out, rows = torch.zeros(16, 2, width, **options), x.flatten(0, -2)
    expert_linear(out, x, matrix, None, routes, table, gate, staging_for(rows))
    if matrix.kind == "fp8" and multiplies_in_fp8(x.dtype):
        x = rounded_to_fp8(rows).view(x.shape)
    exact = exact_product(x, weights.view(experts, height, -1), None, experts_of(routes, 4), gate)
    assert (out[:4] - exact).norm() < 3e-3 * exact.norm()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_mxfp4_code_is_exact(device, dtype):
    experts, width, depth, generator = 2, 20, 160, torch.Generator().manual_seed(0)
    codes = torch.randint(16, (experts, width, depth), generator=generator)
    exponents = torch.randint(115, 137, (experts, width, 8), generator=generator).byte()
    scales = exponents.unflatten(2, (2, 4)).transpose(1, 2).contiguous()
    matrix = Matrix(pack_int4(codes).to(device), "mxfp4", scales.to(device), 32, padding=96)
    routes, table = routed(torch.zeros(depth, experts, device=device), depth, experts)
    x = torch.eye(depth, dtype=dtype, device=device)[:, None].repeat(1, experts, 1)
    out = x.new_zeros(depth, experts, width)
    expert_linear(out, x, matrix, None, routes, table)
    sizes = 2.0 ** (exponents.repeat_interleave(32, 2)[..., :depth] - 127.0)
    assert torch.equal(out.permute(1, 2, 0).float().cpu(), torch.tensor(FP4_VALUES)[codes] * sizes)


@pytest.mark.parametrize("dtype", DTYPES)
def test_combine_adds_by_share_and_empties_the_lists(device, dtype):
    routes, table = routed(noise(4, 600, dtype=torch.float32, device=device), 3, 5)
    results = noise(4, 5, 600, dtype=dtype, device=device)
    hidden = torch.full_like(results[:, 0], UNTOUCHED).contiguous()
    combine(hidden, results, routes, table)
    exact = torch.einsum("tpw,tp->tw", results.double(), routes.shares.double()) + UNTOUCHED
    assert_close(hidden[:3], exact[:3])
    assert (hidden[3] == UNTOUCHED).all() and not routes.counts.any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_combine_does_the_next_norm_too(device, dtype):
    routes, table = routed(noise(4, 600, dtype=torch.float32, device=device), 3, 5)
    shapes = (4, 5, 600), (4, 600), (600,)
    results, hidden, scale = (noise(*shape, dtype=dtype, device=device) for shape in shapes)
    alone, out = hidden.clone(), torch.full_like(hidden, UNTOUCHED)
    combine(alone, results, routes, table)
    combine(hidden, results, routes, table, norm=NextNorm(out, scale, 1e-5, 1.0, None))
    assert torch.equal(hidden, alone) and (out[3] == UNTOUCHED).all()
    assert_close(out[:3], rms(hidden[:3], scale.double() + 1))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_tokens_bits_ignore_its_neighbours_and_their_nans(gpu):
    experts, chosen, width, inner = (64, 8, 2048, 768) if ON_CARD else (4, 2, 144, 80)
    options = {"dtype": torch.bfloat16, "device": gpu}
    gate_up = Matrix(noise(experts, 2 * inner, width, **options) / width**0.5)
    down = Matrix(noise(experts, width, inner, **options) / inner**0.5)

    def block(bucket, count, place):
        x = noise(bucket, width, seed=place, **options)
        logits = noise(bucket, experts, dtype=torch.float32, device=gpu, seed=place)
        x[place] = noise(width, **options)
        logits[place] = noise(experts, dtype=torch.float32, device=gpu)
        x[place - 1], logits[place - 1] = torch.nan, torch.nan
        routes, table = routed(logits, count, chosen)
        gated, results = (torch.empty(bucket, chosen, size, **options) for size in (inner, width))
        expert_linear(gated, x, gate_up, None, routes, table, CLAMPED)
        expert_linear(results, gated, down, None, routes, table)
        combine(x, results, routes, table)
        assert x[:count].isnan().any(1).sum() == (place > 0)
        return x[place]

    sizes = [(2**power, 2**power - 3) for power in range(4, 14 if ON_CARD else 8)]
    alone = block(16, 1, 0)
    for bucket, count in sizes:
        assert torch.equal(block(bucket, count, count - 2), alone)
