"""Images' features in host memory, within one bound for the jobs that hold them and the cache."""

import math
import threading
from collections import OrderedDict
from collections.abc import Mapping
from weakref import WeakValueDictionary

import torch
from torch import Tensor


class FeatureCache:
    """Each image's rows by its digest. They count until nothing refers to them, and those that no
    job holds are kept until their room is needed. Any thread may use it."""

    def __init__(self, most_bytes: int, row_shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.most_tokens = most_bytes // (math.prod(row_shape) * dtype.itemsize)
        self._row_shape, self._dtype = row_shape, dtype
        self._lock = threading.Lock()
        self._alive: WeakValueDictionary[bytes, Tensor] = WeakValueDictionary()
        self._filled: WeakValueDictionary[bytes, Tensor] = WeakValueDictionary()
        # The least recently used first.
        self._kept: OrderedDict[bytes, Tensor] = OrderedDict()

    def claim(self, tokens: Mapping[bytes, int]) -> dict[bytes, Tensor] | None:
        """Rows for images of so many tokens, or None while jobs hold too much. It gives all or
        none, so no two jobs can wait for each other."""
        with self._lock:
            found = {each: rows for each in tokens if (rows := self._alive.get(each)) is not None}
            new = [each for each in tokens if each not in found]
            excess = sum(map(len, self._alive.values())) - self.most_tokens
            excess += sum(tokens[each] for each in new)
            for digest in list(self._kept):
                if excess <= 0:
                    break
                size = len(self._kept.pop(digest))
                if (held := self._alive.get(digest)) is None:
                    excess -= size
                else:
                    self._kept[digest] = held
            if excess > 0:
                return None
            for each in new:
                shape = (tokens[each], *self._row_shape)
                found[each] = self._alive[each] = torch.empty(
                    shape, dtype=self._dtype, device="cpu"
                )
            for each in found.keys() & self._kept.keys():
                self._kept.move_to_end(each)
            return found

    def is_filled(self, digest: bytes) -> bool:
        """Of rows that the caller holds."""
        return digest in self._filled

    def keep(self, digest: bytes, rows: Tensor) -> None:
        """Notes that the rows now hold the image's features."""
        with self._lock:
            self._filled[digest] = self._kept[digest] = rows

    def clear(self) -> None:
        """Lets go of all that no job holds."""
        with self._lock:
            self._kept.clear()
