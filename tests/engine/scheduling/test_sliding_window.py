"""The scheduler alone, against a cache that remembers which text each slot was written for."""

import os
import random
from itertools import product

import pytest

from prong.engine.plan import PAGE_SIZE
from prong.engine.scheduling import sliding_window as window_pages
from prong.engine.scheduling.blocks import BlockPool
from prong.engine.scheduling.kv_cache_manager import KVCacheManager
from prong.engine.scheduling.scheduler import Scheduler
from prong.engine.scheduling.sequence_group import Call, Prompt, Sequence, SequenceGroup
from prong.engine.scheduling.sliding_window import SlidingWindowCache, least_pages
from tests.support.accounts import check_accounts

KINDS = ("full", "window")


class Guesser:
    def propose(self, output_ids, assumed, unseen, most, to_beat):
        return [1] * most


class Ledger:
    def __init__(self, window, blocks, prefill_tokens, block_pages=4, draft_tokens=0):
        pool = BlockPool(blocks, block_pages)
        self.window, self.side = window, SlidingWindowCache(pool, window, prefill_tokens)
        self.cache_manager = KVCacheManager(pool, 8, True, [self.side])
        self.scheduler = Scheduler(self.cache_manager, prefill_tokens, draft_tokens)
        # By kind and row, the slot at each position; and what was last written at each address.
        self.slots, self.written = {}, {}
        self.rng = random.Random(0)

    @property
    def held(self):
        return len({page for pages in self.side.held.values() for page in pages if page >= 0})

    def add(self, prompt, max_tokens, size=1, beams=False):
        sequences = [Sequence(index, guesser=None if beams else Guesser()) for index in range(size)]
        call = Call(size, len(prompt))
        self.scheduler.add(
            group := SequenceGroup(call, Prompt(prompt), max_tokens, sequences, beams)
        )
        return group

    def step(self):
        step = self.scheduler.plan()
        self._forward(step.forward)
        check_accounts(self.scheduler)
        for group, ready in step.ready.items():
            if group.lockstep:
                self._follow_parents(group)
            for sequence in ready:
                accepted = sequence.draft[: self.rng.randint(0, len(sequence.draft))]
                sequence.output_ids += [*accepted, self.rng.randrange(2, 4)]
                sequence.computed += len(accepted)
                sequence.drawn += len(accepted)
                if sequence.drawn == group.max_tokens:
                    self.scheduler.finish(group, sequence)
            if not group.running and not group.waiting:
                self.scheduler.remove(group)
        return len(step.forward.token_ids)

    def _addresses(self, kind, page, at):
        """A window page lies over a whole block of pages."""
        size = self.cache_manager.pool.block_pages
        pages = range(page * size, (page + 1) * size) if kind == "window" else [page]
        return [(each, at) for each in pages]

    def _forward(self, plan):
        groups = {group.number: group for group in self.scheduler.groups}
        for rows, *both in plan.fills:
            for row, (kind, pages) in product(rows, zip(KINDS, both, strict=True)):
                self.slots[kind, row] = dict(enumerate(product(pages, range(PAGE_SIZE))))
        listed, ids, reads = (
            zip(plan.pages, plan.window_pages, strict=True),
            iter(plan.token_ids),
            [],
        )
        for row, start, count, number, *_ in plan.span_columns().T.tolist():
            (sequence,) = (each for each in groups[number].running if each.row == row)
            text = groups[number].tokens(sequence, 0, start) + [next(ids) for _ in range(count)]
            hashes = [0]
            for token in text:
                hashes.append(hash((hashes[-1], token)))
            for position in range(start, start + count):
                if position == start or not position % PAGE_SIZE:
                    pages = next(listed)
                for kind, page in zip(KINDS, pages, strict=True):
                    slot = (page, position % PAGE_SIZE)
                    self.slots.setdefault((kind, row), {})[position] = slot
                    for address in self._addresses(kind, *slot):
                        self.written[address] = kind, hashes[position + 1]
            oldest = max(start - self.window + 1, 0)
            reads.append(("window", row, range(oldest, start + count), hashes))
            reads.append(("full", row, range(start + count), hashes))
        for kind, row, positions, hashes in reads:
            for at in positions:
                for address in self._addresses(kind, *self.slots[kind, row][at]):
                    assert self.written[address] == (kind, hashes[at + 1])

    def _follow_parents(self, group):
        parents = self.rng.choices(group.running, k=group.size)
        copies = [
            ([dict(self.slots[kind, each.row]) for kind in KINDS], list(each.output_ids))
            for each in parents
        ]
        for sequence, (tables, output_ids) in zip(group.running, copies, strict=True):
            sequence.output_ids = output_ids
            for kind, table in zip(KINDS, tables, strict=True):
                self.slots[kind, sequence.row] = table

    def drain(self):
        idle = 0
        while self.scheduler.groups:
            idle = 0 if self.step() else idle + 1
            assert idle < 3
        assert self.held == 0


@pytest.mark.parametrize("seed", range(int(os.environ.get("PRONG_SIMULATIONS", 12))))
def test_every_window_holds_its_own_text_in_the_smallest_pool(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(window_pages, "SHORT_SPAN", rng.choice([1, 20, 512]))
    window, prefill_tokens = rng.choice([1, 16, 17, 30, 65]), rng.choice([7, 32, 100])
    block_pages = rng.choice([1, 3, 10])
    blocks = -(-39 // block_pages) + least_pages(window, prefill_tokens, 600)
    blocks += rng.choice([0, 0, 5, 40])
    ledger = Ledger(window, blocks, prefill_tokens, block_pages, draft_tokens=rng.choice([0, 40]))
    prefixes = [rng.choices(range(4), k=400) for _ in range(2)]
    turns = []
    for _ in range(12):
        prompt = rng.choice(prefixes)[: rng.randrange(400)] + [3] * rng.randint(1, 50)
        if turns and rng.random() < 0.3:
            earlier, sequence = rng.choice(turns)
            prompt = (earlier + sequence.output_ids)[: rng.randint(1, 450)]
        size, beams, length = rng.choice([1, 1, 2, 4]), rng.random() < 0.3, rng.choice([1, 20, 150])
        if beams:
            length = min(length, ledger.cache_manager.longest_beams(len(prompt), size))
        if length:
            group = ledger.add(prompt, length, size, beams)
            turns.append((prompt, group.waiting[0]))
        for _ in range(rng.randrange(30)):
            ledger.step()
        if length and group.running and rng.random() < 0.3:
            ledger.scheduler.remove(group)
    ledger.drain()


def test_a_long_sequence_holds_about_a_window():
    ledger = Ledger(window=128, blocks=1000, prefill_tokens=256)
    group = ledger.add(list(range(3000)), 300)
    while ledger.step() > 1:
        assert ledger.held <= (128 + 256) // PAGE_SIZE + 3
    while group.running:
        assert ledger.held <= 128 // PAGE_SIZE + 1
        assert ledger.cache_manager.pool.total - ledger.cache_manager.pool.free > 3000 // PAGE_SIZE
        ledger.step()


def test_the_next_turn_of_a_long_chat_is_cached():
    ledger = Ledger(window=64, blocks=60, prefill_tokens=64)
    first = ledger.add(list(range(1000)), 100)
    (sequence,) = first.waiting
    ledger.drain()
    ledger.add(first.prompt + sequence.output_ids + [7] * 20, 1)
    ledger.drain()
    assert ledger.cache_manager.cached_tokens == 1099 // PAGE_SIZE * PAGE_SIZE
