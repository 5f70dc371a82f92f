"""One spelling for each label, over all files of a run."""

import math
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from lightning_finetune.cells import normalize_label
from lightning_finetune.errors import FineTuneWarning
from lightning_finetune.tasks.base import LabelColumn

_MOST_CHANGES_SHOWN = 5


def in_order(names: Iterable[str]) -> list[str]:
    """Numbers by value, then words by alphabet."""

    def key(name: str) -> tuple[float, str]:
        try:
            number = float(name)
        except ValueError:
            return math.inf, name
        return (number if math.isfinite(number) else math.inf), name

    return sorted(set(names), key=key)


def one_spelling(files: Sequence[LabelColumn]) -> dict[str, str]:
    """The label of each cell. `5.0` counts as `5`, and `Positive` and `positive.` as `positive` if that is usual."""
    name_of_cell = {cell: normalize_label(cell) for file in files for cell in file.counts}
    counts_of_file = [Counter[str]() for _ in files]
    for file, counts in zip(files, counts_of_file, strict=True):
        for cell, count in file.counts.items():
            counts[name_of_cell[cell]] += count
    spellings = defaultdict(list)
    for name in dict.fromkeys(name_of_cell.values()):
        spellings[_essence(name)].append(name)
    usual: dict[str, str] = {}
    for names in spellings.values():
        usual |= dict.fromkeys(names, max(names, key=lambda name: [counts[name] for counts in counts_of_file]))
    for file, counts in zip(files, counts_of_file, strict=True):
        _warn_of_joined_codes(file)
        _warn_of_changes(file, [f"{name!r} as {usual[name]!r}" for name in counts if usual[name] != name])
    return {cell: usual[name] for cell, name in name_of_cell.items()}


def _essence(name: str) -> str:
    """Single letters keep their case."""
    essence = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
    return essence if len(essence) > 1 else name


def _warn_of_changes(file: LabelColumn, changes: list[str]) -> None:
    if changes:
        more = ", and so on" if len(changes) > _MOST_CHANGES_SHOWN else ""
        warnings.warn(
            f"{file.file} spells labels in several ways. Counting {', '.join(changes[:_MOST_CHANGES_SHOWN])}{more}. "
            "If they are different classes, give them different names.",
            FineTuneWarning,
            stacklevel=2,
        )


def _warn_of_joined_codes(file: LabelColumn) -> None:
    """`1.1` and `1.10` are one number, but two entries in a numbered list of topics."""
    for code in map(str.strip, file.counts):
        if re.fullmatch(r"\d+\.\d*[1-9]0+", code) and code.rstrip("0") in file.counts:
            warnings.warn(
                f"{file.file} has the labels {code.rstrip('0')!r} and {code!r}, which count as one number. "
                "If they are different classes, give them names that are not numbers.",
                FineTuneWarning,
                stacklevel=2,
            )
            return
