"""What people write in place of a label: for a row that nobody has labelled, and for a yes or a no."""

import json
import re
from collections import Counter

from lightning_finetune.cells import is_missing, is_number, normalize_label
from lightning_finetune.errors import DataError
from lightning_finetune.old_runs import old_run
from lightning_finetune.tasks.base import LabelColumn
from lightning_finetune.tasks.classes import words_in

YES, NO, BLANK, UNSURE = "1", "0", "", "?"

_NUMBERS = ("-1", "-9", "-99", "-100", "-999", "-9999")
_DASHES = ("-", "--", "---", "\N{EN DASH}", "\N{EM DASH}")
_QUERIES = ("?", "??", "???", ".")
_MARKS = (*_NUMBERS, *_DASHES, *_QUERIES)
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
    if (flag := _FLAG_OF_WORD.get(cell)) is None:
        flag = _FLAG_OF_WORD.get(normalize_label(cell).lower(), "nan" if is_missing(cell) else None)
    return flag if flag in (YES, NO, BLANK) or not old_run() else None


def unlabelled_marks(column: LabelColumn, *, are_classes: bool = False) -> list[str]:
    """The usual marks, but for those that are labels here. The rest hold for later files too, met here or not."""
    if column.style.unlabelled is not None:
        return list(column.style.unlabelled)
    if column.style.names is not None:
        return [mark for mark in _MARKS if mark not in column.style.names]
    column = column.mapped(lambda cell: [normalize_label(cell)])
    counts = column.counts
    others = Counter({name: count for name, count in counts.items() if name not in _MARKS and not is_missing(name)})
    if any(map(_NEGATIVE.match, others)):
        labels = list(_NUMBERS)
    else:
        labels = [mark for mark in _NUMBERS if counts[mark] and _is_a_value(mark, others, column)]
    if others.keys() & {"!", ",", ";", ":"}:
        labels += _DASHES + _QUERIES
    elif "+" in others:
        labels += _DASHES
    elif are_classes and 10 * counts[dash := max(_DASHES, key=counts.__getitem__)] > others.total():
        raise _doubt(dash, column)  # So many may be the class "none of these".
    return [mark for mark in _MARKS if mark not in labels]


def _is_a_value(mark: str, others: Counter[str], column: LabelColumn) -> bool:
    """For the only negative number of a column."""
    count = column.counts[mark]
    if others.keys() <= {"0", mark[1:]}:
        is_in_proportion = others.total() / 10 <= count <= 4 * others.total()
        if len(others) < 2 or is_in_proportion or words_in(column.name) & _SIGNED_WORDS:
            return True
    elif count < others.total() / 20 or not all(map(is_number, others)):
        return False
    raise _doubt(mark, column)


def _doubt(mark: str, column: LabelColumn) -> DataError:
    rest = [each for each in _MARKS if column.counts[each] and each != mark]
    left_out, kept = (json.dumps(marks, ensure_ascii=False) for marks in ([mark, *rest], rest))
    return DataError(
        f"{column} is {mark!r} in {column.counts[mark]:,} of {column.counts.total():,} rows. That can be a label, or "
        f"mark the rows that have none. Say which:\n  'data.unlabelled={left_out}': these rows are left out\n"
        f"  'data.unlabelled={kept}': it is a label like the others"
    )
