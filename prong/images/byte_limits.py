"""The bytes that one chat's images may take, and those that all chats may hold together."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from prong.engine.errors import FieldError
from prong.jobs import limits


class ByteCount:
    """Counts the files of one chat's images as they arrive."""

    def __init__(self) -> None:
        self._by_field = Counter[str]()
        self.total = 0

    def add(self, size: int, field: str) -> None:
        self.check(size, field)
        self._by_field[field] += size
        self.total += size

    def check(self, size: int, field: str) -> None:
        """Raises FieldError if so many more bytes of this image would pass a limit."""
        if self._by_field[field] + size > (most := limits.MAX_IMAGE_BYTES):
            raise FieldError(field, f"the image is over {most / 1e6:g} MB; send a smaller file")
        if self.total + size > (most := limits.MAX_CHAT_IMAGE_BYTES):
            problem = f"the chat's images are over {most / 1e6:g} MB together; send smaller files"
            raise FieldError(field, problem)


class ByteBudget:
    """Memory that the tasks of one event loop reserve, in the order that they ask."""

    def __init__(self, size: int) -> None:
        self._free = size
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def reserved(self, size: int) -> AsyncIterator[Callable[[int], None]]:
        """Holds `size` bytes. It gives a function that lowers that to what was needed."""

        def keep(needed: int) -> None:
            nonlocal size
            self._free, size = self._free + size - needed, needed
            self._freed.set()

        if size:
            async with self._turn:
                while self._free < size:
                    self._freed.clear()
                    await self._freed.wait()
                self._free -= size
        try:
            yield keep
        finally:
            keep(0)
