"""A file's bytes as text and lines, whatever its encoding and line ends."""

import codecs
import re
import warnings
from collections.abc import Iterator
from itertools import chain

from lightning_finetune.errors import DataError, FineTuneWarning
from lightning_finetune.old_runs import old_run
from lightning_finetune.reading import limits
from lightning_finetune.reading.unpacking import FileBytes

_REPLACEMENT = "\ufffd"
# Accents and curly quotes in UTF-8. Each is searched for only where its first byte occurs, which is far faster.
_UTF8_SIGNS = {0xC3: re.compile(rb"\xc3[\x80-\xbf]"), 0xE2: re.compile(rb"\xe2\x80[\x80-\xbf]")}

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_EVIDENCE_LINES = 500
_EVIDENCE_CHUNKS = 32
_EVIDENCE_LINE_BYTES = 1_000_000
# In Windows Western, a word that ends in É or ß, and a sign such as an ellipsis after it.
_UTF8_BY_CHANCE = re.compile(rb"[\xc9\xdf][\x80-\xbf]")
# Hidden from chardet: control characters, and what it takes for foreign: a lone sign, a hard space, an apostrophe.
_MISLEADING = re.compile(rb"[\0-\x1f]|(?<![0-\xff])[\x80-\xff](?![0-\xff])|(?<=[ -~])[\x92\xa0\xb4](?=[ -~])")
# Long stretches of ASCII would drown the other letters, so only their ends are kept.
_LONG_ASCII = re.compile(rb"([ -~]{12})[ -~]+([ -~]{12})")

_WESTERN = "cp1252"
# A few accents in English text fit many code pages about as well, and then Western is by far the likeliest.
_LEAD_OVER_WESTERN = 0.03


class FileText:
    """The decoded content, in which every line ends with "\\n"."""

    def __init__(self, source: FileBytes, encoding: str | None) -> None:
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


def unicode_encoding(head: bytes) -> str | None:
    """The encoding that a byte order mark shows, or the zero bytes that UTF-16 and UTF-32 put beside each line feed."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    zeros = [head[offset:4096:4].count(0) / max(len(head[offset:4096:4]), 1) for offset in range(4)]
    for encoding, low_bytes, high_bytes, least in (
        ("utf-32-le", zeros[:1], zeros[2:], 0.9),
        ("utf-32-be", zeros[3:], zeros[:2], 0.9),
        ("utf-16-le", zeros[0::2], zeros[1::2], 0.1),
        ("utf-16-be", zeros[1::2], zeros[0::2], 0.1),
    ):
        if min(high_bytes) > least and max(low_bytes) < min(high_bytes) / 5:
            return encoding
    return None


def guess_encoding(source: FileBytes) -> str:
    """UTF-8 or Windows Western where the bytes fit; else the best guess, with a warning."""
    lines = _lines_beyond_ascii(source)
    # One damaged letter makes chardet rule out UTF-8. Other encodings hardly ever make valid lines of it.
    valid_lines = [line for line in lines if line.decode("utf-8", "ignore").encode() == line]
    if 4 * len(valid_lines) >= len(lines):
        return "utf-8"
    encoding = _likeliest_encoding([line for line in lines if line not in valid_lines])
    if encoding == _WESTERN:
        in_utf8 = [line for line in valid_lines if not _UTF8_BY_CHANCE.sub(b"", line).isascii()]
        if in_utf8 and not old_run():
            raise mixed_encodings(source, in_utf8[0][:70])
        return _WESTERN
    example = max((valid_lines or lines)[:5], key=len).decode(encoding, "replace")
    start = max(next(at for at, letter in enumerate(example + "é") if not letter.isascii()) - 20, 0)
    warnings.warn(
        f"{source.path} is not UTF-8, and is read as {encoding}: {example[start : start + 70]!r}. "
        "If that looks wrong, set data.encoding.",
        FineTuneWarning,
        stacklevel=2,
    )
    return encoding


def mixed_encodings(source: FileBytes, example: bytes) -> DataError:
    return DataError(
        f"{source.path} is in cp1252, but part of it is UTF-8 and would come out garbled: "
        f"{example.decode(_WESTERN, 'replace')!r}.\n"
        "Save all of its parts in one encoding. If that text is right as it stands, set data.encoding=cp1252."
    )


def _likeliest_encoding(lines: list[bytes]) -> str:
    import chardet  # Slow to load, and most files are UTF-8.

    text = _MISLEADING.sub(b" ", b" ".join([b"", *lines]))  # A start such as "OTTO" would be a font's signature.
    guesses = chardet.detect_all(
        _LONG_ASCII.sub(rb"\1 \2", text),
        ignore_threshold=True,
        encoding_era=chardet.EncodingEra.ALL & ~chardet.EncodingEra.MAINFRAME,
        prefer_superset=True,
        compat_names=False,
    )
    least = guesses[0]["confidence"] - _LEAD_OVER_WESTERN
    if any(guess["encoding"] == _WESTERN and guess["confidence"] > least for guess in guesses):
        return _WESTERN
    return guesses[0]["encoding"] or _WESTERN


def _lines_beyond_ascii(source: FileBytes) -> list[bytes]:
    lines: list[bytes] = []
    unfinished, chunks_seen = b"", 0
    for chunk in source.chunks():
        # JSON can be one long line, so it is cut between records too.
        *pieces, unfinished = re.split(rb"[\r\n]|\}, ?\{", unfinished + chunk)
        unfinished = b"" if unfinished.isascii() else unfinished
        lines += [piece for piece in pieces if not piece.isascii()]
        chunks_seen += bool(lines) or not unfinished.isascii()
        if len(lines) >= _EVIDENCE_LINES or chunks_seen >= _EVIDENCE_CHUNKS or len(unfinished) > _EVIDENCE_LINE_BYTES:
            unfinished = unfinished.rpartition(b" ")[0]
            break
    return (lines if unfinished.isascii() else [*lines, unfinished])[:_EVIDENCE_LINES]
