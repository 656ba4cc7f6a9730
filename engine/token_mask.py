"""Sets of token ids as bits: id i is bit i % 32 of word i // 32, as llguidance lays them out."""

import hashlib
from collections.abc import Sequence
from threading import Lock
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

# Masks are shared between jobs and steps: never change one in place.
TokenMask = NDArray[np.int32]

_in_use: WeakValueDictionary[bytes, TokenMask] = WeakValueDictionary()
_sharing = Lock()


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def mask_of(token_ids: Sequence[int] | NDArray[np.integer], vocab_size: int) -> TokenMask:
    members = np.zeros(mask_words(vocab_size) * 32, dtype=np.bool_)
    members[np.asarray(token_ids, dtype=np.intp)] = True
    return np.packbits(members, bitorder="little").view(np.int32)


def holds(mask: TokenMask, token: int) -> bool:
    return bool(mask[token // 32] >> token % 32 & 1)


def shared(mask: TokenMask) -> TokenMask:
    """An equal mask that another job holds, or else this one. A step uploads each array once."""
    with _sharing:
        return _in_use.setdefault(hashlib.sha256(mask.data).digest(), mask)
