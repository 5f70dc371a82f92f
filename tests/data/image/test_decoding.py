import io
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from lightning_finetune import ConfigError
from lightning_finetune.data.image.decoding import decode, from_memory
from tests.data.image.pictures import picture

COLOUR = picture(0, size=(64, 48))
GREY = COLOUR.convert("L")


def saved(image, kind, **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def gap(image, other):
    return np.abs(np.asarray(image, dtype=float) - np.asarray(other.convert("RGB"))).mean()


@pytest.mark.parametrize(
    ("content", "expected", "tolerance"),
    [
        *((saved(COLOUR, kind), COLOUR, 0) for kind in ("PNG", "BMP", "TIFF")),
        (saved(COLOUR, "WEBP", lossless=True), COLOUR, 0),
        (saved(COLOUR, "JPEG", quality=98, progressive=True), COLOUR, 4),
        (saved(COLOUR.convert("CMYK"), "JPEG", quality=98), COLOUR, 2),
        (saved(COLOUR.convert("CMYK"), "TIFF"), COLOUR, 0),
        (saved(COLOUR.convert("RGBA"), "PNG"), COLOUR, 0),
        (saved(COLOUR.quantize(), "PNG"), COLOUR, 2),
        (saved(GREY.convert("LA"), "PNG"), GREY, 0),
        *((saved(Image.fromarray(np.asarray(GREY).astype("uint16") * 257), kind), GREY, 0) for kind in ("PNG", "TIFF")),
        (saved(Image.fromarray(np.asarray(GREY).astype("float32") / 255), "TIFF"), GREY, 0),
        (saved(COLOUR, "JPEG", quality=98, exif=b"Exif\0\0MM\0*\xff\xff\xff\xffbroken"), COLOUR, 4),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(getattr(value, "mode", value)),
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_each_way_of_saving_gives_the_picture(content, expected, tolerance):
    image, *size = decode(content)
    assert image.mode == "RGB" and size == [64, 48] and gap(image, expected) <= tolerance


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_orientation_is_applied_once(kind):
    for orientation in range(1, 9):
        content = saved(COLOUR, kind, exif=turned(orientation))
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        image, *size = decode(content)
        assert tuple(size) == image.size == ((48, 64) if orientation > 4 else (64, 48)) and gap(image, expected) == 0
        assert gap(from_memory(Image.open(io.BytesIO(content))), expected) == gap(from_memory(expected), expected) == 0


def test_what_is_clear_is_white():
    palette = Image.new("P", (4, 4))
    for content in (saved(Image.new("RGBA", (4, 4), (9, 99, 0, 0)), "PNG"), saved(palette, "PNG", transparency=0)):
        assert np.asarray(decode(content).image).min() == 255


def test_a_jpeg_is_decoded_no_larger_than_needed():
    image, *size = decode(saved(picture(0, size=(800, 600)), "JPEG", exif=turned(6)), least_side=140)
    assert image.size == (150, 200) and size == [600, 800]


def test_heic_is_read_or_names_its_package(monkeypatch):
    pytest.importorskip("pillow_heif").register_heif_opener()
    content = saved(COLOUR, "HEIF", quality=95, exif=turned(6).tobytes())
    assert gap(decode(content, 8).image, COLOUR.rotate(-90, expand=True)) < 5
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ConfigError, match="pip install pillow-heif"):
        decode(content)


def claiming(width, height):
    """A PNG whose pixels could not be unpacked at this size."""
    content = saved(GREY, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (saved(COLOUR, "JPEG")[:-200], "damaged"),
        (saved(COLOUR, "PNG")[:-200], "damaged"),
        (b"", "is no JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is no JPEG"),
        *((claiming(*size), "larger than the limit") for size in ((12_000, 12_000), (29_000, 29_000), (40_000, 1))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore:Image size")
def test_what_cannot_be_used_says_why(content, reason):
    for least_side in (None, 8):
        with pytest.raises(ValueError, match=reason):
            decode(content, least_side)
