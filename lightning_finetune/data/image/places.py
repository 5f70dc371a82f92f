"""Where pictures lie. A place is a path, which may lead into a zip file: photos.zip/cats/1.jpg."""

import os
import re
import threading
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath

from lightning_finetune.errors import DataError
from lightning_finetune.reading import limits

MAX_FILE_BYTES = 400_000_000
# With those that cannot be decoded, so that they are named and do not just vanish.
_PICTURE = re.compile(
    r"(?i)\.(jpe?g|jpe|jfif|mpo|png|webp|bmp|tiff?|gif|avif|hei[cf]|hif|p[bgp]m|jp2|jxl|svg|psd|dng|cr[23]|nef|arw|dcm)$"
)
_LEFT_BY_COMPUTERS = re.compile(
    r"(?i)\..*|__MACOSX|@eaDir|\$RECYCLE\.BIN|#recycle|System Volume Information|lost\+found|__pycache__"
)
# A folder of such a name is a class.
_OTHER_FILES = re.compile(r"(?i)Icon\r?|readme|licen[cs]e|copying")
_UTF8_NAME, _ENCRYPTED = 0x800, 0x1
_WITHIN_A_DOCUMENT = {"[Content_Types].xml", "mimetype"}
_zip_lock = threading.Lock()


def is_picture_name(name: str) -> bool:
    return bool(_PICTURE.search(name))


def pictures_in(path: Path) -> list[str] | None:
    """The paths of the pictures within a folder or a zip file, sorted. None for any other file, such as a table."""
    if path.is_dir():
        names = list(_walk(path))
    else:
        file, within = _split(path)
        if file is None or not zipfile.is_zipfile(file) or _WITHIN_A_DOCUMENT & (members := _members(file)[1]).keys():
            return None
        start = f"{within}/" if within else ""
        names = [name.removeprefix(start) for name in members if name.startswith(start)]
        if not any(map(is_picture_name, filter(_may_be_picture, names))):
            return None
    return sorted(filter(_may_be_picture, names))


def read_bytes(place: str) -> bytes:
    """A ValueError goes on from the picture's name."""
    file, within = _split(Path(place))
    try:
        if file is not None and not within:
            _require_size(file.stat().st_size)
            return file.read_bytes()
        if file is not None and zipfile.is_zipfile(file):
            with _zip_lock:
                archive, members = _members(file)
                if member := members.get(within):
                    _require_size(member.file_size)
                    return _unpacked(archive, member)
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    raise ValueError("is an address, and nothing is downloaded" if re.search(r"https?:/", place) else "does not exist")


def is_file(path: Path) -> bool:
    """Also for a cell that is too long to be a name."""
    return os.path.isfile(path)  # noqa: PTH113


def _may_be_picture(name: str) -> bool:
    """Downloads often have no suffix."""
    path = PurePosixPath(name)
    is_junk = _OTHER_FILES.fullmatch(path.name) or any(map(_LEFT_BY_COMPUTERS.fullmatch, path.parts))
    return (is_picture_name(name) or not path.suffix) and not is_junk


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Follows links, but not in a circle."""
    if (real := folder.resolve()) in above:
        return
    try:
        with os.scandir(folder) as entries:
            found = [(entry.name, entry.is_dir()) for entry in entries if not _LEFT_BY_COMPUTERS.fullmatch(entry.name)]
    except OSError as error:
        raise DataError(f"{folder} cannot be read: {error.strerror}.") from error
    for name, is_folder in found:
        yield from (f"{name}/{each}" for each in _walk(folder / name, (*above, real))) if is_folder else [name]


def _split(path: Path) -> tuple[Path | None, str]:
    """The file that the path is or leads into, and the rest of the path."""
    if is_file(path):
        return path, ""
    file = next(filter(is_file, path.parents), None)
    return file, path.relative_to(file).as_posix() if file else ""


def _members(file: Path) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    # A forked process must not share the position in the file.
    return _open_zip(file.absolute(), file.stat().st_size, file.stat().st_mtime_ns, os.getpid())


@lru_cache(maxsize=4)
def _open_zip(file: Path, size: int, *version: int) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    """Nothing is unpacked to the disk, and zipfile gives no more of a member than the size that is checked here."""
    try:
        archive = zipfile.ZipFile(file)
    except (OSError, ValueError, zipfile.BadZipFile, NotImplementedError) as error:
        raise DataError(f"{file} is damaged or cut short ({error}). Download or copy it again.") from error
    members = archive.infolist()
    if sum(member.file_size for member in members) > limits.most_unpacked_bytes(size):
        raise DataError(
            f"{file} decompresses to more than the limit of {limits.MAX_EXPANSION} times its size.\n"
            "If you trust the file, unpack it, and name the folder."
        )
    if any(member.flag_bits & _ENCRYPTED for member in members):
        raise DataError(f"{file} is protected by a password. Unpack it, and name the folder.")
    files = (member for member in members if not member.filename.endswith(("/", "\\")))
    return archive, {_name_of(member): member for member in files}


def _name_of(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 and does not say so, and PowerShell wrote backslashes."""
    name = member.filename
    if not member.flag_bits & _UTF8_NAME:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return PurePosixPath(name.replace("\\", "/").lstrip("/")).as_posix()


def _unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    # zipfile would unpack all that such a member holds, whatever size it states.
    if member.compress_type in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        raise DataError(f"{archive.filename} is packed with bzip2 or LZMA. Unpack it, and name the folder.")
    try:
        with archive.open(member) as stream:
            return stream.read(member.file_size)
    except NotImplementedError as error:
        raise DataError(f"{archive.filename} cannot be read ({error}). Unpack it, and name the folder.") from error
    except Exception:  # Each decompressor has an error class of its own.
        raise ValueError("is damaged within the archive") from None


def _require_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ValueError(f"is larger than the limit of {MAX_FILE_BYTES // 10**6} MB")
