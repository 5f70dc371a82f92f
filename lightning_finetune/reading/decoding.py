"""A file's bytes as text and lines, whatever its encoding and line ends."""

import codecs
import re
import warnings
from collections.abc import Iterator
from itertools import chain, islice

import chardet

from lightning_finetune.errors import DataError, FineTuneWarning
from lightning_finetune.reading import limits
from lightning_finetune.reading.unpacking import FileBytes

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_SAMPLE_CHUNKS = 16
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # As "surrogateescape" marks them.
_AROUND_A_SIGN = re.compile(r".{0,20}[^\0-\x7f].{0,50}")


class FileText:
    """The decoded content, in which every line ends with "\\n"."""

    def __init__(self, source: FileBytes, encoding: str | None) -> None:
        self.path = source.path
        self.suffix = source.suffix
        self._source = source
        if encoding is not None:
            try:
                "a".encode(encoding)
            except (LookupError, ValueError):
                raise DataError(
                    f"data.encoding={encoding} is not a known encoding. Usual ones are utf-8, utf-16 and cp1252."
                ) from None
        # The setting is for all files of a run, and this one states its own.
        self._encoding = None if source.head.startswith(_BYTE_ORDER_MARKS) else encoding
        start = next(self._decoded(), "")
        # Where lines end with a line feed, a lone carriage return is part of a text.
        first_end = re.search(r"\r*\n|\r", start)
        self._cr_ends_lines = (first_end and first_end[0] == "\r") or start.count("\r") > 3 * start.count("\n")
        self.head = next(self.chunks(), "")

    def chunks(self) -> Iterator[str]:
        held_back = ""
        for chunk in self._decoded():
            chunk = held_back + chunk
            # The line feed that belongs to a carriage return may be in the next chunk.
            held_back = chunk[len(chunk.rstrip("\r")) :][-2:]
            if chunk := chunk.removesuffix(held_back):
                yield self._with_line_feeds(chunk)
        if held_back:
            yield "\n"

    def lines(self) -> Iterator[str]:
        """The lines without their ends. Other characters that Unicode calls line breaks belong to the texts."""
        unfinished, count = "", 0
        for chunk in self.chunks():
            lines = chunk.split("\n")
            lines[0] = unfinished + lines[0]
            if len(lines[0]) > limits.MAX_ROW_CHARACTERS:
                raise limits.row_too_long(self.path, count + 1)
            unfinished = lines.pop()
            count += len(lines)
            yield from lines
        # DOS ends a file with Ctrl-Z, and some exports pad it with NULs.
        if unfinished := unfinished.rstrip("\x1a\0"):
            yield unfinished

    def _with_line_feeds(self, chunk: str) -> str:
        if "\r" not in chunk:
            return chunk
        if self._cr_ends_lines:
            return chunk.replace("\r\n", "\n").replace("\r", "\n")
        return chunk.replace("\r\r\n", "\n").replace("\r\n", "\n")

    def _decoded(self) -> Iterator[str]:
        line, decoder = 1, None
        # UTF-16 can consist of ASCII's bytes too, but has zeros among them.
        has_zeros = b"\0" in self._source.head[:100]
        for number, chunk in enumerate(chain(self._source.chunks(), [b""])):
            # ASCII says nothing of what follows, so chardet's sample starts where it ends.
            if self._encoding is None and (has_zeros or not chunk.isascii()):
                sample = b"".join(islice(self._source.chunks(), number, number + _SAMPLE_CHUNKS))
                self._encoding = self._detect(sample, line)
            if self._encoding and not decoder:
                decoder = codecs.getincrementaldecoder(self._encoding)()
            try:
                text = decoder.decode(chunk, final=not chunk) if decoder else chunk.decode("ascii")
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):
                    line += _line_ends(error.object[: error.start].decode(error.encoding, "replace"))
                raise DataError(
                    f"{self.path}, line {line}: some bytes are not {self._encoding}.\n"
                    "Mend that line, or set data.encoding if the file is in another encoding."
                ) from error
            line += _line_ends(text)
            yield text if number else text.lstrip("\ufeff")

    def _detect(self, sample: bytes, first_line: int) -> str:
        guess = chardet.detect(sample, max_bytes=len(sample), prefer_superset=True, compat_names=False)
        encoding = guess["encoding"]
        if encoding is None:
            raise DataError(f"{self.path} is a binary file, and not a table. If it is text, set data.encoding.")
        if encoding.startswith("utf-") and guess["confidence"] > chardet.MINIMUM_THRESHOLD:
            return encoding
        in_utf8 = _NOT_UTF8.split(sample.decode("utf-8", "surrogateescape"), maxsplit=1)[0]
        where = f"{self.path}, line {first_line + _line_ends(in_utf8)}"
        sign = _AROUND_A_SIGN.search(sample.decode(encoding, "replace"))
        example = f"Read as {encoding}, the file has {sign[0]!r}." if sign else ""
        if guess["confidence"] <= chardet.MINIMUM_THRESHOLD:
            raise DataError(
                f"{where}: some bytes are not UTF-8, and the file's encoding is in doubt. {example}\n"
                f"If that is right, set data.encoding={encoding}. If not, set another encoding, or mend that line."
            )
        warnings.warn(
            f"{where}: some bytes are not UTF-8. {example} If that looks wrong, set data.encoding, or mend that line.",
            FineTuneWarning,
            stacklevel=2,
        )
        return encoding


def _line_ends(text: str) -> int:
    return text.count("\n") or text.count("\r")
