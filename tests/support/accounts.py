"""Holds the scheduler's accounts to what its stems and sequences really hold."""


def check_accounts(scheduler):
    """Nothing has leaked, and no memory is held as two things."""
    groups, manager, pool = scheduler.groups, scheduler.cache_manager, scheduler.cache_manager.pool
    running = [sequence for group in groups for sequence in group.running]
    assert len({sequence.row for sequence in running}) == len(running) == manager.running
    holders = [*running, *(group.stem for group in groups if group.stem)]
    pages, blocks = {page for holder in holders for page in holder.pages}, set()
    for each in manager.cache_groups:
        assert each.held.keys() == set(holders)
        blocks = {block for holder in holders for block in each.held[holder] if block >= 0}
        blocks |= {slot for slot, _ in getattr(each, "_checkpoints", ())}
        pinned = {page // pool.block_pages for page in pages}
        assert not pinned & blocks, "an overlap"
        assert len(pinned) + len(blocks) + each.pool.free == each.pool.total
    assert len(pages) + len(blocks) * pool.block_pages + pool.free == pool.total
