"""The sampling kernels and their twins, through the sampler, against sorting in float64."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

from builder.common_models import dense, described
from prong.engine import logprobs as logprobs_module
from prong.engine.device.graphs import Graphs
from prong.engine.device.transfer import to_device
from prong.engine.execution.buffers import allocate_buffers
from prong.engine.execution.capacity import Capacity
from prong.engine.plan import FREE, BeamDraw, BeamRows, DrawPlan, SamplerConfig, pack_bias
from prong.engine.sampling.sampler import Sampler
from prong.engine.sampling.top_k_plan import beam_table
from prong.engine.token_mask import mask_of
from prong.kernels.follow_beams import follow_beams
from prong.kernels.tables import ENTRY, HEADER_WORDS, TOP_K_REQUEST, pack
from prong.kernels.top_entries import top_entries
from tests.kernels.test_layers import table_of


class Bench:
    """A sampler whose model is a given matrix of logits, and whose row 0 holds `history`."""

    def __init__(self, logits, device, history=()):
        model = described(dense(64, 16) | {"vocab_size": logits.shape[1]})
        capacity = Capacity(pages=64, rows=15, context=1024, prefill_tokens=1, partials=1)
        buffers = allocate_buffers(model, capacity, torch.float32, device)
        self.buffers, self.cache, self._logits = buffers.sampling, buffers.cache, logits.to(device)
        self.cache.slot_table.copy_(torch.arange(15 * 1024).view(15, 1024).flip(1))
        self.cache.slot_tokens[1024 - len(history) :] = torch.tensor(history[::-1]).int()
        self.sampler = Sampler(self, self.buffers, Graphs(None))

    def score(self, logits, table):
        logits[: len(self._logits)] = self._logits

    def draw(self, configs, length=1, key=0, **more):
        draws = [n for draw in range(len(configs)) for n in (0, draw, length, FREE, key + draw)]
        return self.sampler.launch(DrawPlan(draws, configs, **more)).result()


KINDS = ["normal", "tied", "flat", "outliers", "equal", "clustered", "neighbours"]


def logits_of(kind, vocab, rows=1, seed=0):
    values = torch.randn(rows, vocab, generator=torch.Generator().manual_seed(seed)) * 3
    if kind == "tied":
        values = values.round()
    elif kind == "flat":
        values = values * 1e-6 + 5
    elif kind == "outliers":
        values[:, ::3], values[:, 1::7] = -torch.inf, -1e30
    elif kind == "equal":
        values[:] = -2
    elif kind == "clustered":
        # The best share a lane, or a group, so that their maxima bound them badly.
        values[:, 5::512] += 30
        values[:, 64:128] += 20
    elif kind == "neighbours":
        values = (values.int() + torch.tensor(1.0).view(torch.int32)).view(torch.float32)
    return values


def survivors(logits, config):
    ranked, ids = logits.double().sort(descending=True, stable=True)
    odds = ((ranked - ranked[0]) / config.temperature).exp()
    keep = int(((odds >= config.min_p) & (ranked > -math.inf)).sum())
    keep = min(keep, config.top_k or keep)
    before = (odds[:keep].cumsum(0) - odds[:keep]) / odds[:keep].sum()
    if config.top_p == 1:
        return ids, keep, keep
    # The kernel sums in float32, so the boundary may move where the mass is this close to top_p.
    return ids, *(max(1, int((before < config.top_p + slack).sum())) for slack in (-2e-6, 2e-6))


@pytest.mark.parametrize("kind", KINDS)
def test_truncation_keeps_exactly_what_sorting_keeps(device, kind):
    configs = [
        SamplerConfig(temperature=1.0, top_k=1),
        SamplerConfig(temperature=1.0, top_k=40),
        SamplerConfig(temperature=1.0, top_k=4000),
        SamplerConfig(temperature=0.7, top_p=0.9),
        SamplerConfig(temperature=3.0, top_p=0.999),
        SamplerConfig(temperature=1.0, top_p=1e-9),
        SamplerConfig(temperature=2.0, min_p=0.07),
        SamplerConfig(temperature=1.0, min_p=1.0),
        SamplerConfig(temperature=5.0, min_p=0.01, top_k=300, top_p=0.61),
    ]
    logits = logits_of(kind, 4500, len(configs))
    bench = Bench(logits, device)
    result = bench.draw(configs)
    for draw, config in enumerate(configs):
        kept = (bench.buffers.logits[draw] > -math.inf).nonzero()[:, 0].tolist()
        ids, least, most = survivors(logits[draw], config)
        assert least <= len(kept) <= most
        assert kept == sorted(ids[: len(kept)].tolist())
        assert result.tokens[draw] in kept
    assert not bench.buffers.counts.any()


def test_top_p_cuts_at_the_same_token_in_any_batch(device):
    logits, config = logits_of("normal", 9001, 3), SamplerConfig(temperature=1.0, top_p=0.999999)
    alone, among = Bench(logits[2:], device), Bench(logits, device)
    alone.draw([config])
    among.draw([SamplerConfig(temperature=1.0, top_k=7), SamplerConfig(), config])
    assert torch.equal(alone.buffers.logits[0], among.buffers.logits[2])


@pytest.mark.parametrize("of_entries", [False, True])
def test_top_entries_are_those_that_sorting_finds(device, of_entries):
    """Two programs take all the requests in turn, so each meets what the last left behind."""
    rng, vocab, most = random.Random(0), 9001, 1024
    logits = torch.cat([logits_of(kind, vocab) for kind in KINDS])
    members = [rng.sample(range(vocab), size) for size in (0, 3, vocab // 2)]
    masks = [mask_of(each, vocab) for each in members]
    requests, expected = [], []
    for row, k in itertools.product(range(len(KINDS)), (1, 20, most)):
        values, mask_at, excluded = logits[row].clone(), 0, 0
        if not of_entries and (mask := rng.randrange(-2, len(masks))) >= 0:
            mask_at, excluded = HEADER_WORDS + mask * len(masks[0]), rng.randrange(2)
            inside = torch.isin(torch.arange(vocab), torch.tensor(members[mask]))
            values[inside == excluded] = -math.inf
        ranked, ids = values.sort(descending=True, stable=True)
        expected.append(sorted(ids[:k][ranked[:k] > -math.inf].tolist()))
        source_at, entries_at = row * vocab, logits.numel() + len(requests) * most
        requests.append((source_at, vocab, k, entries_at, mask_at, excluded, source_at, 0, 0.0))

    records = np.zeros(logits.numel() + len(requests) * most, ENTRY)
    records["score"][: logits.numel()] = logits.flatten()
    records["token"] = np.arange(len(records)) % vocab
    entries = torch.from_numpy(records.view(np.int32).reshape(len(records), -1)).to(device)
    table = to_device(pack(records[:0], np.array(requests, TOP_K_REQUEST), masks), device)
    scratch = torch.empty(2, len(masks[0]), dtype=torch.int32, device=device)
    top_entries(entries, None if of_entries else logits.to(device), scratch, table)
    records = entries.cpu().numpy().view(ENTRY)[:, 0]
    for (source_at, _, k, entries_at, *_), ids in zip(requests, expected, strict=True):
        found, scores = records[entries_at:][:k], logits[source_at // vocab, ids].tolist()
        assert found["token"][: len(ids)].tolist() == ids
        assert found["score"].tolist() == scores + [-math.inf] * (k - len(ids))


@pytest.mark.parametrize("kind", ["normal", "tied"])
def test_greedy_and_logprobs(device, kind):
    logits = logits_of(kind, 9001, 2)
    logits[1, [8500, 77, 4100]] = 50
    result = Bench(logits, device).draw(
        [SamplerConfig(top_logprobs=20), SamplerConfig(top_logprobs=2)]
    )
    exact, ids = logits.double().log_softmax(1).sort(descending=True, stable=True)
    assert result.tokens == [ids[0, 0], 77]
    assert result.logprobs == pytest.approx(exact[:, 0].tolist(), abs=1e-5)
    for draw, k in enumerate([20, 2]):
        tokens, logprobs = zip(
            *logprobs_module.ENTRY.iter_unpack(result.top_logprobs[draw]), strict=True
        )
        assert list(tokens) == ids[draw, :k].tolist()
        assert logprobs == pytest.approx(exact[draw, :k].tolist(), abs=1e-5)
        assert logprobs[0] == result.logprobs[draw]


def test_masks_biases_and_penalties(device):
    rng, vocab = random.Random(0), 300
    history = rng.choices(range(200), k=700)
    logits, allowed = logits_of("normal", vocab), rng.sample(range(vocab), 250)
    bias = {token: rng.uniform(-5, 5) for token in rng.sample(range(vocab), 30)}
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.7}
    bench = Bench(logits, device, history)
    result = bench.draw(
        [SamplerConfig(100, pack_bias(bias), **penalties)], 690, masks={0: mask_of(allowed, vocab)}
    )

    exact = logits[0].double().clone()
    for token in range(vocab):
        exact[token] += bias.get(token, 0) if token in allowed else -math.inf
        if token in history[:690]:
            exact[token] *= 1 / 1.3 if exact[token] > 0 else 1.3
        times = history[100:690].count(token)
        exact[token] -= 0.4 * times - 0.7 * bool(times)
    copy = bench.buffers.logits[len(bench.buffers.counts)]
    torch.testing.assert_close(copy.double().cpu(), exact, atol=1e-5, rtol=0)
    assert result.tokens == [exact.argmax()] == [bench.cache.next_tokens[0, 690 % 16]]
    models_own = logits[0].log_softmax(0)[exact.argmax()].item()
    assert result.logprobs[0] == pytest.approx(models_own, abs=1e-5)
    assert not bench.buffers.counts.any()


def test_kernel_and_twin_draw_the_same_tokens(gpu):
    def tokens(device):
        bench = Bench(logits_of("normal", 5000).expand(15, -1), device)
        return bench.draw([SamplerConfig(temperature=1.5)] * 15, length=9, key=-(2**62) - 5).tokens

    from_twin = tokens(torch.device("cpu"))
    assert tokens(gpu) == from_twin
    assert len(set(from_twin)) > 8


def test_each_free_draw_leaves_its_token_at_its_position(device):
    logits, rows, lengths = logits_of("normal", 500, 6), [0, 3, 3, 3, 0, 5], [4, 31, 32, 33, 5, 5]
    bench, targets = Bench(logits, device), [9, *[FREE] * 5]
    expected = bench.cache.next_tokens.fill_(-1).cpu().clone()
    draws = [n for place in zip(rows, lengths, targets, strict=True) for n in (0, *place, 0)]
    tokens = bench.sampler.launch(DrawPlan(draws, [SamplerConfig()] * 6)).result().tokens
    assert tokens == [9, *logits[1:].argmax(1)] and len(set(tokens)) == 6
    expected[rows[1:], [15, 0, 1, 5, 5]] = torch.tensor(tokens[1:]).int()
    assert torch.equal(bench.cache.next_tokens.cpu(), expected)


@pytest.mark.parametrize("temperature", [1e-9, 1e-300])
def test_a_tiny_temperature_is_greedy(device, temperature):
    logits = logits_of("normal", 500)
    result = Bench(logits, device).draw([SamplerConfig(temperature=temperature, top_p=0.5)])
    assert result.tokens == [logits.argmax()]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_bad_rows_fail_alone(device):
    logits = logits_of("normal", 5000, 5)
    logits[0, 4500], logits[1, 3], logits[2] = math.nan, math.inf, math.nan
    configs = [SamplerConfig(temperature=1.0, top_k=1, top_p=0.9, min_p=0.1, top_logprobs=2)] * 5
    bench = Bench(logits, device)
    result = bench.draw(configs, masks={3: mask_of([], 5000)})
    assert set(result.failures) == {0, 1, 2}
    assert max(result.tokens[:4]) < 0 and result.tokens[4] == logits[4].argmax()
    assert 0 <= bench.cache.next_tokens[0, 1] < 5000


@pytest.mark.parametrize(("kind", "allowed"), [("normal", None), ("tied", None), ("normal", [5])])
def test_beams_are_selected_and_take_their_parents_rows(device, kind, allowed):
    vocab, rows, totals, endings = 2500, [6, 1, 4, 3], [-0.5, -0.75, -1.0], [9, 2400]
    logits = logits_of(kind, vocab, 3)
    logits[1, 9] = 20
    bench = Bench(logits, device)
    before = bench.cache.slot_table.clone()
    beams = BeamDraw(0, BeamRows(rows, 5, 90), totals, [mask_of(endings, vocab)] * 3, 4, None, [])
    masks = dict.fromkeys(range(3), mask_of(allowed, vocab)) if allowed else {}
    result = bench.draw(
        [SamplerConfig(temperature=1.0, beams=True)] * 3, beams=[beams], masks=masks
    )

    logprobs = logits.double().log_softmax(1).numpy()
    ranked = sorted(
        (-(logprobs[beam, token] + totals[beam]), beam, token)
        for beam in range(3)
        for token in allowed or range(vocab)
    )
    for found, finishes in zip(result.candidates[0], (False, True), strict=True):
        # One that finishes counts only if it ranks within the width.
        among = ranked[:4] if finishes else ranked
        best = [(beam, token) for _, beam, token in among if (token in endings) == finishes][:4]
        assert [(each.beam, each.token) for each in found] == sorted(best)
        for score, token, logprob, beam in found:
            np.testing.assert_allclose(
                [logprob, score - totals[beam]], logprobs[beam, token], 0, 1e-5
            )
    expected = before.clone()
    for row, candidate in zip(rows, result.candidates[0].unfinished, strict=False):
        expected[row, 5:90] = before[rows[candidate.beam], 5:90]
        assert bench.cache.next_tokens[row, 90 % 16] == candidate.token
    if allowed:
        expected[rows[3], 5:90] = before[rows[0], 5:90]
    assert torch.equal(bench.cache.slot_table, expected)


def test_the_widest_beams_take_rows_that_other_warps_overwrite(device):
    width, generator = 1024, torch.Generator().manual_seed(0)
    rows = torch.randperm(width, generator=generator)
    parents = torch.randint(width, (width,), generator=generator)
    before = torch.arange(width * 20).int().view(width, 20)
    slot_table, next_tokens = before.clone().to(device), torch.zeros(width, 16, device=device).int()
    entries = table_of(ENTRY, width, device, beam=parents)[HEADER_WORDS:].view(width, -1)
    table = to_device(beam_table([(BeamRows(rows.tolist(), 3, 17), 0)], []), device)
    follow_beams(slot_table, next_tokens, entries, table, 1)
    expected = before.clone()
    expected[rows, 3:17] = before[rows[parents], 3:17]
    assert torch.equal(slot_table.cpu(), expected)
