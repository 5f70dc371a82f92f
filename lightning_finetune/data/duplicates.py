"""Which rows are copies of each other, and what they do to the scores."""

import hashlib
import re
import unicodedata
import warnings
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lightning_finetune.errors import FineTuneWarning

_ASCII_SPACE = bytes(code for code in range(128) if chr(code).isspace())
_DIGIT = re.compile(r"\d")
# The sign or point before a number, and what stands between two runs of digits.
_MARKS_OF_NUMBERS = re.compile(r"(?<![a-z0-9.-])([-\u2013.]\.?\d+)|(?<=\d)(?:([^\w\s])|\W{0,3}\s)(\d+)")
_MOST_ROWS_OF_AN_ID = 5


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
    return _hashes(map(_without_punctuation, texts))


def exact_text_hashes(texts: Iterable[str]) -> np.ndarray:
    """Equal for texts that differ only in case and white space."""
    return _hashes(_without_spaces(_folded(text)) for text in texts)


def table_hash(categories: Iterable[str], numbers: Sequence[float]) -> int:
    """The hash of a table's row, whether its file has `True` or `true`. Models store these too."""
    return int.from_bytes(_digest(_bytes("\0".join(categories).lower()) + array("d", numbers).tobytes()), "little")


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


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=8).digest()


def _hashes(contents: Iterable[bytes]) -> np.ndarray:
    digests = bytearray()
    for content in contents:
        digests += _digest(content)
    return np.frombuffer(digests, dtype="<u8")


def repeat_by_chance(hashes: np.ndarray, columns: Iterable[np.ndarray], label_ids: np.ndarray) -> bool:
    """Whether the equal rows of a table are different events, and not copies as a join or a second export makes."""
    _, groups, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    if len(sizes) > 0.99 * len(hashes):
        return False
    if len(sizes) ** 2 <= 5 * len(hashes):
        return True
    # One very common row, such as that with every cell missing, would make most of the pairs.
    usual = sizes[groups] <= 10 * np.median(sizes[groups])
    groups, label_ids = groups[usual], label_ids[usual]
    pairs, distinct = len(groups) * (len(groups) - 1) / 2, len(np.unique(groups))
    equal, by_chance = _equal_pairs(groups), pairs
    for column in columns:
        is_id = len(np.unique(column[usual])) == distinct >= len(groups) / _MOST_ROWS_OF_AN_ID
        by_chance *= 0 if is_id else _equal_pairs(column[usual]) / pairs
    if equal <= 1.5 * by_chance + 4 * by_chance**0.5:
        return True
    # Columns that follow from each other make more equal rows too. But events differ in their labels, and copies don't.
    differing = equal - _equal_pairs(groups * (label_ids.max() + 1) + label_ids)
    return bool(differing > (1 - _equal_pairs(label_ids) / pairs) * (1.25 * by_chance + 0.05 * equal))


def _equal_pairs(values: np.ndarray) -> float:
    counts = np.unique(values, return_counts=True)[1].astype(float)
    return float(counts @ (counts - 1) / 2)


def rows_in_conflict(keys: np.ndarray, label_ids: np.ndarray) -> np.ndarray:
    """Those that have a copy with another label."""
    _, first, groups = np.unique(keys, return_index=True, return_inverse=True)
    return np.flatnonzero(np.isin(groups, groups[label_ids != label_ids[first[groups]]]))


@dataclass
class Copies:
    """Rows with equal `keys` are copies of each other."""

    keys: np.ndarray
    describe: Callable[[int], str]

    def of(self, others: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
        """For each of `rows`, whether it is a copy of a row in one of the `others`."""
        return np.isin(self.keys[rows], self.keys[np.concatenate([rows[:0], *others])])

    def count_overlap(self, splits: Mapping[str, np.ndarray]) -> int:
        """How many rows are copies of a row in an earlier split."""
        parts = list(splits.values())
        return sum(int(self.of(parts[:at], rows).sum()) for at, rows in enumerate(parts))

    def warn_of_conflicts(self, rows: np.ndarray) -> None:
        if len(rows):
            warnings.warn(
                f"{len(rows):,} of {len(self.keys):,} rows are equal to another row that has a different label, such "
                f"as {self.describe(rows[0])[:60]!r}. No model can get them all right. If they are many, the label "
                "may depend on a column that is not read, or each row may hold one of several labels.",
                FineTuneWarning,
                stacklevel=2,
            )

    def warn_of_few_distinct_test_rows(self, rows: np.ndarray) -> None:
        _, first, counts = np.unique(self.keys[rows], return_index=True, return_counts=True)
        if len(counts) < len(rows) / 2:
            warnings.warn(
                f"The {len(rows):,} test rows hold only {len(counts):,} distinct ones, so the scores rest on few "
                f"examples: {self.describe(rows[first[counts.argmax()]])[:60]!r} is there {counts.max():,} times. "
                "Remove the copies from the file.",
                FineTuneWarning,
                stacklevel=2,
            )
