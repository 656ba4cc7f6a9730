"""Paged attention against float64, with NaN in every slot that no token should read."""

import itertools
import random

import numpy as np
import pytest
import torch

from prong.kernels.attention import Partials, attend
from prong.kernels.attention_items import KEY_TILE, plan_items, window_section
from prong.kernels.attention_tiles import heights_for, tile_rows
from prong.kernels.tables import TOKEN, pack
from tests.support.gpu import slow
from tests.virtual_gpu.meter import counts

SEGMENT, CONTEXT, TILE_ROWS = 64, 320, 64
_stamps = itertools.count()


def plan(spans, group, most_partials, window=0, rows=TILE_ROWS, segment=SEGMENT, image=range(0)):
    """A span is (row, first position, size, positions shared with the span before). Row 1 sees the
    positions of `image` both ways."""
    tokens = np.zeros(sum(span[2] for span in spans), TOKEN)
    tokens["row"] = [row for row, _, size, _ in spans for _ in range(size)]
    tokens["position"] = [p for _, start, size, _ in spans for p in range(start, start + size)]
    in_image = (tokens["row"] == 1) & np.isin(tokens["position"], image)
    tokens["ahead"] = tokens["full_ahead"] = in_image * (image.stop - 1 - tokens["position"])
    _, _, sizes, shared = np.array(spans).T
    return tokens, plan_items(tokens, sizes, shared, rows // group, segment, most_partials, window)


class Scene:
    """Rows 0, 1 and 2 have their first 140 positions in common; row 3 has its own."""

    def __init__(self, device, dtype, heads, kv_heads, head_dim, sinks=False, cap=0.0):
        generator = torch.Generator().manual_seed(head_dim)
        slots = torch.randperm(4 * CONTEXT, generator=generator).view(4, CONTEXT).int()
        slots[1:3, :140] = slots[0, :140]
        self.slots, self.heads, self.group = slots.to(device), heads, heads // kv_heads
        shapes = (2, 4 * CONTEXT, kv_heads, head_dim), (4 * CONTEXT, heads + 2 * kv_heads, head_dim)
        self.cache, self.qkv = (
            torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes
        )
        self.scale, self.cap = 0.8 / head_dim**0.5, cap
        self.sinks = torch.linspace(5, -3, heads).to(device, dtype) if sinks else None
        self.image, self.causal_full_layers = range(0), False

    def run(
        self, spans, window=0, most_partials=256, own_items=True, segment=SEGMENT, height="usual"
    ):
        """Outside its window, a row's table points at NaN, as if it had given those pages up."""
        own_items, rows = own_items and window > 0, tile_rows(self.qkv.shape[2], height)
        tokens, items = plan(
            spans, self.group, most_partials, window * own_items, rows, segment, self.image
        )
        tokens["full_ahead"] *= not self.causal_full_layers
        device, cache = self.cache.device, torch.full_like(self.cache, torch.nan)
        slots = torch.full_like(self.slots, self.slots[3, -1])
        for row, start, size, _ in spans:
            seen = slice(max(start - window + 1, 0) if window else 0, start + size)
            used = slots[row, seen] = self.slots[row, seen]
            cache[:, used] = self.cache[:, used]
        qkv = self.qkv[self.slots[tokens["row"].tolist(), tokens["position"].tolist()]]
        out = torch.zeros_like(qkv[:, : self.heads]).contiguous()
        partials = Partials(
            *(
                torch.full((most_partials, self.heads, width), torch.nan, device=device)
                for width in (qkv.shape[2], 2)
            )
        )
        sections = (items[:0], window_section(items)) if own_items else (items, [])
        table = torch.from_numpy(pack(tokens, *sections, next(_stamps))).to(device)
        options = {"sinks": self.sinks, "scale": self.scale, "window_items": own_items}
        options["height"] = height
        attend(out, qkv, *cache, slots, table, partials, window, segment, cap=self.cap, **options)
        return out

    def exact(self, spans, window):
        outputs = []
        for row, start, size, _ in spans:
            for position in range(start, start + size):
                both_ways = row == 1 and (window or not self.causal_full_layers)
                end = self.image.stop if both_ways and position in self.image else position + 1
                seen = self.slots[row, max(position - window + 1, 0) if window else 0 : end]
                keys, values = self.cache[:, seen].double().repeat_interleave(self.group, 2)
                query = self.qkv[self.slots[row, position], : self.heads].double()
                scores = torch.einsum("hd,khd->hk", query, keys) * self.scale
                if self.cap:
                    scores = self.cap * (scores / self.cap).tanh()
                if self.sinks is not None:
                    scores = torch.cat([scores, self.sinks[:, None]], 1)
                shares = scores.softmax(1)[:, : len(seen)]
                outputs.append(torch.einsum("hk,khd->hd", shares, values))
        return torch.stack(outputs)


MIXED = [(3, 100, 70, 0), (0, 200, 1, 0), (1, 190, 4, 140), (2, 140, 1, 140), (3, 0, 1, 0)]


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_dim", "window", "most_partials"),
    [
        (torch.bfloat16, 8, 2, 64, 0, 256),
        (torch.bfloat16, 4, 2, 64, 70, 256),
        (torch.bfloat16, 2, 2, 128, 50, 256),
        (torch.bfloat16, 2, 1, 256, 100, 1),
        slow(torch.bfloat16, 32, 8, 128, 0, 256),
        slow(torch.float16, 8, 2, 64, 0, 256),
        slow(torch.float16, 7, 1, 80, 0, 12),
        slow(torch.float16, 2, 1, 256, 100, 1),
        slow(torch.float16, 8, 1, 512, 0, 256),
        slow(torch.float32, 3, 1, 64, 0, 256),
    ],
)
def test_prefill_decode_and_shared_prefix(
    device, dtype, heads, kv_heads, head_dim, window, most_partials
):
    scene = Scene(device, dtype, heads, kv_heads, head_dim)
    found = scene.run(MIXED, window, most_partials).double()
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(found, scene.exact(MIXED, window), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "window", "cap"),
    [
        (torch.bfloat16, 128, 0, 0),
        slow(torch.bfloat16, 64, 70, 0),
        slow(torch.bfloat16, 256, 0, 2.0),
        slow(torch.float16, 80, 0, 0),
        slow(torch.float16, 512, 0, 0),
    ],
)
def test_every_height_of_tile_gives_the_same_bits(gpu, dtype, head_dim, window, cap):
    scene = Scene(gpu, dtype, 4, 1, head_dim, cap=cap)
    spans = {"tall": [(*span[:3], 0) for span in MIXED]}
    usual, *others = (
        scene.run(spans.get(each, MIXED), window, segment=256, height=each)
        for each in heights_for(scene.qkv, scene.cache)
    )
    assert usual.isfinite().all() and all(torch.equal(each, usual) for each in others)


def test_scores_in_the_millions_keep_their_denominators(gpu):
    scene = Scene(gpu, torch.bfloat16, 4, 1, 128)
    scene.qkv *= 2.0**20
    found = scene.run(MIXED[1:], segment=256).double()
    torch.testing.assert_close(found, scene.exact(MIXED[1:], 0), atol=2**-5, rtol=0)


@pytest.mark.slow
def test_sinks_take_a_share_on_the_whole_and_the_split_path(device):
    scene = Scene(device, torch.float16, 6, 2, 80, sinks=True)
    torch.testing.assert_close(scene.run(MIXED).double(), scene.exact(MIXED, 0), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "window", "sinks", "cap"),
    [
        (torch.bfloat16, 256, 100, False, 0.5),
        slow(torch.float32, 64, 0, True, 0.5),
        slow(torch.float32, 64, 0, False, 50.0),
    ],
)
def test_a_cap_bounds_the_scores_and_not_the_sinks(device, dtype, head_dim, window, sinks, cap):
    scene = Scene(device, dtype, 4, 2, head_dim, sinks, cap)
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    found = scene.run(MIXED, window).double()
    torch.testing.assert_close(found, scene.exact(MIXED, window), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("window", "sinks", "cap"), [(0, False, 0), (90, False, 0), (90, True, 0), slow(90, False, 2.0)]
)
@pytest.mark.parametrize(
    ("dtype", "head_dim"),
    [
        (torch.bfloat16, 64),
        slow(torch.bfloat16, 128),
        slow(torch.bfloat16, 256),
        slow(torch.bfloat16, 512),
        slow(torch.float16, 64),
        # Its results keep every bit of the sums, and so show any change in their order.
        (torch.float32, 64),
    ],
)
def test_a_tokens_bits_do_not_depend_on_how_its_work_is_cut(
    gpu, dtype, head_dim, window, sinks, cap
):
    scene = Scene(gpu, dtype, 2, 1, head_dim, sinks, cap)
    prefilled = scene.run([(1, 150, 70, 0)], window)[50]
    for spans, index, most_partials in [
        ([(1, 200, 1, 0)], 0, 256),
        ([(1, 200, 1, 0)], 0, 2),
        ([(1, 190, 30, 0)], 10, 256),
        ([(0, 300, 1, 0), (1, 200, 1, 140), (2, 141, 1, 140)], 1, 256),
    ]:
        assert torch.equal(scene.run(spans, window, most_partials)[index], prefilled)
    assert torch.equal(scene.run([(1, 200, 1, 0)], window, own_items=False)[0], prefilled)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "window", "causal_full_layers"),
    [
        (torch.bfloat16, 64, 30, True),
        (torch.bfloat16, 64, 0, False),
        slow(torch.bfloat16, 64, 0, True),
        slow(torch.bfloat16, 256, 100, False),
        slow(torch.float32, 64, 0, False),
        slow(torch.float32, 64, 30, False),
    ],
)
def test_an_image_is_seen_both_ways_however_it_is_cut(
    device, dtype, head_dim, window, causal_full_layers
):
    scene = Scene(device, dtype, 2, 1, head_dim)
    # It crosses a segment's end.
    scene.image, scene.causal_full_layers = range(160, 205), causal_full_layers
    whole = scene.run(spans := [(1, 145, 70, 0)], window, height="two-way")
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(whole.double(), scene.exact(spans, window), atol=tolerance, rtol=0)
    exactness = {"atol": tolerance * (device.type == "cpu"), "rtol": 0}
    torch.testing.assert_close(scene.run([(1, 205, 10, 0)], window), whole[60:], **exactness)
    # Split along its keys; after a cached part of it; and between neighbours.
    for spans, most_partials in [
        ([(1, 155, 55, 0)], 256),
        ([(1, 176, 29, 0)], 60),
        ([(0, 200, 1, 0), (1, 190, 16, 128), (2, 141, 1, 128)], 256),
    ]:
        (_, start, size, _), first = spans[len(spans) // 2], len(spans) // 2
        found = scene.run(spans, window, most_partials, height="two-way")[first : first + size]
        torch.testing.assert_close(found, whole[start - 145 :][:size], **exactness)


# In segments of 256, rows 0 to 2 share two tiles of their first one.
FORKED = [(0, 140, 1, 0), (1, 191, 1, 140), (2, 150, 1, 140)]


@pytest.mark.parametrize(
    ("dtype", "head_dim", "window", "sinks", "cap"),
    [
        (torch.bfloat16, 64, 0, False, 0),
        (torch.bfloat16, 64, 90, True, 0),
        (torch.float32, 64, 0, False, 0),
        slow(torch.float32, 64, 135, False, 2.0),
        slow(torch.bfloat16, 128, 0, False, 0),
        slow(torch.bfloat16, 256, 135, False, 0.5),
        slow(torch.bfloat16, 512, 0, False, 0),
    ],
)
def test_tokens_that_fork_have_the_bits_that_they_have_alone(
    gpu, dtype, head_dim, window, sinks, cap
):
    scene = Scene(gpu, dtype, 2, 1, head_dim, sinks, cap)
    # Two tiles of their own, of which one token needs one; and a segment after the fork's.
    for spans in FORKED, [(0, 141, 1, 0), (1, 200, 1, 140)], [(1, 300, 1, 0), (2, 250, 1, 140)]:
        assert window or (plan(spans, 2, 256, segment=256)[1]["fork"] == 128).any()
        alone = torch.cat([scene.run([span], window, segment=256) for span in spans])
        # Items that were planned with no window fork even before it.
        for own_items in {False, window > 0}:
            assert torch.equal(scene.run(spans, window, 256, own_items, 256), alone)


def test_a_nan_past_a_fork_stays_in_its_row(gpu):
    scene = Scene(gpu, torch.bfloat16, 2, 1, 64)
    sound = scene.run(FORKED, segment=256)
    scene.cache[:, scene.slots[1, 145]] = torch.nan
    found = scene.run(FORKED, segment=256)
    assert found[1].isnan().all() and torch.equal(found[::2], sound[::2])


@pytest.mark.virtual
@pytest.mark.parametrize("position", [1023, 1030])
def test_32_choices_read_their_prompts_cache_at_most_ten_times(gpu, position):
    prompt, choices, heads, kv_heads, head_dim = 1024, 32, 8, 2, 64
    spans = [(row, position, 1, (prompt - 1) * bool(row)) for row in range(choices)]
    table = torch.from_numpy(pack(*plan(spans, heads // kv_heads, 256, segment=512), [])).to(gpu)
    qkv, out, cache = (
        torch.zeros(*shape, head_dim, dtype=torch.bfloat16, device=gpu)
        for shape in ((choices, heads + 2 * kv_heads), (choices, heads), (2, prompt, kv_heads))
    )
    # Which slots are read does not change how much is.
    slots = torch.zeros(choices, position + 1, dtype=torch.int32, device=gpu)
    partials = Partials(*(torch.empty(256, heads, width, device=gpu) for width in (head_dim, 2)))

    def read():
        torch.cuda.synchronize()
        return sum(work["read"] for work in counts().values())

    before = read()
    attend(out, qkv, *cache, slots, table, partials, 0, 512)
    assert cache.nbytes < read() - before <= 10 * cache.nbytes


def test_a_window_has_no_items_before_it():
    _, items = plan([(0, 1000, 1, 0)], 4, 256, window=100)
    assert sorted(items["key_start"]) == [896, 960]


@pytest.mark.parametrize("seed", range(40))
def test_items_cover_each_tokens_keys_once_and_in_order(seed):
    rng = random.Random(seed)
    group, most_partials = rng.choice([1, 4, 7]), rng.choice([0, 10, 100, 10_000])
    segment, spans, last_end = rng.choice([64, 256, 512]), [], 0
    for row in range(rng.randint(1, 30)):
        start, size = rng.randrange(900), rng.choice([1, 1, 1, 5, 64, 65, 200])
        most = min(last_end, start + size)
        spans.append((row, start, size, rng.choice([0, most, rng.randint(0, most)])))
        last_end = start + size
    tokens, items = plan(spans, group, most_partials, segment=segment)

    ranges = [{} for _ in tokens]
    for first, count, key_start, fork, key_end, partial in items.tolist():
        assert 0 < count * group <= TILE_ROWS
        rows = range(tokens["row"][first] + 1, tokens["row"][first + count - 1] + 1)
        assert all(fork <= spans[row][3] for row in rows)
        if fork != key_end:
            assert key_start < fork < key_end == key_start + segment and fork % KEY_TILE == 0
            end = min(tokens["position"][first : first + count].max() + 1, key_end)
            assert (count - 1) * -(-(end - fork) // KEY_TILE) * KEY_TILE <= fork - key_start
        for token in range(first, first + count):
            assert partial not in ranges[token]
            ranges[token][partial] = (key_start, key_end)
    stored = []
    for token, own in zip(tokens, ranges, strict=True):
        starts, ends = zip(*(own[partial] for partial in range(token["partials"])), strict=True)
        assert starts == (0, *ends[:-1]) and starts[-1] <= token["position"] < ends[-1]
        assert all(end - start == segment for start, end in zip(starts[1:], ends[1:], strict=True))
        if len(own) > 1:
            stored += range(token["first_partial"], token["first_partial"] + len(own))
    assert stored == list(range(len(stored))) and len(stored) <= most_partials


def test_a_shared_prefix_is_read_once_for_a_whole_tile():
    _, items = plan([(row, 200, 1, 192 * bool(row)) for row in range(16)], 4, 256)
    on_prefix = items[items["key_end"] <= 192]
    assert on_prefix["tokens"].tolist() == [16, 16, 16]


def test_siblings_fork_from_each_other_and_not_from_a_job_that_shares_less():
    shared = [0, 1000, 1000, 700, 1000, 1000]
    _, items = plan([(row, 1010, 1, each) for row, each in enumerate(shared)], 4, 256, segment=512)
    last = np.sort(items[items["partial"] == 1])
    assert last[["first_token", "tokens", "fork"]].tolist() == [(0, 3, 960), (3, 3, 960)]
