"""One pool for two sizes: blocks, which a cache group takes whole, and the pages cut from them."""

from collections import OrderedDict

from .pages import PagePool, Pool

# Pages spread to another block only while free blocks hold this many times the loose pages.
_SPREAD = 4


def _label(block: int) -> bytes:
    """What a block of cached pages is published under. It is shorter than any real digest."""
    return block.to_bytes(4)


class BlockPool(Pool):
    """The main pages, cut from `blocks`, of which a window page or a recurrent state is one.

    A held page pins its block, whose other pages are then *loose*: free, but only as pages. A
    block with no held page can serve either kind, and is evicted whole, least recently used first.
    """

    def __init__(self, blocks: int, block_pages: int) -> None:
        super().__init__(blocks * block_pages)
        self.block_pages = block_pages
        self.blocks = PagePool(blocks, self._evict)
        self._held_in = [0] * blocks
        self._loose = 0
        # Pinned blocks with loose pages, least recently used first.
        self._roomy: OrderedDict[int, None] = OrderedDict()
        # The block that is being filled, and its next pages, last first.
        self._filling = -1
        self._coming: list[int] = []
        # The blocks that were last asked for, which pages leave alone if they can.
        self._wanted = 0

    @property
    def free(self) -> int:
        return self._loose + self.blocks.free * self.block_pages

    def has_room(self, found: list[int], pages: int, blocks: int) -> bool:
        self._wanted = blocks
        size, free_blocks, loose = self.block_pages, self.blocks.free - blocks, self._loose
        if found:
            pinned = [self._held_in[block] for block in {page // size for page in found}].count(0)
            free_blocks -= pinned
            loose += pinned * size - self.count_unheld(found)
        return free_blocks >= 0 and pages <= loose + free_blocks * size

    def take(self) -> int:
        coming = self._coming
        # The prefix cache may have given some out since.
        while coming and self._holders[coming[-1]]:
            coming.pop()
        if not (coming and self._held_in[self._filling]):
            self._choose_block()
        page, block = self._coming.pop(), self._filling
        if page in self._digest_of:
            self.withdraw([page])
        self._holders[page] = 1
        self._count_held(block)
        return page

    def _choose_block(self) -> None:
        """Leaves pages in `_coming`, and their block held."""
        if not self._may_spread():
            self._filling = block = next(iter(self._roomy))
            loose = [page for page in self._pages_of(block) if not self._holders[page]]
            self._coming = sorted(loose, key=lambda page: page not in self._digest_of)
        elif self._coming:
            self.blocks.hold([self._filling])
        else:
            self._filling = self.blocks.take()
            self._coming = [*reversed(self._pages_of(self._filling))]

    def _may_spread(self) -> bool:
        """Spreading spares the prefix cache, but a few long jobs could pin every block by it."""
        spare = (self.blocks.free - self._wanted) * self.block_pages
        return not self._loose or _SPREAD * self._loose < spare

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            if self._holders[page] == 1:
                if not self._held_in[block := page // self.block_pages]:
                    self.blocks.hold([block])
                self._count_held(block)

    def _count_held(self, block: int) -> None:
        held = self._held_in[block] = self._held_in[block] + 1
        self._loose -= 1
        if held == 1:
            self._roomy[block] = None
            self._loose += self.block_pages
        if held == self.block_pages:
            del self._roomy[block]

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            self._held_in[block := page // self.block_pages] -= 1
            self._loose += 1
            self._roomy.pop(block, None)
            if self._held_in[block]:
                self._roomy[block] = None
            else:
                self._unpin(block)

    def _unpin(self, block: int) -> None:
        self._loose -= self.block_pages
        if self._digest_of.keys().isdisjoint(self._pages_of(block)):
            self.blocks.withdraw([block])
            self._stop_filling(block)
        else:
            self.blocks.publish([block], [_label(block)])
        self.blocks.release([block])

    def _evict(self, block: int, digest: bytes) -> None:
        if digest == _label(block):
            self.withdraw(self._pages_of(block))
            self._stop_filling(block)

    def _stop_filling(self, block: int) -> None:
        if block == self._filling:
            self._coming = []

    def _pages_of(self, block: int) -> range:
        return range(block * self.block_pages, (block + 1) * self.block_pages)

    def withdraw_all(self) -> None:
        super().withdraw_all()
        self.blocks.withdraw_all()
        self._coming = []
