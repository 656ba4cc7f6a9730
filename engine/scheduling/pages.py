"""Who holds each page of the cache, and which pages a later prompt can find again."""

import hashlib
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping

from ..plan import PAGE_SIZE, integers

_PAGE_BYTES = 4 * PAGE_SIZE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def salted(salt: bytes, more: bytes) -> bytes:
    """A salt that also covers `more`. It takes another hash than pages do, so it can equal none."""
    return hashlib.blake2s(more, key=salt).digest()


def extend_digests(
    digests: list[bytes], tokens: list[int], pages: int, salt: bytes, marks: Mapping[int, bytes]
) -> None:
    """Appends prefix-cache keys to `digests` until each of `pages` pages has one.

    A digest covers its page's tokens, all before them, the salt, and their pages' `marks`.
    """
    content = integers(tokens[len(digests) * PAGE_SIZE : pages * PAGE_SIZE]).tobytes()
    digest = digests[-1] if digests else salt
    for at in range(0, len(content), _PAGE_BYTES):
        page = content[at : at + _PAGE_BYTES] + marks.get(len(digests), b"")
        digest = hashlib.sha256(digest + page).digest()
        digests.append(digest)


class Pool(ABC):
    """Reference-counted pages, and a prefix cache of those that have digests."""

    # How many pages' memory one of a cache group's blocks takes.
    block_pages = 0

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        self._by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    @abstractmethod
    def free(self) -> int:
        """How many pages can be taken, at the prefix cache's cost."""

    @abstractmethod
    def take(self) -> int: ...

    @abstractmethod
    def hold(self, pages: list[int]) -> None:
        """Adds a holder to pages that are held already, or were just found."""

    @abstractmethod
    def release(self, pages: list[int]) -> None: ...

    @abstractmethod
    def has_room(self, found: list[int], pages: int, blocks: int) -> bool:
        """Whether `found` can be held, and then that many pages and blocks taken, in any order."""

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix. They are not yet held."""
        pages = []
        for digest in digests:
            if (page := self._by_digest.get(digest)) is None:
                break
            pages.append(page)
        return pages

    def count_unheld(self, pages: list[int]) -> int:
        return [self._holders[page] for page in pages].count(0)

    def publish(self, pages: list[int], digests: list[bytes]) -> None:
        for page, digest in zip(pages, digests, strict=True):
            if digest not in self._by_digest and page not in self._digest_of:
                self._by_digest[digest] = page
                self._digest_of[page] = digest

    def withdraw(self, pages: Iterable[int]) -> None:
        """Makes held pages unfindable."""
        for page in pages:
            if (digest := self._digest_of.pop(page, None)) is not None:
                del self._by_digest[digest]

    def withdraw_all(self) -> None:
        self._by_digest, self._digest_of = {}, {}


class PagePool(Pool):
    """Pages of one size, of which the least recently used is evicted: vLLM's block pool."""

    def __init__(self, total: int, on_evict: Callable[[int, bytes], None] | None = None) -> None:
        """`on_evict` is told each evicted page, and its digest."""
        super().__init__(total)
        self._on_evict = on_evict
        self._blank = list(range(total - 1, -1, -1))
        # Unheld pages that can still be found, least recently used first.
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def has_room(self, found: list[int], pages: int, blocks: int) -> bool:
        return not blocks and pages + (self.count_unheld(found) if found else 0) <= self.free

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_digest[digest := self._digest_of.pop(page)]
            if self._on_evict:
                self._on_evict(page, digest)
        self._holders[page] = 1
        return page

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1

    def release(self, pages: list[int]) -> None:
        # Last first: a prefix stays usable for longest when it is evicted from its end.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._digest_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def withdraw_all(self) -> None:
        super().withdraw_all()
        self._blank += self._idle
        self._idle = OrderedDict()
