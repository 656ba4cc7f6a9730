"""An image's file as a `Picture`: checked from its header at once, and decoded when needed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import sha256
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image

from prong.engine.errors import FieldError
from prong.engine.request import Picture
from prong.jobs import limits

# How each begins, by Pillow's name for it. No other of its readers ever sees a caller's file.
_FORMATS = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM....\0\0\0\0",
}
# What people send in their place.
_OTHER_FILES = {
    "empty": rb"\Z",
    "AVIF": rb"....ftyp(avi[fs]|mif1.{4,16}avif)",
    "HEIC": rb"....ftyp(he[iv]|m[is]f1)",
    "TIFF": rb"II\*\0|MM\0\*",
    "a PDF": rb"%PDF",
    "audio": rb"RIFF....WAVE|ID3|OggS|fLaC|....ftypM4A",
    "a video": rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI",
    "a web page": rb"(?i)\W*<(!doctype html|html)",
    "SVG": rb"\W*<.*svg",
}
_HEAD_BYTES = 512
# Nothing can interrupt Pillow, whose time grows with a file's chunks and with a JPEG's scans.
# Sound files stay far below these, even with a video at their end.
_MOST_READS = 500_000
_MOST_SCANS = 1000
_SLICE_BYTES = 1 << 20
# By EXIF's orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class _Reader(BytesIO):
    """A file that may be read only so many times."""

    _reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self._reads += 1
        if self._reads > _MOST_READS:
            raise ValueError("too many chunks")
        return super().read(size)


def checked_picture(file: bytes, field: str) -> Picture:
    """Raises FieldError for a file of another format, or with too many pixels."""
    with _opened(file, field) as image:
        if image.width * image.height > limits.MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
    return Picture(sha256(file).digest(), partial(_decode, file, field), field)


def _decode(file: bytes, field: str) -> Image.Image:
    with _opened(file, field) as image:
        if image.format in ("JPEG", "MPO") and _scans_in(file) > _MOST_SCANS:
            raise ValueError("too many scans")
        image.load()
        turn, flat = _turn_of(image), _in_rgb(image)
        image.close()
    upright = flat if turn is None else flat.transpose(turn)
    # Whoever reads the orientation again would turn it twice.
    upright.info = {}
    return upright


@contextmanager
def _opened(file: bytes, field: str) -> Iterator[Image.Image]:
    """The file's first frame. Pillow's failures inside the block become FieldError."""
    kind = _kind_of(file, _FORMATS)
    if kind is None:
        other = _kind_of(file, _OTHER_FILES) or "not an image of a known format"
        raise FieldError(field, f"the file is {other}; send one of {', '.join(_FORMATS)}")
    try:
        yield Image.open(_Reader(file), formats=[kind])
    except Image.DecompressionBombError:
        problem = f"the image has over {limits.MAX_IMAGE_PIXELS:,} pixels; scale it down"
        raise FieldError(field, problem) from None
    except MemoryError:
        raise
    except Exception:  # Each format fails with types of its own.
        raise FieldError(field, f"the {kind} file is damaged or cut short") from None


def _kind_of(file: bytes, starts: dict[str, bytes]) -> str | None:
    head = file[:_HEAD_BYTES]
    return next((kind for kind, start in starts.items() if re.match(start, head, re.DOTALL)), None)


def _scans_in(jpeg: bytes) -> int:
    """At least as many as it has. Counting holds the GIL, so it goes a slice at a time."""
    starts = range(0, len(jpeg), _SLICE_BYTES)
    return sum(jpeg.count(b"\xff\xda", start, start + _SLICE_BYTES + 1) for start in starts)


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    # Editors leave broken EXIF in photos that are sound, and viewers show those as stored.
    with suppress(Exception):
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _in_rgb(image: Image.Image) -> Image.Image:
    """A new image, which holds no file or decoder, with white behind what is transparent."""
    if image.mode == "I;16":
        # Pillow would clip these levels to 255.
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        grey[levels == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page
