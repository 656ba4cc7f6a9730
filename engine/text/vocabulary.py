"""The bytes that each token id stands for."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from ..errors import StartupError
from .token_search import TokenSearch

_SENTENCEPIECE_SPACE = "▁"
_SENTENCEPIECE_STEPS = {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies write printable bytes as themselves, and the rest from U+0100 upwards.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF_CHAR = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))
}


def _byte_level_bytes(piece: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF_CHAR.__getitem__, piece))
    except KeyError:  # Added tokens are stored as plain text.
        return piece.encode()


def _metaspace_bytes(piece: str) -> bytes:
    return piece.replace(_SENTENCEPIECE_SPACE, " ").encode()


def _byte_fallback_bytes(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else _metaspace_bytes(piece)


def _read_decoder(decoder: Mapping[str, Any]) -> tuple[Callable[[str], bytes], bool]:
    """How a piece becomes bytes, and whether the first space of a text is dropped."""
    steps = {step["type"]: step for step in decoder.get("decoders", [decoder])}
    if steps.keys() == {"ByteLevel"}:
        return _byte_level_bytes, False
    is_sentencepiece = "Metaspace" in steps or (
        "Replace" in steps and steps["Replace"]["pattern"] == {"String": _SENTENCEPIECE_SPACE}
    )
    if is_sentencepiece and steps.keys() <= _SENTENCEPIECE_STEPS:
        strips = ("Strip" in steps and steps["Strip"]["start"] > 0) or (
            "Metaspace" in steps and steps["Metaspace"]["prepend_scheme"] != "never"
        )
        return _byte_fallback_bytes if "ByteFallback" in steps else _metaspace_bytes, strips
    raise StartupError(
        f"The tokenizer's decoder ({', '.join(steps)}) is not supported: "
        "use a byte-level or SentencePiece tokenizer."
    )


class Vocabulary(dict[int, bytes]):
    """Token id to bytes, filled as ids are asked for. An id with no token has no bytes."""

    def __init__(
        self, piece_of: Callable[[int], str | None], decoder: Mapping[str, Any], size: int
    ) -> None:
        self.piece_of = piece_of
        self._bytes_of_piece, self.strips_first_space = _read_decoder(decoder)
        self._size = size
        self._searches: dict[bool, TokenSearch] = {}

    def __missing__(self, token_id: int) -> bytes:
        data = self[token_id] = self._bytes_of_piece(self.piece_of(token_id) or "")
        return data

    def text(self, token_id: int) -> str:
        return self[token_id].decode(errors="replace")

    @cached_property
    def by_id(self) -> list[bytes]:
        """One entry for each of the model's logits."""
        return [self[token_id] for token_id in range(self._size)]

    @cached_property
    def ids_by_bytes(self) -> dict[bytes, int]:
        """Bytes to id. Of equal tokens, the last: a SentencePiece letter, not its fallback byte."""
        return {data: token_id for token_id, data in enumerate(self.by_id)}

    def search(self, strip_space: bool) -> TokenSearch:
        """An index of the tokens' texts, with `strip_space` as they read at the start of a text."""
        if strip_space not in self._searches:
            tokens = [data.removeprefix(b" ") for data in self.by_id] if strip_space else self.by_id
            self._searches[strip_space] = TokenSearch(tokens)
        return self._searches[strip_space]
