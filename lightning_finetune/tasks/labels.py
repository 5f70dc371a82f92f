"""How a run's labels are written: one spelling for each, and what stands for a yes, a no or no label at all.

The training file settles that, and every later file is read by it.
"""

import json
import math
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from lightning_finetune.errors import DataError, FineTuneWarning
from lightning_finetune.old_runs import old_run
from lightning_finetune.reading.cells import is_missing, is_number, normalize_label, number_or_nan, tidy
from lightning_finetune.reading.names import words_of

CONFIG_KEY = "label_style"

_MOST_CHANGES_SHOWN = 5
_DOTLESS_I = "\N{LATIN SMALL LETTER DOTLESS I}"
_DOTTED_CAPITAL_I = "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}"
# Stars come in halves and quarters. Other decimals that name a class are entries of a numbered list.
_ENTRY = re.compile(r"\d+\.\d*[1-46-9]0*")
_ENDS_IN_ZERO = re.compile(r"\d+\.\d+0")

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


@dataclass(frozen=True)
class LabelStyle:
    """A field is None until a setting or a file has settled it."""

    # The classes, labels or kinds of spans that are known before the file is read. The model has them anyway.
    names: Sequence[str] | None = None
    # The labels that stand for a row which nobody has labelled.
    unlabelled: Sequence[str] | None = None
    # Whether `1.10` is another label than `1.1`.
    has_codes: bool | None = None
    # What stands between several labels in a cell.
    separator: str | None = None
    # In a column for each label: what is written for a no, and whether a blank is one too.
    no_mark: str | None = None
    blank_is_no: bool | None = None
    decimal_mark: str | None = None
    unit: str | None = None
    # Whether `1.520` could be in the thousands.
    may_be_thousands: bool | None = None
    # Whether equal bare tags in a row are one span.
    runs_join: bool | None = None

    @classmethod
    def of_settings(cls, unlabelled: Sequence[Any] | None, blank_is_no: bool | None = None) -> "LabelStyle":
        return cls(unlabelled=None if unlabelled is None else list(map(str, unlabelled)), blank_is_no=blank_is_no)

    def filled(self, **found: Any) -> "LabelStyle":
        """What is settled stays."""
        return replace(self, **{name: value for name, value in found.items() if getattr(self, name) is None})

    def config(self) -> dict[str, Any]:
        settled = {name: value for name, value in vars(self).items() if value is not None and name != "names"}
        return {CONFIG_KEY: settled}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "LabelStyle":
        # The releases that stored no style read every decimal as a number.
        stored = config.get(CONFIG_KEY, {"has_codes": False})
        return cls(**{field.name: stored.get(field.name) for field in fields(cls)})


class LabelColumn(NamedTuple):
    """The labels of a file, or of all files of a run, and how many rows have each."""

    counts: Counter[str]
    name: str
    file: str
    style: LabelStyle = LabelStyle()

    def mapped(self, names_of: Callable[[str], Iterable[str]]) -> "LabelColumn":
        """The column of what `names_of` finds in each cell."""
        counts = Counter[str]()
        for cell, count in self.counts.items():
            for name in names_of(cell):
                counts[name] += count
        return self._replace(counts=counts)

    def __str__(self) -> str:
        return f"The column {self.name!r} of {self.file}"


def in_order(names: Iterable[str]) -> list[str]:
    """Numbers by value, then words by alphabet."""
    numbers = {name: number_or_nan(name) for name in names}
    return sorted(numbers, key=lambda name: (math.inf if math.isnan(numbers[name]) else numbers[name], name))


def has_codes(column: LabelColumn) -> bool:
    """Whether `1.10` is another label than `1.1`."""
    if column.style.has_codes is not None:
        return column.style.has_codes
    cells = set(map(tidy, column.counts))
    entries = sorted(filter(_ENTRY.fullmatch, cells))
    twins = [cell for cell in entries if _ENDS_IN_ZERO.fullmatch(cell) and normalize_label(cell) in cells]
    if 3 * len(twins) > len(entries):
        raise DataError(
            f"{column} has most of its labels in two forms, such as {normalize_label(twins[0])!r} and {twins[0]!r}.\n"
            "If those are one number, write them alike. If they are two classes, put a letter before each label."
        )
    return bool(entries)


def one_spelling(column: LabelColumn) -> dict[str, str]:
    """The label of each cell. `5.0` counts as `5`, and `Positive` and `positive.` as `positive` if that is usual.

    The names that are known already keep their spelling, and give it to the others.
    """
    are_codes, known = has_codes(column), set(column.style.names or ())
    name_of_cell = {cell: _name(cell, are_codes) for cell in column.counts}
    counts = column.mapped(lambda cell: [name_of_cell[cell]]).counts
    usual: dict[str, str] = {}
    for names in _spellings(dict.fromkeys([*(column.style.names or ()), *counts])):
        usual |= dict.fromkeys(names, max(names, key=lambda name: (name in known, counts[name])))
    usual |= {name: name for name in known}
    if changes := [f"{name!r} as {usual[name]!r}" for name in counts if usual[name] != name]:
        more = ", and so on" if len(changes) > _MOST_CHANGES_SHOWN else ""
        warnings.warn(
            f"{column.file} spells labels in several ways. Counting {', '.join(changes[:_MOST_CHANGES_SHOWN])}{more}. "
            "If they are different classes, give them different names.",
            FineTuneWarning,
            stacklevel=2,
        )
    return {cell: usual[name] for cell, name in name_of_cell.items()}


def knows(style: LabelStyle) -> Callable[[str], bool]:
    """Tells whether a cell is one of the known names, in any spelling."""
    known = {_essence(normalize_label(name)) for name in style.names or ()}
    return lambda cell: bool(known) and _essence(normalize_label(cell)) in known


def _name(cell: str, are_codes: bool) -> str:
    return tidy(cell) if are_codes and _ENDS_IN_ZERO.fullmatch(tidy(cell)) else normalize_label(cell)


def _essence(name: str) -> str:
    """Single letters keep their case. Turkish pairs its two letters i differently, so all four count as one."""
    essence = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
    if not old_run():
        essence = essence.replace("i\N{COMBINING DOT ABOVE}", "i").replace(_DOTLESS_I, "i")
    return essence if len(essence) > 1 else name


def _spellings(names: Iterable[str]) -> Iterator[list[str]]:
    """The names that are one label."""
    for alike in _grouped(names, _essence):
        # Only the capital I can be either letter. Where the others differ, these are different words.
        if any(
            _DOTLESS_I in letters and letters & {"i", _DOTTED_CAPITAL_I}
            for letters in map(set, zip(*alike, strict=False))
        ):
            yield from _grouped(alike, _in_turkish_lower_case)
        else:
            yield alike


def _in_turkish_lower_case(name: str) -> str:
    return name.replace("I", _DOTLESS_I).replace(_DOTTED_CAPITAL_I, "i").casefold().removesuffix(".")


def _grouped(names: Iterable[str], key: Callable[[str], str]) -> Iterable[list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups.values()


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
        if len(others) < 2 or is_in_proportion or words_of(column.name) & _SIGNED_WORDS:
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
