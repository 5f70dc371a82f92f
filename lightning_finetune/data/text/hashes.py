"""Which texts are copies of each other."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from lightning_finetune.data.trained_rows import row_hash

_ASCII_SPACE = bytes(code for code in range(128) if chr(code).isspace())
_DIGIT = re.compile(r"\d")
# The sign or point before a number, and what stands between two runs of digits.
_MARKS_OF_NUMBERS = re.compile(r"(?<![a-z0-9.-])([-\u2013.]\.?\d+)|(?<=\d)(?:([^\w\s])|\W{0,3}\s)(\d+)")


class _Unmarked(dict[int, int | None]):
    """A table for `translate` that deletes punctuation and white space. Symbols and emoji say something, and stay."""

    def __missing__(self, code: int) -> int | None:
        letter = chr(code)
        is_mark = unicodedata.category(letter).startswith(("P", "Cf")) or letter in "`\u00b4~"
        self[code] = None if letter.isspace() or (is_mark and letter not in "%#") else code
        return self[code]


_UNMARKED = _Unmarked()
_ASCII_MARKS = bytes(code for code in range(128) if _UNMARKED[code] is None)


def text_hashes(texts: Iterable[str]) -> np.ndarray:
    """One uint64 for each text, equal for texts that differ only in case, white space and punctuation.

    Models store these, so the hash of a text must never change.
    """
    return np.fromiter((row_hash(_without_punctuation(text)) for text in texts), np.uint64)


def exact_text_hashes(texts: Iterable[str]) -> np.ndarray:
    """Equal for texts that differ only in case and white space."""
    return np.fromiter((row_hash(_without_spaces(_folded(text))) for text in texts), np.uint64)


def _folded(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFD", text).casefold()


def _without_spaces(text: str) -> bytes:
    return text.encode().translate(None, _ASCII_SPACE) if text.isascii() else _bytes("".join(text.split()))


def _without_punctuation(text: str) -> bytes:
    text = _folded(text)
    words = text.encode().translate(None, _ASCII_MARKS) if text.isascii() else _bytes(text.translate(_UNMARKED))
    if not words:
        return _without_spaces(text)
    # 1.5 is not 15, and -5 is not 5.
    marks = ["|".join(mark) for mark in _MARKS_OF_NUMBERS.findall(text)] if _DIGIT.search(text) else []
    # A bracket with no partner is a mouth, as in :) and :(.
    if left_open := text.count("(") + text.count("[") - text.count(")") - text.count("]"):
        marks.append("(" if left_open > 0 else ")")
    return b"\0".join([words, *map(_bytes, marks)])


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")
