"""From base64 to a file, and from a file to upright pixels."""

import base64
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from prong.engine.errors import FieldError
from prong.images import base64_files, decoding
from prong.images.base64_files import read_base64
from prong.images.byte_limits import ByteCount
from prong.images.decoding import checked_picture
from prong.jobs import limits
from prong.jobs.messages import SentImage
from tests.images.files import in_base64, noise, saved

ORANGE, WHITE = (250, 120, 10), (255, 255, 255)


def decoded(file):
    image = checked_picture(file, "part").decode()
    assert image.mode == "RGB"
    return image


def pixels(file):
    return np.asarray(decoded(file)).astype(int)


def plain(mode="RGB", colour=ORANGE):
    return Image.new(mode, (16, 8), colour)


def png_of_size(width, height):
    """Only its header has that size."""
    file = saved(noise())
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_a_photo_upright_once(kind):
    stored = pixels(saved(noise(), kind))
    upright = {
        **dict.fromkeys((0, 1, 9), stored),
        2: stored[:, ::-1],
        3: stored[::-1, ::-1],
        4: stored[::-1],
        5: stored.swapaxes(0, 1),
        6: np.rot90(stored, -1),
        7: stored[::-1, ::-1].swapaxes(0, 1),
        8: np.rot90(stored),
    }
    for orientation, expected in upright.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        image = decoded(saved(noise(), kind, exif=exif))
        assert np.array_equal(image, expected)
        # As transformers does to any image that it loads.
        assert np.array_equal(ImageOps.exif_transpose(image), expected)


def test_broken_exif_does_not_cost_the_photo():
    assert np.array_equal(pixels(saved(noise(), exif=b"Exif\0\0broken bytes")), noise())


def test_transparency_is_laid_on_white():
    layer = np.asarray(noise(channels=4))
    alpha = layer[..., 3:] / 255
    expected = layer[..., :3] * alpha + 255 * (1 - alpha)
    for file in saved(noise(channels=4)), saved(noise(channels=4), "WEBP", lossless=True):
        assert np.abs(pixels(file) - expected).max() <= 1


def test_each_kind_of_file_gives_its_colour():
    later = {"save_all": True, "append_images": [plain(colour="blue")]}
    palette = plain().quantize()
    cases = {
        "grey": (saved(plain("L", 90), "JPEG"), (90, 90, 90)),
        "one bit": (saved(plain("1", 1)), WHITE),
        "16 bits": (saved(plain("I;16", 0x5A00)), (90, 90, 90)),
        "CMYK": (saved(plain("CMYK", (5, 135, 245, 0)), "JPEG"), ORANGE),
        "progressive": (saved(plain(), "JPEG", progressive=True), ORANGE),
        "palette": (saved(palette), ORANGE),
        "BMP": (saved(plain(), "BMP"), ORANGE),
        "clear grey": (saved(plain("LA", (0, 0))), WHITE),
        "clear colour": (saved(plain(), transparency=ORANGE), WHITE),
        "clear 16 bits": (saved(plain("I;16", 700), transparency=700), WHITE),
        "clear palette": (saved(palette, transparency=0), WHITE),
        "clear GIF": (saved(palette, "GIF", transparency=0), WHITE),
        **{kind: (saved(plain(), kind, **later), ORANGE) for kind in ("GIF", "MPO", "WEBP", "PNG")},
    }
    for name, (file, colour) in cases.items():
        assert np.abs(pixels(file) - colour).max() <= 5, name


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (b"", "is empty"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is HEIC; send one of JPEG, PNG, WebP, GIF, BMP"),
        (b"\0\0\0\x20ftypavif\0\0\0\0avifmif1", "is AVIF"),
        (b"\0\0\0\x20ftypisom\0\0\2\0isomiso2", "is a video"),
        (b"RIFF\0\0\0\0WAVEfmt ", "is audio"),
        (b'<?xml version="1.0"?>\n<svg xmlns="">', "is SVG"),
        (b"\n<!DOCTYPE html><svg>", "is a web page"),
        (b"%PDF-1.7", "is a PDF"),
        (saved(noise(), "TIFF"), "is TIFF"),
        (saved(noise(), "EPS"), "is not an image of a known format"),
        (png_of_size(8100, 8100), "has over 65,000,000 pixels"),
        (png_of_size(2**20, 2**20), "has over 65,000,000 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used_is_named_before_it_is_decoded(file, words):
    with pytest.raises(FieldError, match=f"^part: the .*{words}"):
        checked_picture(file, "part")


def test_a_phones_largest_photo_is_taken_and_not_decoded_until_asked(monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", pytest.fail)
    digests = {checked_picture(png_of_size(9248, rows), "part").digest for rows in (6936, 6935) * 2}
    assert len(digests) == 2


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_a_damaged_file_gives_pixels_or_a_clear_error(kind, monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_PIXELS", 10**5)
    file, rng = saved(noise(48, 32), kind), random.Random(0)
    for length in (20, len(file) // 2, len(file) - 40):
        with pytest.raises(FieldError, match=f"(?i)^part: the {kind} file is damaged or cut short"):
            decoded(file[:length])
    for _ in range(60):
        damaged = bytearray(file)
        damaged[rng.randrange(200)] = rng.randrange(256)
        try:
            assert min(decoded(bytes(damaged)).size) > 0
        except FieldError as error:
            assert error.field == "part"


def test_a_jpeg_of_endless_pieces_counts_as_damaged(monkeypatch):
    monkeypatch.setattr(decoding, "_MOST_READS", 1000)
    file = saved(plain(), "JPEG", progressive=True)
    last_scan, comment = file[file.rindex(b"\xff\xda") : -2], b"\xff\xfe\0\2"
    for at, piece in (-2, last_scan), (2, comment):
        assert decoded(file[:at] + piece * 10 + file[at:]).size == plain().size
        with pytest.raises(FieldError, match="damaged"):
            decoded(file[:at] + piece * 1000 + file[at:])


def test_base64_is_read_however_it_is_written(monkeypatch):
    rng = random.Random(0)
    for size in range(60):
        monkeypatch.setattr(base64_files, "_SLICE_CHARS", rng.randint(1, 40))
        file = rng.randbytes(3 * size + size % 3)
        forms = [
            in_base64(file).rstrip("="),
            base64.urlsafe_b64encode(file).decode(),
            base64.encodebytes(file).decode().replace("\n", "\r\n"),
        ]
        starts = ["data:;base64,", "DATA:text/plain;charset=utf-8;BASE64,", " data:a/b;base64, "]
        for start, text in zip(starts, forms, strict=True):
            count = ByteCount()
            assert read_base64(SentImage.at_url(start + text, "part"), count) == file
            assert count.total == len(file)


@pytest.mark.parametrize("text", ["AAAAA", "AA*A", "AAé", "AA\ud800A", "b'AAAA'"])
def test_other_text_is_not_taken_for_base64(text):
    with pytest.raises(FieldError, match="part: the image's base64 is not valid"):
        read_base64(SentImage("part", text, 0), ByteCount())
