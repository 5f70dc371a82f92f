"""The encoding of a file that does not state it."""

import codecs
import re
import warnings

from lightning_finetune.errors import DataError, FineTuneWarning
from lightning_finetune.old_runs import old_run
from lightning_finetune.reading.source import Source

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


def guess_encoding(source: Source) -> str:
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


def mixed_encodings(source: Source, example: bytes) -> DataError:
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


def _lines_beyond_ascii(source: Source) -> list[bytes]:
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
