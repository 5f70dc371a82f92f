"""The bytes of a file, unpacked, as often as they are needed."""

import bz2
import gzip
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from lightning_finetune.errors import DataError
from lightning_finetune.reading import limits

CHUNK_BYTES = 1 << 18
ZIP_MAGIC = b"PK\x03\x04"

_MAX_LAYERS = 3
_USUAL_EXPANSION = 20
_SUSPECT_EXCESS_BYTES = 500_000
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_PACKED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zip")
_BESIDE_THE_DATA = re.compile(r"(^|/)(__MACOSX/|\.|(readme|licen[cs]e|thumbs\.db)[^/]*$)|\.(md|pdf)$", re.IGNORECASE)
_UNPACKING_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError)


class FileBytes:
    """A file's content inside any layers of compression, which are told by their bytes and not by their names.

    `head` is how the content starts, and `suffix` is that of its name: ".csv" for "reviews.CSV.gz".
    `cleanup` closes the files of passes that were left unfinished.
    """

    def __init__(self, path: Path, cleanup: ExitStack) -> None:
        self.path = path
        self._cleanup = cleanup
        self._layers: list[Callable[[IO[bytes]], Any]] = []
        self._file = path
        self._name = path.name
        self._ahead = self._chunks_with_excess()
        self._unpacked_ahead = 0
        with self._explained():
            _check_is_file(path)
            if not path.is_file():  # A pipe can be read only once.
                with path.open("rb") as pipe, self._scratch_file() as copy:
                    shutil.copyfileobj(pipe, copy)
                self._file = Path(copy.name)
            self.packed_bytes = self._file.stat().st_size
            self.head = self._peel()
        name = PurePosixPath(self._name.lower())
        while name.suffix in _PACKED_SUFFIXES:
            name = name.with_suffix("")
        self.suffix = name.suffix

    def chunks(self) -> Iterator[bytes]:
        unpacked = 0
        for chunk, excess in self._chunks_with_excess():
            unpacked += len(chunk)
            if excess > _SUSPECT_EXCESS_BYTES:
                self._unpack_ahead(unpacked)
            yield chunk

    def open_unpacked(self) -> IO[bytes]:
        """A plain file with the content, for formats that are not read from front to back."""
        if self._layers:
            with self._explained(), self._scratch_file() as copy:
                copy.writelines(chunk for chunk, _ in self._chunks_with_excess())
            self._file, self._layers = Path(copy.name), []
        return self._cleanup.enter_context(self._file.open("rb"))

    def _peel(self) -> bytes:
        for _ in range(_MAX_LAYERS + 1):
            head = next(self.chunks(), b"")
            layer = next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, head)), None)
            if head.startswith((ZIP_MAGIC, b"PK\x05\x06")):
                layer = self._zip_layer()
            if layer is None:
                return head
            self._layers.append(layer)
        raise DataError(f"{self.path} has more layers of compression than the limit of {_MAX_LAYERS}. Unpack it first.")

    def _zip_layer(self) -> Callable[[IO[bytes]], Any] | None:
        """What opens the archive's one table, or None if the archive is a workbook."""
        with self.open_unpacked() as stream, zipfile.ZipFile(stream) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
        limits.check_expansion(self.path, self.packed_bytes, sum(member.file_size for member in members))
        if any(member.filename in ("[Content_Types].xml", "mimetype") for member in members):
            return None
        tables = [member for member in members if not _BESIDE_THE_DATA.search(member.filename)]
        if len(tables) != 1:
            listing = "".join(f"\n  {member.filename}" for member in tables[:20])
            raise DataError(
                f"{self.path} holds {len(tables)} data files, not one.{listing}\nUnpack it, and name the file to read."
            )
        if tables[0].flag_bits & 1:
            raise DataError(f"{self.path} is protected by a password. Unpack it, and name the file to read.")
        self._name = tables[0].filename
        return lambda stream: zipfile.ZipFile(stream).open(tables[0])

    def _chunks_with_excess(self) -> Iterator[tuple[bytes, int]]:
        """Each chunk, and by how many bytes the stretch that ends with it expands more than ordinary text does."""
        with self._explained(), self._cleanup.enter_context(ExitStack()) as streams:
            content = packed = streams.enter_context(self._file.open("rb"))
            for layer in self._layers:
                content = streams.enter_context(layer(content))
            position = excess = beyond_limit = 0
            while chunk := content.read(CHUNK_BYTES):
                step = packed.tell() - position
                position += step
                # Neither falls below zero, so ordinary rows earn no credit for a bomb that follows them.
                excess = max(excess + len(chunk) - _USUAL_EXPANSION * step, 0)
                beyond_limit = max(beyond_limit + len(chunk) - limits.MAX_EXPANSION * step, 0)
                limits.check_expansion(self.path, 0, beyond_limit)
                yield chunk, excess

    def _unpack_ahead(self, start: int) -> None:
        """Unpack on from `start` while the ratio is out of the ordinary: far quicker than parsing up to the limit."""
        if self._unpacked_ahead >= start:
            return
        for chunk, excess in self._ahead:
            self._unpacked_ahead += len(chunk)
            if self._unpacked_ahead >= start and excess <= _SUSPECT_EXCESS_BYTES:
                return

    def _scratch_file(self) -> IO[bytes]:
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lightning-finetune-"))
        return (Path(folder) / "content").open("wb")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except _UNPACKING_ERRORS as error:
            if isinstance(error, OSError) and error.strerror:
                raise DataError(f"{self.path} cannot be read: {error.strerror}.") from error
            raise DataError(f"{self.path} is damaged or cut short ({error}). Download or copy it again.") from error


def _check_is_file(path: Path) -> None:
    if path.is_dir():
        listing = "".join(f"\n  {entry}" for entry in sorted(path.iterdir())[:10])
        raise DataError(f"{path} is a folder. Name one file in it.{listing}")
    if not path.exists():
        where = "" if path.is_absolute() else f" in {Path.cwd()}"
        raise DataError(f"{path} does not exist{where}. Check the path.")
