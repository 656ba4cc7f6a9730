"""The drafting stage, which runs before a step's forward pass. Its calls only queue work."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from prong.kernels.attention_tiles import Height
from prong.kernels.drafts import LANE, aim_draws, find_frontiers, spread_logits
from prong.kernels.embed import embed
from prong.kernels.linear import linear
from prong.kernels.soft_cap import soft_cap
from prong.kernels.tables import DRAWN_POSITIONS, Records, pack

from ..device.graphs import bucket, buckets
from ..device.transfer import Fence, Mirror, Uploader, clear_table
from ..execution.plan_uploader import PlanUploader
from ..execution.runner import DecoderRunner
from ..models.decoder import Decoder
from ..models.layers.rope import rope_table
from ..models.layers.stream import ResidualStream
from ..models.network import Network
from ..plan import (
    PAGE_SIZE,
    STILL_ON_DEVICE,
    DrafterProfile,
    DraftLane,
    DraftPlan,
    DrawPlan,
    ForwardPlan,
)
from .buffers import DraftSizes, allocate_draft_buffers
from .files import DraftLength
from .heads import Head, MtpHead
from .weights import DraftNetwork

# On a GPU, a layer's launches take about as long as reading this much.
_LAUNCH_BYTES = 50_000_000


@dataclass(slots=True)
class PendingDrafts:
    """Drafts that are queued on the device. They are read where the model's pass will read them."""

    fence: Fence
    lanes: list[DraftLane]
    next_tokens: Records

    def tokens(self, lane: int, position: int) -> list[int]:
        """Waits for a lane's draft, which begins at that position."""
        self.fence.wait()
        own = self.lanes[lane]
        drawn = self.next_tokens[own.row].tolist()
        return [drawn[at % DRAWN_POSITIONS] for at in range(position, position + own.length)]


class DraftStage:
    """Runs a smaller model or a head beside a runner, on its rows, its slots and its sampler."""

    def __init__(self, network: DraftNetwork, runner: DecoderRunner, length: DraftLength) -> None:
        capacity, model = runner.capacity, runner.decoder.network
        self.network, self._runner, self._own = network, runner, network.builder.model
        self._head = head = network if isinstance(network, Head) else None
        self._sizes = sizes = DraftSizes.of(capacity, head is not None)
        vocab_size = model.builder.model.vocab_size
        self._buffers = own = allocate_draft_buffers(network, vocab_size, capacity, runner.device)
        self.cache = replace(runner.decoder.cache, window_stride=PAGE_SIZE, **own.planes)
        self._plans = PlanUploader(
            self._own, replace(capacity, partials=sizes.partials),
            replace(runner.buffers, table=own.table, cache=self.cache, scratch=own.scratch),
        )  # fmt: skip
        self._upload_lanes, self._upload_following = Uploader(own.lanes), Uploader(own.following)
        self._next_tokens = Mirror(self.cache.next_tokens)
        if isinstance(network, Network):
            self._decoder = Decoder(
                network, self.cache, own.scratch, capacity.context, capacity.segment
            )
            ids = torch.arange(vocab_size, dtype=torch.int32, device="cpu")
            own_ids = ids.where(ids < self._own.vocab_size, -1).to(runner.device)
            self._own_ids = own_ids if len(own.logits) else None
        else:
            self._own_ids, self._angles = network.own_ids, self._angles_of(network)
            runner.inserts.append(self)
        self.profile = DrafterProfile(
            is_head=head is not None,
            cost=self._pass_bytes(network) / self._pass_bytes(model),
            longest_draft=length.longest,
            is_adaptive=length.is_adaptive,
            most_lanes=sizes.lanes,
            most_catch_up=sizes.catch_up,
            tokens_are_costly=model.builder.model.experts is not None,
        )

    def _angles_of(self, head: Head) -> dict[int, Tensor]:
        """A head takes the model's tables of tokens, so it needs as many rows of angles."""
        models = self._runner.decoder.angles
        if isinstance(head, MtpHead):
            return models
        rows, shapes = max(map(len, models.values())), self._own.head_shapes
        return {key: rope_table(each, rows).to(self._runner.device) for key, each in shapes.items()}

    def _pass_bytes(self, network: DraftNetwork) -> float:
        """What one token's pass reads, and the like for its launches."""
        own, matrices = network.builder.model, [each.matrix for each in network.builder.projections]
        share = own.experts.chosen / own.experts.count if own.experts else 1
        launches = own.layers * _LAUNCH_BYTES * (self._runner.device.type != "cpu")
        return launches + sum(
            each.values.nbytes * (share if each.values.dim() > 2 else 1)
            for each in (*matrices, network.head_matrix)
        )

    def load_kernels(self) -> None:
        """Launches every variant on empty tables. The runner must have done so already."""
        own, heights = self._buffers, self._plans.heights
        clear_table(own.table)
        clear_table(own.lanes)
        self._find_frontiers()
        for tokens in buckets(self._sizes.tokens):
            self._forward(tokens, "usual")
        for height in heights:
            self._forward(bucket(1, self._sizes.tokens), height)
        for lanes in buckets(self._sizes.lanes):
            self._runner.sampler.draw_from(self, lanes)
        if self._head:
            layers, table = range(len(self._head.model.layers) + 1), self._runner.buffers.table
            stream = self._runner.decoder.stream(table, 1, "usual")
            for index in layers:
                self.before_layer(stream, index)
            for tokens in buckets(self._runner.capacity.tokens):
                self._follow(self._head, tokens)

    def draft(self, plan: DraftPlan, draws: DrawPlan) -> PendingDrafts | None:
        """Leaves each lane's draft after its frontier, among the drawn tokens."""
        graphs, sampler, most = self._runner.graphs, self._runner.sampler, self._sizes.tokens
        if plan.catch_up.token_ids:
            shape = bucket(len(plan.catch_up.token_ids), most), self._plans.upload(plan.catch_up)
            graphs.run(("catch up", *shape), partial(self._forward, *shape))
        if not plan.lanes:
            return None
        shape = bucket(len(plan.window.token_ids), most), self._plans.upload(plan.window)
        lanes = bucket(len(plan.lanes), self._sizes.lanes)
        self._upload_lanes(_lane_table(plan.lanes))
        sampler.upload_plain(draws)
        graphs.run("frontiers", self._find_frontiers)

        def one_pass() -> None:
            self._forward(*shape)
            sampler.draw_from(self, lanes)

        for _ in range(max(lane.length for lane in plan.lanes)):
            graphs.run(("draft", lanes, *shape), one_pass)
        drawn = self._next_tokens.download(max(lane.row for lane in plan.lanes) + 1)
        return PendingDrafts(Fence(self._runner.device), plan.lanes, drawn)

    def follow(self, plan: ForwardPlan) -> None:
        """After a step's draws: a head caches the keys of all its tokens, whoever drafts."""
        if self._head and plan.token_ids:
            following = np.full(len(plan.token_ids), STILL_ON_DEVICE, np.int32)
            for first, ids in plan.following:
                following[first : first + len(ids)] = ids
            self._upload_following(following)
            tokens = bucket(len(following), self._runner.capacity.tokens)
            self._runner.graphs.run(("follow", tokens), partial(self._follow, self._head, tokens))

    def abandon_step(self) -> None:
        if routes := self._buffers.scratch.routes:
            routes.counts.zero_()

    def before_layer(self, stream: ResidualStream, index: int) -> None:
        assert self._head
        self._head.read(self._stream(stream.table, stream.tokens), stream, index)

    def score(self, logits: Tensor, draw_table: Tensor) -> None:
        own, buffers, head, lanes = self._own, self._buffers, self._head, len(logits)
        hidden, normed = (buffers.scratch.buffers[name] for name in ("hidden", "normed"))
        aim_draws(
            normed[:lanes], hidden, (self.network.norm, own.norm_eps, own.traits.norm_offset),
            buffers.progress, buffers.lanes, draw_table,
            *((buffers.inputs, head.carries_normed) if head else (None, False)),
        )  # fmt: skip
        out, matrix = (
            logits if self._own_ids is None else buffers.logits[:lanes],
            self.network.head_matrix,
        )
        # It counts by the lanes' table, since a matmul reads that before the last kernel has ended.
        linear(out, normed[:lanes], matrix, None, buffers.lanes, gain=own.logit_multiplier)
        if own.logit_cap:
            soft_cap(out, buffers.lanes, own.logit_cap)
        if self._own_ids is not None:
            spread_logits(logits, out, self._own_ids, draw_table)

    def _stream(self, table: Tensor, tokens: int, height: Height = "usual") -> ResidualStream:
        scratch, segment = self._buffers.scratch, self._runner.capacity.segment
        return ResidualStream(
            self._own, self.cache, scratch, self._angles, segment, table, tokens, height
        )

    def _find_frontiers(self) -> None:
        own = self._buffers
        carry = (own.scratch.buffers["features"], own.inputs) if self._head else None
        find_frontiers(own.progress, own.lanes, self.cache.next_tokens, carry)

    def _forward(self, tokens: int, height: Height) -> None:
        table, head, cache = self._buffers.table, self._head, self.cache
        if head is None:
            return self._decoder.forward(table, tokens, height)
        stream, features = self._stream(table, tokens, height), self._buffers.inputs[:tokens]
        # For its notes of slots and tokens, which attention and penalties read.
        embed(
            stream.hidden,
            head.embedding,
            table,
            cache.slot_table,
            cache.slot_tokens,
            cache.next_tokens,
        )
        head.cache_keys(stream, features, None)
        head.predict(stream, features)
        stream.settle()

    def _follow(self, head: Head, tokens: int) -> None:
        stream = self._stream(self._runner.buffers.table, tokens)
        head.make_features(stream)
        head.cache_keys(stream, stream[head.features], self._buffers.following)


def _lane_table(lanes: list[DraftLane]) -> Records:
    records = [
        (
            row,
            base,
            len(guesses),
            length,
            first,
            source,
            guesses + [0] * (DRAWN_POSITIONS - len(guesses)),
        )
        for row, base, guesses, length, first, source in lanes
    ]
    return pack(np.array(records, LANE), np.empty(0, LANE), [])
