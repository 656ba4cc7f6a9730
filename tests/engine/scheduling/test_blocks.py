"""Pages, window pages and recurrent states in one pool."""

import os
import random

import pytest

from prong.engine.execution.capacity import Capacity
from prong.engine.scheduling.blocks import BlockPool
from tests.support.accounts import check_accounts
from tests.support.host_scheduler import HostScheduler

SEEDS = range(int(os.environ.get("PRONG_SIMULATIONS", 10)))


def smallest(context, block_pages, window=0, prefill_tokens=256, more_blocks=0):
    asked = Capacity(0, 64, context, prefill_tokens, block_pages=block_pages, window=window)
    return asked.holding(context // 16 + 1, asked.least_blocks + more_blocks)


def text(number, length):
    return [number] * length


@pytest.mark.parametrize("seed", SEEDS)
def test_what_is_promised_can_be_taken_and_what_is_found_is_intact(seed):
    rng = random.Random(seed)
    size = rng.choice([1, 2, 7])
    pool, memory, holdings, digests = BlockPool(12, size), {}, [], [b"none"]
    for number in range(600):
        if holdings and rng.random() < 0.45:
            kind, unit = holdings.pop(rng.randrange(len(holdings)))
            kind.release([unit])
            continue
        wanted = rng.choice(digests[-40:])
        found, counts = pool.find([wanted]), (rng.randrange(size + 2), rng.randrange(3))
        assert all(memory[page] == wanted for page in found)
        assert all(memory[block * size] == wanted for block in pool.blocks.find([wanted]))
        if not pool.has_room(found, *counts):
            assert holdings
            continue
        pool.hold(found)
        holdings += [(pool, page) for page in found]
        for kind in rng.sample([pool] * counts[0] + [pool.blocks] * counts[1], sum(counts)):
            unit, digest = kind.take(), f"digest {number} {len(digests)}".encode()
            holdings.append((kind, unit))
            covered = [unit] if kind is pool else range(unit * size, (unit + 1) * size)
            memory |= dict.fromkeys(covered, digest)
            if rng.random() < 0.7:
                kind.publish([unit], [digest])
                digests.append(digest)
        pages = {unit for kind, unit in holdings if kind is pool}
        blocks = [unit for kind, unit in holdings if kind is not pool]
        assert len({*blocks} - {page // size for page in pages}) == len(blocks)
        assert pool.free == pool.total - len(pages) - size * len(blocks)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_job_ends_in_the_smallest_pool(seed):
    rng, context = random.Random(seed), 640
    window = rng.choice([0, 0, 20, 100])
    capacity = smallest(context, rng.choice([1, 5, 12]), window, rng.choice([16, 700]), seed % 3)
    scheduler = HostScheduler(capacity)
    for _ in range(25):
        prompt = text(rng.randrange(3), rng.randrange(600)) + text(rng.randrange(9), 20)
        size, beams = rng.choice([1, 1, 3]), rng.random() < 0.2
        length = min(rng.choice([1, 40, 200]), context - len(prompt))
        if beams:
            length = min(length, scheduler.cache_manager.longest_beams(len(prompt), size))
        if length:
            scheduler.submit(prompt, length, size, beams)
        for _ in range(rng.randrange(60)):
            scheduler.step()
            check_accounts(scheduler)
    scheduler.drain()
    assert scheduler.cache_manager.free_share == 1


@pytest.mark.parametrize("window", [0, 64])
def test_the_memory_of_one_long_job_serves_many_short_ones_and_back(window):
    capacity = smallest(16_000, block_pages=10, window=window)
    scheduler = HostScheduler(capacity)
    for turn in range(2):
        scheduler.submit(text(turn, 15_990), 10)
        scheduler.drain()
        for job in range(100):
            scheduler.submit(text(1000 * turn + job + 2, 80), 48)
        assert scheduler.drain() >= capacity.jobs_at_once(128) > 15


def test_a_prefix_that_is_scattered_over_every_block_is_given_up():
    scheduler = HostScheduler(smallest(160, block_pages=4))
    pool, first = scheduler.cache_manager.pool, scheduler.submit(text(1, 100), 1)
    scheduler.drain()
    pool.withdraw_all()
    state, pages = pool.blocks.take(), [pool.take() for _ in range(pool.free)]
    pool.publish(pages[::4], first.digests[:4])
    pool.blocks.publish([state], first.digests[3:4])
    pool.release(pages)
    pool.blocks.release([state])
    scheduler.submit(text(1, 100), 1)
    scheduler.drain()
    assert scheduler.cache_manager.cached_tokens == 0


def test_long_jobs_among_short_ones_do_not_pin_the_blocks():
    capacity = smallest(48_000, block_pages=100)
    scheduler, rng, running = HostScheduler(capacity), random.Random(0), []
    for job in range(4):
        scheduler.submit(text(job, 10), 3000)
    for _ in range(2500):
        while len(scheduler.groups) < 40:
            scheduler.submit(text(rng.randrange(10**9), rng.randrange(100, 900)), 100)
        running.append(len(scheduler.step().ready))
    assert sum(running[-500:]) / 500 > 0.85 * capacity.jobs_at_once(800)
