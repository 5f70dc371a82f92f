"""The encoding of a file that does not state it."""

import codecs
import re
import warnings

from lightning_finetune.data.reading.source import Source
from lightning_finetune.errors import ConfigError, DataError, FineTuneWarning
from lightning_finetune.extras import import_extra

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_EVIDENCE_LINES = 500
_EVIDENCE_CHUNKS = 32

# charset-normalizer confuses the Latin code pages on mostly English text, so alphabets tell those apart.
_WESTERN = "cp1252"
_LATIN_CODE_PAGES = (_WESTERN, "cp1254", "cp1250", "iso8859-2", "mac-roman", "cp850", "cp1257")
_OTHER_CODE_PAGES = (
    *("cp1251", "koi8_r", "cp866", "cp1253", "cp1255", "cp1256", "cp874"),
    *("cp932", "euc_jp", "gb18030", "big5", "cp949"),
)
_LETTERS_OF_LANGUAGE = {
    "French": "àâæçéèêëîïôœùûüÿ",
    "German": "äöüßé",
    "Spanish": "áéíñóúü",
    "Portuguese": "áâãàçéêíóôõú",
    "Italian and Catalan": "àèéìíïòóùúüç",
    "Dutch": "áéèëíïóöúü",
    "Nordic": "åäæöøé",
    "Icelandic": "áðéíóúýþæö",
    "Turkish": "âçğıîöşûü\u0307",
    "Polish": "ąćęłńóśźż",
    "Czech": "áčďéěíňóřšťúůýž",
    "Slovak": "áäčďéíĺľňóôšťúýž",
    "Hungarian": "áéíóöőúüű",
    "Romanian": "ăâîşţ",
    "Croatian": "čćđšž",
    "Lithuanian": "ąčęėįšųūž",
    "Latvian": "āčēģīķļņšūž",
    "Estonian": "äõöüšž",
}
_ALPHABETS = [frozenset(letters) for letters in _LETTERS_OF_LANGUAGE.values()]
_LETTER = re.compile(r"[^\W\d\x00-\x7fªº²³¹µ¼½¾]")
_USUAL_SIGNS = "\xa0\xad\xb4\u2013\u2014\u2018\u2019“”„…«»•·€£¥¢°®©™\xd7"
# What a wrong code page leaves: a sign inside a word, a capital after a small letter, or a sign that nobody types.
_GARBLE = re.compile(
    rf"[a-z][^\w\x00-\x7f{_USUAL_SIGNS}]+[a-z]|[a-z][²³¹¼½¾][a-z]|[a-z][À-ÖØ-ÞŠŒŽŸ]|[\x80-\x9f\ufffd¤¦¨¬¯\xb8ƒ‡‰\u02c6\u02dc]"
)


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
    # Text in another encoding is hardly ever valid UTF-8, so a fair share of valid lines settles it.
    valid_lines = [line for line in lines if line.decode("utf-8", "ignore").encode() == line]
    if 4 * len(valid_lines) >= len(lines):
        return "utf-8"
    misfits = {page: _count_misfits(lines, page) for page in _LATIN_CODE_PAGES}
    if misfits[_WESTERN] <= len(lines) / 10 and not valid_lines:
        return _WESTERN
    evidence = b"\n".join(lines)
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{3,}", evidence)))
    if in_runs > 0.3 * len(re.findall(rb"[\x80-\xff]", evidence)):
        encoding = _guess_other_script(source, evidence)
    else:
        best = min(misfits, key=misfits.__getitem__)
        encoding = best if misfits[best] < misfits[_WESTERN] / 2 else _WESTERN
    example = max((valid_lines or lines)[:5], key=len).decode(encoding, "replace")
    start = max(next(at for at, letter in enumerate(example + "é") if not letter.isascii()) - 20, 0)
    warnings.warn(
        f"{source.path} is not UTF-8, and is read as {encoding}: {example[start : start + 70]!r}. "
        "If that looks wrong, set data.encoding.",
        FineTuneWarning,
        stacklevel=2,
    )
    return encoding


def _lines_beyond_ascii(source: Source) -> list[bytes]:
    lines: list[bytes] = []
    unfinished, chunks_seen = b"", 0
    for chunk in source.chunks():
        # JSON can be one long line, so it is cut between records too.
        *pieces, unfinished = re.split(rb"[\r\n]|\}, ?\{", unfinished + chunk)
        unfinished = b"" if unfinished.isascii() else unfinished
        lines += [piece for piece in pieces if not piece.isascii()]
        chunks_seen += bool(lines) or not unfinished.isascii()
        if len(lines) >= _EVIDENCE_LINES or chunks_seen >= _EVIDENCE_CHUNKS:
            unfinished = unfinished.rpartition(b" ")[0]
            break
    return (lines if unfinished.isascii() else [*lines, unfinished])[:_EVIDENCE_LINES]


def _count_misfits(lines: list[bytes], code_page: str) -> int:
    """How many lines would be garbled, or mix letters that no one language has."""
    count = 0
    for line in lines:
        text = line.decode(code_page, "replace")
        letters = set("".join(_LETTER.findall(text)).lower()) - {"i"}
        count += bool(_GARBLE.search(text)) or not any(letters <= alphabet for alphabet in _ALPHABETS)
    return count


def _guess_other_script(source: Source, evidence: bytes) -> str:
    advice = "Set data.encoding (such as cp1251, cp932 or gb18030), or save the file as UTF-8."
    try:
        detector = import_extra("charset_normalizer", "files", f"Guessing the encoding of {source.path}")
    except ConfigError as error:
        raise DataError(f"{error}\n{advice}") from error
    match = detector.from_bytes(evidence, cp_isolation=list(_OTHER_CODE_PAGES), preemptive_behaviour=False).best()
    if match is None:
        raise DataError(f"{source.path} is not UTF-8, and its encoding cannot be told.\n{advice}")
    return match.encoding
