"""A file's bytes as text and lines, whatever its encoding and line ends."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain

from lightning_finetune.errors import DataError
from lightning_finetune.old_runs import old_run
from lightning_finetune.reading import limits
from lightning_finetune.reading.encodings import guess_encoding, mixed_encodings, unicode_encoding
from lightning_finetune.reading.source import Source

_REPLACEMENT = "\ufffd"
# Accents and curly quotes in UTF-8. Each is searched for only where its first byte occurs, which is far faster.
_UTF8_SIGNS = {0xC3: re.compile(rb"\xc3[\x80-\xbf]"), 0xE2: re.compile(rb"\xe2\x80[\x80-\xbf]")}


class Text:
    """The decoded content, in which every line ends with "\\n"."""

    def __init__(self, source: Source, encoding: str | None) -> None:
        self.path = source.path
        self.suffix = source.suffix
        self.has_bad_bytes = False
        self._source = source
        if encoding is not None:
            try:
                "a".encode(encoding)
            except (LookupError, ValueError):
                raise DataError(
                    f"data.encoding={encoding} is not a known encoding. Usual ones are utf-8, utf-16 and cp1252."
                ) from None
        self._encoding = unicode_encoding(source.head) or encoding
        self._may_hide_utf8 = self._encoding is None and not old_run()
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
        return chain.from_iterable(self._batches_of_lines())

    def problem_in(self, content: str) -> str | None:
        if self.has_bad_bytes and _REPLACEMENT in content:
            return f"has bytes that are not {self._encoding}; set data.encoding if the file is in another encoding"
        return None

    def _with_line_feeds(self, chunk: str) -> str:
        if "\r" not in chunk:
            return chunk
        if self._cr_ends_lines:
            return chunk.replace("\r\n", "\n").replace("\r", "\n")
        return chunk.replace("\r\r\n", "\n").replace("\r\n", "\n")

    def _batches_of_lines(self) -> Iterator[list[str]]:
        unfinished, count = "", 0
        for chunk in self.chunks():
            lines = chunk.split("\n")
            lines[0] = unfinished + lines[0]
            if len(lines[0]) > limits.MAX_ROW_CHARACTERS:
                raise limits.row_too_long(self.path, count + 1)
            unfinished = lines.pop()
            count += len(lines)
            yield lines
        # DOS ends a file with Ctrl-Z, and some exports pad it with NULs.
        if unfinished := unfinished.rstrip("\x1a\0"):
            yield [unfinished]

    def _decoded(self) -> Iterator[str]:
        decoder = None
        for number, chunk in enumerate(chain(self._source.chunks(), [b""])):
            # The guess waits for the first byte that needs it, so that nothing is read ahead in plain ASCII.
            if self._encoding is None and chunk.isascii():
                yield chunk.decode("ascii")
                continue
            self._encoding = self._encoding or guess_encoding(self._source)
            decoder = decoder or codecs.getincrementaldecoder(self._encoding)()
            if self._may_hide_utf8 and self._encoding == "cp1252":
                self._refuse_utf8(chunk)
            text = self._decode(decoder, chunk)
            yield text if number else text.lstrip("\ufeff")

    def _refuse_utf8(self, chunk: bytes) -> None:
        """The guess rests on the first lines, and UTF-8 that was appended to them decodes with no error."""
        matches = (signs.search(chunk) for first, signs in _UTF8_SIGNS.items() if first in chunk)
        if found := next(filter(None, matches), None):
            raise mixed_encodings(self._source, chunk[max(found.start() - 40, 0) : found.end() + 20])

    def _decode(self, decoder: codecs.IncrementalDecoder, chunk: bytes) -> str:
        state = decoder.getstate()
        try:
            return decoder.decode(chunk, final=not chunk)
        except UnicodeError as error:
            if decoder.errors == "replace":
                raise DataError(f"{self.path} is not in {self._encoding} ({error}). Correct data.encoding.") from error
        self.has_bad_bytes = True
        decoder.setstate(state)
        decoder.errors = "replace"
        return self._decode(decoder, chunk)
