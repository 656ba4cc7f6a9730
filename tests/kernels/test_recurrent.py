"""A Gated DeltaNet layer's kernels and their twins, against float64."""

import math

import pytest
import torch
from torch.nn.functional import conv1d, pad, silu, softplus

from prong.engine.execution.step_table import StepTables
from prong.engine.plan import EMPTY_STATE, ROWS_LAST_STATE, ForwardPlan, StateSlots
from prong.kernels.convolution import Filters, Projected, convolve
from prong.kernels.delta_rule import delta_rule
from prong.kernels.embed import embed
from prong.kernels.follow_beams import follow_beams
from prong.kernels.gates import gate_attended, gate_by_input, gated_norm
from prong.kernels.tables import BEAMS, ENTRY, TOKEN
from tests.kernels.test_layers import DTYPES, UNTOUCHED, assert_close, noise, rms, table_of
from tests.support.gpu import ON_CARD

SLOTS, ROWS, LENGTH = 8, 3, 40


def table_for(plan, device):
    return torch.from_numpy(StepTables({"usual": {0: 64}}, 64, 64).write(plan)[0]).to(device)


class Layer:
    """One layer over one text, of which any row may compute any part."""

    def __init__(self, device, dtype, key_heads=1, value_heads=2, head_dim=16):
        self.device, self.dtype = device, dtype
        self.counts = [key_heads, key_heads, value_heads, value_heads]
        self.shape = (2 * key_heads + value_heads, head_dim)
        channels = self.shape[0] * head_dim
        options = {"dtype": dtype, "device": device}
        floats = {"dtype": torch.float32, "device": device}
        self.heads = noise(LENGTH, sum(self.counts), head_dim, **options)
        self.rates = 2 * noise(LENGTH, 2 * value_heads, **options)
        self.rates[5] = 100
        self.rates[6] = -100
        self.places = [
            noise(size, **floats).argsort().int() for size in (sum(self.counts), 2 * value_heads)
        ]
        log_decay, step_bias = noise(2, value_heads, **floats).unbind()
        self.filters = Filters(noise(channels, 1, 4, **options), log_decay - 2, step_bias + 0)
        self.scale = noise(head_dim, **floats)
        # As in the pool: slots lie apart, and so do the parts of a state.
        self.histories = torch.full((SLOTS, 5, channels), torch.nan, **options)[:, :3]
        parts = math.gcd(2, value_heads)
        planes = (parts, SLOTS, value_heads // parts + 1, head_dim, head_dim)
        self.states = torch.full(planes, torch.nan, **floats)[:, :, 1:].transpose(0, 1)
        self.side_table = torch.zeros(ROWS, LENGTH, device=device).int()

    def step(self, *spans):
        """A span is its row, start and end, and then its `StateSlots`."""
        plan, at = ForwardPlan(), []
        for row, start, end, *side in spans:
            plan.add_span(row, start, [0] * (end - start))
            plan.pages += range(start // 16, -(-end // 16))
            plan.state_slots.append(StateSlots(*side))
            self.side_table[row, start:end] = side[1]
            at += range(start, end)
        table, bucket = table_for(plan, self.device), len(at) + 1
        projected = Projected(self.heads[[*at, 0]], self.rates[[*at, 0]], *self.places)
        mixed = self.states.new_full((bucket, *self.shape), torch.nan)
        factors = self.states.new_full((bucket, self.counts[2], 2), torch.nan)
        out = self.heads.new_full((bucket, self.counts[2], self.shape[1]), UNTOUCHED)
        convolve(mixed, factors, projected, self.filters, self.histories, self.side_table, table)
        delta_rule(mixed, factors, self.states, self.side_table, table)
        gated_norm(out, mixed, projected, self.scale, table, 1e-5)
        assert (out[-1] == UNTOUCHED).all()
        return out[:-1].split([end - start for _, start, end, *_ in spans])

    def exact(self):
        heads = self.heads[:, self.places[0]].double()
        inputs, gates = heads.split([self.shape[0], self.counts[3]], 1)
        channels = pad(inputs.flatten(1).T, (3, 0))
        mixed = silu(conv1d(channels, self.filters.taps.double(), groups=len(channels)))
        queries, keys, values = mixed.T.reshape(inputs.shape).split(self.counts[:3], 1)
        queries, keys = (
            (each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt()).repeat_interleave(
                self.counts[2] // self.counts[0], 1
            )
            for each in (queries, keys)
        )
        writing, step = self.rates[:, self.places[1]].double().chunk(2, 1)
        decays = (-self.filters.log_decay.exp() * softplus(step + self.filters.step_bias)).exp()
        state, outputs = torch.zeros_like(self.states[0]).flatten(0, 1).double(), []
        for query, key, value, decay, rate in zip(
            queries, keys, values, decays, writing.sigmoid(), strict=True
        ):
            state = state * decay[:, None, None]
            change = rate[:, None] * (value - torch.einsum("hkv,hk->hv", state, key))
            state = state + torch.einsum("hk,hv->hkv", key, change)
            outputs.append(torch.einsum("hkv,hk->hv", state, query) / self.shape[1] ** 0.5)
        return rms(torch.stack(outputs), self.scale) * silu(gates)


@pytest.mark.parametrize("dtype", DTYPES)
def test_spans_continue_fork_and_resume_from_checkpoints(device, dtype):
    layer = Layer(device, dtype)
    exact = layer.exact()
    for spans in [
        [(0, 0, 1, EMPTY_STATE, 0, 0, 0), (1, 0, 20, EMPTY_STATE, 1, 18, 2)],
        [(0, 1, 3, ROWS_LAST_STATE, 0, 1, 3), (2, 18, 19, 2, 4, 0, 0), (1, 20, 24, 1, 5, 4, 6)],
        [(0, 3, 5, 0, 0, 0, 0), (2, 19, 20, ROWS_LAST_STATE, 2, 0, 0), (1, 24, 25, 6, 1, 0, 0)],
        [(0, 2, 4, 3, 0, 0, 0), (1, 24, 26, 5, 5, 0, 0)],
    ]:
        for (_, start, end, *_), found in zip(spans, layer.step(*spans), strict=True):
            assert_close(found, exact[start:end])
    assert layer.states[7].isnan().all() and layer.histories[7].isnan().all()


@pytest.mark.parametrize("guessed", [1, 4, 5])
def test_guesses_are_computed_but_left_out_of_the_state(device, guessed):
    layer = Layer(device, torch.float32)
    exact, sure = layer.exact(), 9 - guessed
    layer.step((0, 0, 3, EMPTY_STATE, 0))
    assert_close(*layer.step((0, 3, 9, 0, 1, 0, 0, guessed)), exact[3:9])
    assert_close(*layer.step((0, sure, 10, 1, 2)), exact[sure:10])


@pytest.mark.parametrize("key_heads", [1, 2])
def test_three_value_heads_on_each_key_head(device, key_heads):
    layer = Layer(device, torch.float32, key_heads, value_heads=3 * key_heads)
    assert_close(*layer.step((0, 0, 4, EMPTY_STATE, 1, 0, 0)), layer.exact()[:4])
    assert_close(*layer.step((0, 4, 6, 1, 2, 0, 0)), layer.exact()[4:6])


def test_the_bits_do_not_depend_on_where_spans_are_cut(gpu):
    layer = Layer(gpu, torch.bfloat16, *((16, 32) if ON_CARD else (1, 2)), head_dim=128)
    (whole,) = layer.step((0, 0, 22, EMPTY_STATE, 0, 0, 0))
    parts = [*layer.step((1, 0, 2, EMPTY_STATE, 1, 0, 0))]
    for start, end in [(2, 3), (3, 21), (21, 22)]:
        parts += layer.step((1, start, end, ROWS_LAST_STATE, 1, 1, 2))
    assert torch.equal(torch.cat(parts), whole)
    assert torch.equal(*layer.states[:2]) and torch.equal(*layer.histories[:2])


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_gate(device, dtype):
    attended = noise(3, 14, 80, dtype=dtype, device=device)
    gates = noise(3, 32, 80, dtype=dtype, device=device)[:, 1:28:2]
    exact = attended.double()
    exact[:2] *= gates[:2].double().sigmoid()
    gate_attended(attended, gates, table_of(TOKEN, 2, device))
    assert_close(attended, exact)


@pytest.mark.parametrize("dtype", DTYPES)
def test_shared_expert_gate(device, dtype):
    shapes = [(3, 1100), (3, 1300), (1, 1300)]
    values, inputs, weight = (noise(*shape, dtype=dtype, device=device) for shape in shapes)
    exact, weight = values.double(), weight / 32
    exact[:2] *= (inputs[:2].double() @ weight.double().T).sigmoid()
    gate_by_input(values, inputs, weight, table_of(TOKEN, 2, device))
    assert_close(values, exact)


@pytest.mark.parametrize(
    ("recurrent", "side", "slots"),
    [
        (True, [StateSlots(EMPTY_STATE, 6), StateSlots(1, 4)], [6, 6, 4]),
        (False, [3, 1, 2], [63, 16, 34]),
    ],
)
def test_embed_notes_side_slots(device, recurrent, side, slots):
    plan = ForwardPlan(pages=[0, 1, 2], **{"state_slots" if recurrent else "window_pages": side})
    plan.add_span(2, 15, [1, 1])
    plan.add_span(0, 2, [1], owner=1)
    slot_table, side_table = (torch.zeros(3, 32, device=device).int() for _ in range(2))
    hidden, embedding, ids = (torch.zeros(48, 16, device=device) for _ in range(3))
    table, ids = table_for(plan, device), ids[:, 0].int()
    embed(hidden[:3], embedding, table, slot_table, ids, ids.clone().view(3, 16), side_table)
    assert side_table[[2, 2, 0], [15, 16, 2]].tolist() == slots
    assert side_table.count_nonzero() == 3


def test_beams_take_their_parents_side_slots(device):
    tables = torch.arange(2 * 4 * 32, device=device).int().view(2, 4, 32)
    expected, next_tokens = tables.clone(), torch.zeros(4, 16, device=device).int()
    entries = table_of(ENTRY, 3, device, token=[7, 8, 9], beam=[1, 0, 0])[4:].view(3, 4)
    table = table_of(BEAMS, 1, device, width=3, rows_at=9, start=2, end=21)
    table = torch.cat([table, table.new_tensor([3, 0, 1])])
    follow_beams(tables[0], next_tokens, entries, table, 1, tables[1])
    expected[:, [3, 0, 1], 2:21] = expected[:, [0, 3, 3], 2:21]
    assert torch.equal(tables, expected) and next_tokens[:, 21 % 16].tolist() == [8, 9, 0, 7]
