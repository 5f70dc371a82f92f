"""What people write in place of a label: for a row that nobody has labelled, and for a yes or a no."""

import re
from collections import Counter

from lightning_finetune.cells import is_missing, is_number, normalize_label
from lightning_finetune.errors import DataError
from lightning_finetune.tasks.base import LabelColumn
from lightning_finetune.tasks.classes import words_in

YES, NO, BLANK, UNSURE = "1", "0", "", "?"

_NUMBERS = ("-1", "-9", "-99", "-100", "-999", "-9999")
_DASHES = ("-", "--", "---", "\N{EN DASH}", "\N{EM DASH}")
_QUERIES = ("?", "??", "???", ".")
_NEGATIVE = re.compile(r"\W?[-\N{MINUS SIGN}]\W?\d")
_SIGNED_WORDS = {"sentiment", "polarity", "stance"}
_FLAG_OF_WORD = {
    **dict.fromkeys(("1", "true", "yes", "y", "x"), YES),
    **dict.fromkeys(("0", "false", "no", "n"), NO),
    **dict.fromkeys(_DASHES, "-"),
    **dict.fromkeys(_QUERIES, UNSURE),
    "": BLANK,
    "-1": "-1",
}


def flag_of(cell: str) -> str | None:
    """YES, NO, one of the few spellings of a gap, or None for any other cell."""
    if (flag := _FLAG_OF_WORD.get(cell)) is not None:
        return flag
    return _FLAG_OF_WORD.get(normalize_label(cell).lower(), "nan" if is_missing(cell) else None)


def unlabelled_marks(column: LabelColumn) -> list[str]:
    """The usual marks, but for those that are labels here. The rest hold for later files too, met here or not."""
    style, marks = column.style, (*_NUMBERS, *_DASHES, *_QUERIES)
    if style.unlabelled is not None:
        return list(style.unlabelled)
    if style.names is not None:
        return [mark for mark in marks if mark not in style.names]
    counts = Counter[str]()
    for cell, count in column.counts.items():
        counts[normalize_label(cell)] += count
    others = Counter({name: count for name, count in counts.items() if name not in marks and not is_missing(name)})
    if any(map(_NEGATIVE.match, others)):
        labels = list(_NUMBERS)
    else:
        labels = [mark for mark in _NUMBERS if counts[mark] and _is_a_value(mark, counts[mark], others, column)]
    if others.keys() & {"!", ",", ";", ":"}:
        labels += _DASHES + _QUERIES
    elif "+" in others:
        labels += _DASHES
    return [mark for mark in marks if mark not in labels]


def _is_a_value(mark: str, count: int, others: Counter[str], column: LabelColumn) -> bool:
    """For the only negative number of a column."""
    if others.keys() <= {"0", mark[1:]}:
        is_in_proportion = others.total() / 10 <= count <= 4 * others.total()
        if len(others) < 2 or is_in_proportion or words_in(column.name) & _SIGNED_WORDS:
            return True
    elif count < others.total() / 20 or not all(map(is_number, others)):
        return False
    raise DataError(
        f"{column} is {mark} in {count:,} of {count + others.total():,} rows. That can be a label, or mark the rows "
        f"that have none. Say which:\n  'data.unlabelled=[{mark}]': these rows are left out\n"
        f"  'data.unlabelled=[]': {mark} is a label like the others"
    )
