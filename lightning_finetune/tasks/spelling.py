"""One spelling for each label."""

import math
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from lightning_finetune.cells import normalize_label, tidy
from lightning_finetune.errors import DataError, FineTuneWarning
from lightning_finetune.old_runs import old_run
from lightning_finetune.tasks.base import LabelColumn
from lightning_finetune.tasks.style import Style

_MOST_CHANGES_SHOWN = 5
_DOTLESS_I = "\N{LATIN SMALL LETTER DOTLESS I}"
_DOTTED_CAPITAL_I = "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}"
# Stars come in halves and quarters. Other decimals that name a class are entries of a numbered list.
_ENTRY = re.compile(r"\d+\.\d*[1-46-9]0*")
_ENDS_IN_ZERO = re.compile(r"\d+\.\d+0")


def in_order(names: Iterable[str]) -> list[str]:
    """Numbers by value, then words by alphabet."""

    def key(name: str) -> tuple[float, str]:
        try:
            number = float(name)
        except ValueError:
            return math.inf, name
        return (number if math.isfinite(number) else math.inf), name

    return sorted(set(names), key=key)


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
    counts = Counter[str]()
    for cell, count in column.counts.items():
        counts[name_of_cell[cell]] += count
    usual: dict[str, str] = {}
    for names in _spellings(dict.fromkeys([*(column.style.names or ()), *counts])):
        usual |= dict.fromkeys(names, max(names, key=lambda name: (name in known, counts[name])))
    usual |= {name: name for name in known}
    _warn_of_changes(column, [f"{name!r} as {usual[name]!r}" for name in counts if usual[name] != name])
    return {cell: usual[name] for cell, name in name_of_cell.items()}


def knows(style: Style) -> Callable[[str], bool]:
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


def _warn_of_changes(column: LabelColumn, changes: list[str]) -> None:
    if changes:
        more = ", and so on" if len(changes) > _MOST_CHANGES_SHOWN else ""
        warnings.warn(
            f"{column.file} spells labels in several ways. Counting {', '.join(changes[:_MOST_CHANGES_SHOWN])}{more}. "
            "If they are different classes, give them different names.",
            FineTuneWarning,
            stacklevel=2,
        )
