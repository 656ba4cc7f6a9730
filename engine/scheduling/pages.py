"""Who holds each page of the cache, and which pages a later prompt can find again."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable

from ..plan import PAGE_SIZE, integers

_PAGE_BYTES = 4 * PAGE_SIZE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def salted(salt: bytes, more: bytes) -> bytes:
    """A salt that also covers `more`. It takes another hash than pages do, so it can equal none."""
    return hashlib.blake2s(more, key=salt).digest()


def extend_digests(digests: list[bytes], tokens: list[int], pages: int, salt: bytes) -> None:
    """Appends prefix-cache keys to `digests` until each of `pages` pages has one.

    A digest covers its page's tokens, all before them, and the salt.
    """
    content = integers(tokens[len(digests) * PAGE_SIZE : pages * PAGE_SIZE]).tobytes()
    digest = digests[-1] if digests else salt
    for at in range(0, len(content), _PAGE_BYTES):
        digest = hashlib.sha256(digest + content[at : at + _PAGE_BYTES]).digest()
        digests.append(digest)


class PagePool:
    """Reference-counted pages with an LRU prefix cache: what vLLM calls a block pool."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        self._blank = list(range(total - 1, -1, -1))
        # Unheld pages that can still be found, least recently used first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_digest[self._digest_of.pop(page)]
        self._holders[page] = 1
        return page

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix. They are not yet held."""
        pages = []
        for digest in digests:
            if (page := self._by_digest.get(digest)) is None:
                break
            pages.append(page)
        return pages

    def count_unheld(self, pages: list[int]) -> int:
        return sum(not self._holders[page] for page in pages)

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

    def publish(self, pages: list[int], digests: list[bytes]) -> None:
        for page, digest in zip(pages, digests, strict=True):
            if digest not in self._by_digest and page not in self._digest_of:
                self._by_digest[digest] = page
                self._digest_of[page] = digest

    def withdraw(self, pages: list[int]) -> None:
        """Makes held pages unfindable."""
        for page in pages:
            if (digest := self._digest_of.pop(page, None)) is not None:
                del self._by_digest[digest]

    def withdraw_all(self) -> None:
        self._blank += self._idle
        self._idle, self._by_digest, self._digest_of = OrderedDict(), {}, {}
