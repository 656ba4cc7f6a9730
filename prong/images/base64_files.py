"""Reads a file that was sent as base64."""

import binascii
import time

from prong.engine.errors import FieldError
from prong.images.byte_limits import ByteCount
from prong.jobs.messages import SentImage

# Decoding holds the GIL, for about a millisecond a slice.
_SLICE_CHARS = 1 << 18
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_LEFT_OUT = b" \t\r\n="


def read_base64(image: SentImage, count: ByteCount) -> bytes:
    """The file, from either alphabet, with or without line breaks and padding."""
    assert image.base64_at is not None
    parts, rest = [], b""
    try:
        for start in range(image.base64_at, len(image.source), _SLICE_CHARS):
            text = image.source[start : start + _SLICE_CHARS].encode("ascii")
            digits = rest + text.translate(_FROM_URL_SAFE, _LEFT_OUT)
            whole = len(digits) - len(digits) % 4
            parts.append(binascii.a2b_base64(digits[:whole], strict_mode=True))
            count.add(len(parts[-1]), image.field)
            rest = digits[whole:]
            time.sleep(0)  # Hands the GIL to any thread that waits.
        parts.append(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except ValueError:
        raise FieldError(image.field, "the image's base64 is not valid, or is cut short") from None
    count.add(len(parts[-1]), image.field)
    return b"".join(parts)
