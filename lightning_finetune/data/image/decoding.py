"""From a file's bytes to RGB pixels as a viewer shows them, in training and in prediction alike."""

import base64
import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lightning_finetune.data.image.places import read_bytes
from lightning_finetune.errors import DataError
from lightning_finetune.extras import import_extra

Item = TypeVar("Item")
Made = TypeVar("Made")

MAX_PIXELS, MAX_SIDE = 120_000_000, 30_000
# Pillow knows more, and runs another program for some of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM")
_HEIF = re.compile(rb"(?s).{4}ftyp(hei[cxms]|hev[cxms]|m[is]f1)(?!.{0,32}avif)")
_ORIENTATION = 0x0112
_TURN_OF_ORIENTATION = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_TOO_LARGE = f"is larger than the limit of {MAX_PIXELS // 10**6} million pixels, or of {MAX_SIDE:,} on a side"
_THUMBNAIL_SIDE = 160
_MOST_WORKERS = 16
_ITEMS_AT_A_TIME = 256


class Decoded(NamedTuple):
    """A Pillow image in RGB, perhaps reduced, and the size that it has in full."""

    image: Any
    width: int
    height: int


def pillow() -> Any:
    return import_extra("PIL.Image", "images", "Reading pictures")


def decode(content: bytes, least_side: int | None = None) -> Decoded:
    """A JPEG is reduced while it is decoded, as far as `least_side` allows. A ValueError goes on from its name."""
    library, formats = pillow(), _heif_formats() if _HEIF.match(content) else _FORMATS
    try:
        image = library.open(io.BytesIO(content), formats=[each for each in formats if each in _known_formats()])
        if not _is_too_large(image):
            return _loaded(image, least_side)
    except (library.DecompressionBombError, library.DecompressionBombWarning):
        pass
    except library.UnidentifiedImageError:
        raise ValueError("is no JPEG, PNG, WebP, BMP, TIFF, GIF, AVIF or HEIC file") from None
    except MemoryError:
        raise
    except Exception:  # Each of Pillow's decoders fails in its own way.
        raise ValueError("is damaged or cut short") from None
    raise ValueError(_TOO_LARGE)


def decode_again(place: str, least_side: int | None = None) -> Decoded:
    """Of a picture that has been read well before."""
    try:
        return decode(read_bytes(place), least_side)
    except ValueError as reason:
        raise DataError(f"{place} has changed since it was first read, and now {reason}.") from None


def from_memory(image: Any) -> Any:
    """A Pillow image of the caller's, which stays as it is."""
    if _is_too_large(image) or not (image.width and image.height):
        raise ValueError(f"the picture {_TOO_LARGE if image.width and image.height else 'is empty'}")
    try:
        return _loaded(image, None).image
    except (OSError, ValueError):
        raise ValueError("the picture is damaged, or its file is closed") from None


def _is_too_large(image: Any) -> bool:
    return bool(image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE)


def _loaded(image: Any, least_side: int | None) -> Decoded:
    size = image.size
    is_reduced = least_side and image.draft(None, (least_side, least_side))
    image.load()  # This turns a TIFF or a HEIC file by itself, and takes away its tag.
    width, height = size if is_reduced else image.size
    turn = None
    with suppress(Exception):  # The pixels are sound, however broken the tags are.
        turn = _TURN_OF_ORIENTATION.get(image.getexif().get(_ORIENTATION))
    rgb = _as_rgb(image)
    if turn is None:
        return Decoded(rgb, width, height)
    is_sideways = turn in ("TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
    return Decoded(rgb.transpose(pillow().Transpose[turn]), *((height, width) if is_sideways else (width, height)))


def _as_rgb(image: Any) -> Any:
    library = pillow()
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion makes all above 255 white.
        values = np.nan_to_num(np.asarray(image))
        if image.mode.startswith("I;16") or values.max() > 255:
            values = values // 256
        elif image.mode == "F" and values.max() <= 1:
            values = values * 255
        image = library.fromarray(values.clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:  # What is stored under a clear pixel is arbitrary.
        image = library.alpha_composite(library.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@cache
def _known_formats() -> Any:
    pillow().init()
    return pillow().OPEN


def _heif_formats() -> Sequence[str]:
    """Without the package the run stops, since all photos from one phone would be dropped."""
    import_extra("pillow_heif", "heic", "Reading HEIC photos").register_heif_opener()
    return ["HEIF"]


def thumbnail(place: str) -> str | None:
    """As a data URL."""
    try:
        image, stream = decode(read_bytes(place), _THUMBNAIL_SIDE).image, io.BytesIO()
    except ValueError:
        return None
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.info.clear()  # A comment of the file's would go along.
    image.save(stream, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(stream.getvalue()).decode()}"


@contextmanager
def workers() -> Iterator[ThreadPoolExecutor]:
    """Threads, since Pillow decodes and resizes outside of Python's lock. None is left for a later fork to inherit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = ThreadPoolExecutor(min(cores, _MOST_WORKERS), "decoding")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def in_workers(make: Callable[[Item], Made], items: Sequence[Item]) -> Iterator[Made]:
    with workers() as pool:
        for start in range(0, len(items), _ITEMS_AT_A_TIME):
            yield from pool.map(make, items[start : start + _ITEMS_AT_A_TIME])
