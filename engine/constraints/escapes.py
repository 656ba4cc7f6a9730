r"""Keeps a model from starting a `\u` escape that the grammar would not let it finish.

In a JSON string with a pattern, llguidance lets `\u` spell only control characters. A model that
set out to write "Z\u00fcrich" there would be led to "Z\u0000ich". Kept from the escape, it writes
the letter itself.
"""

from collections import defaultdict
from collections.abc import Sequence

from ..token_mask import TokenMask, mask_of

# After a \u: the start of a control character, and a letter.
_PROBE_ENDINGS = (b"000", b"00e9")


class EscapeGuard:
    """Takes dead-end escapes out of masks, by `probes`: extra tokens from the id `first_probe` on.

    A mask shows through their bits which escapes could follow, at no further cost.
    """

    def __init__(self, tokens: Sequence[bytes], first_probe: int) -> None:
        # By their text up to the "u". One that begins with it may finish the last token's escape.
        starters: dict[bytes, list[int]] = defaultdict(list)
        for token_id, data in enumerate(tokens):
            if data.startswith(b"u"):
                starters[b"u"].append(token_id)
            elif b"\\u" in data:
                starters[data[: data.index(b"\\u") + 2]].append(token_id)
        self.backslash_ids = {at for at, data in enumerate(tokens) if data.endswith(b"\\")}
        self.probes = [start + ending for start in starters for ending in _PROBE_ENDINGS]
        self._groups = [
            (first_probe + 2 * at, start == b"u", ~mask_of(ids, len(tokens)))
            for at, (start, ids) in enumerate(starters.items())
        ]

    def narrow(self, mask: TokenMask, bits: bytes, follows_backslash: bool) -> TokenMask:
        """`mask` less the dead ends. `bits` is the mask as llguidance gave it, with the probes."""
        for probe, needs_backslash, others in self._groups:
            is_half_open = _is_set(bits, probe) and not _is_set(bits, probe + 1)
            if is_half_open and (follows_backslash or not needs_backslash):
                narrower = mask & others
                # The schema may demand a control character.
                mask = narrower if narrower.any() else mask
        return mask


def _is_set(bits: bytes, token_id: int) -> bool:
    return bool(bits[token_id >> 3] >> (token_id & 7) & 1)
