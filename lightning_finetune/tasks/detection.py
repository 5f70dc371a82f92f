"""Which task a column of labels is for. Where it could be for several, all are named."""

import math
import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from lightning_finetune.errors import DataError
from lightning_finetune.reading import lists
from lightning_finetune.reading.cells import is_missing, normalize_label, number_readings
from lightning_finetune.reading.names import words_of
from lightning_finetune.reading.spans import are_span_tags
from lightning_finetune.tasks.base import Task
from lightning_finetune.tasks.classes import MOST_STEPS_OF_A_SCALE, SCALE_WORDS
from lightning_finetune.tasks.classification import Classification
from lightning_finetune.tasks.labels import LabelColumn
from lightning_finetune.tasks.multi_label import MultiLabel
from lightning_finetune.tasks.regression import Regression
from lightning_finetune.tasks.tagging import Tagging, tags_in
from lightning_finetune.wording import listing

_CLASS_WORDS = {"class", "category", "topic", "intent", "code", "id", "type", "cluster", "group"}
_MEASURE_WORDS = SCALE_WORDS | {"similarity", "relatedness", "price", "age", "points", "count", "amount", "value"}
# A smaller share of rows with several labels may be slips in a file of classes.
_SURE_SHARE_OF_LISTS = 0.05
_SURE_COUNT_OF_DECIMALS = 50
# Such as the 2.10 of a numbered list of topics.
_ENTRY = re.compile(r"[1-9]\d*\.[1-9]\d*")
# Where nothing says otherwise. Rows are read as for this task until their labels have told.
DEFAULT_TASK: type[Task] = Classification


class Candidates(NamedTuple):
    """The tasks that a column could be for, if any, and what it holds, in words that follow its name."""

    tasks: tuple[type[Task], ...]
    reason: str = ""


_CLASSES = Candidates((Classification,))


def find_task(column: LabelColumn, *, most_numbered_classes: int = MOST_STEPS_OF_A_SCALE) -> type[Task]:
    tasks, reason = examine(column, most_numbered_classes)
    if not tasks:
        raise DataError(
            f"{column} {reason}.\nSave a list of names for data.task=multi_label, or a list of words and a list of "
            "their tags for data.task=tagging."
        )
    if len(tasks) == 1:
        return tasks[0]
    raise doubt(f"{column} {reason}", *tasks)


def doubt(finding: str, *tasks: type[Task]) -> DataError:
    choices = "".join(f"\n  data.task={task.name}: {task.meaning}" for task in tasks)
    return DataError(f"{finding}, so the task is in doubt. Name it:{choices}")


def examine(column: LabelColumn, most_numbered_classes: int = MOST_STEPS_OF_A_SCALE) -> Candidates:
    marks = set(map(normalize_label, column.style.unlabelled or ()))
    counts = column.mapped(
        lambda cell: [] if is_missing(cell) or normalize_label(cell) in marks else [cell.strip()]
    ).counts
    if not counts:
        return _CLASSES
    return (
        _examine_lists(counts, has_blanks=counts.total() < column.counts.total())
        or _examine_numbers(counts, words_of(column.name), most_numbered_classes)
        or _examine_separated(counts)
        or _CLASSES
    )


def _examine_lists(counts: Counter[str], has_blanks: bool) -> Candidates | None:
    enclosed = {cell: lists.items_of(cell) for cell in counts if lists.is_enclosed(cell)}
    nested = [cell for cell, items in enclosed.items() if items is None]
    if 2 * sum(counts[cell] for cell in nested) > counts.total() - counts["[]"]:
        return Candidates((), f"holds lists of records ({listing(nested, 1)}), and not of names")
    tags = [tag for cell in list(counts)[:1000] for tag in tags_in(cell)]
    if are_span_tags(tags):
        return Candidates((Tagging,), f"holds tags of words, such as {listing(sorted(set(tags)), 3)}")
    several = [cell for cell, items in enclosed.items() if items is not None and len(items) != 1]
    is_whole_column = len(enclosed) == len(counts)
    # "[other]" and "[yes, mostly]" can be names of classes among others.
    if any(cell[1:2] in "\"']" or is_whole_column or 2 * len(enclosed) > len(counts) for cell in several):
        return Candidates((MultiLabel,), f"holds lists of labels, such as {listing(several, 2)}")
    if is_whole_column and has_blanks:
        return Candidates((Classification, MultiLabel), "holds lists of one label, and rows with none")
    return None


def _examine_separated(counts: Counter[str]) -> Candidates | None:
    for separator in (*lists.SEPARATORS, *lists.LOOSE_SEPARATORS):
        joined = [cell for cell in counts if len(lists.parts_of(cell, separator)) > 1]
        if joined and lists.joins_labels(counts, separator):
            is_common = sum(counts[cell] for cell in joined) >= _SURE_SHARE_OF_LISTS * counts.total()
            is_sure = is_common and len(joined) > 1 and separator in lists.SEPARATORS
            tasks = (MultiLabel,) if is_sure else (Classification, MultiLabel)
        elif joined and separator in lists.SEPARATORS and lists.has_moving_parts(counts, separator):
            tasks = (Classification, MultiLabel)
        else:
            continue
        return Candidates(tasks, f"seems to hold several labels in a cell, such as {listing(joined, 2)}")
    return None


def _examine_numbers(counts: Counter[str], words: frozenset[str], most_classes: int) -> Candidates | None:
    readings = {cell: number_readings(cell) for cell in counts}
    others = [cell for cell in counts if not readings[cell]]
    is_joined = any(mark in cell for cell in others for mark in lists.SEPARATORS)
    if sum(counts[cell] for cell in others) > 0.2 * counts.total() or (is_joined and _examine_separated(counts)):
        return None
    values = Counter[float]()
    for cell in counts.keys() - others:
        values[next(iter(readings[cell].values()))] += counts[cell]
    what = f"has {len(values):,} distinct numbers from {min(values):,.10g} to {max(values):,.10g}"
    if with_comma := _numbers_that_may_be_lists(counts):
        return Candidates((MultiLabel, Regression), f"has cells such as {with_comma[0]!r}: two labels, or one number")
    is_few, are_scores = len(values) <= most_classes, _are_steps_of_a_score(values)
    is_mostly_rare = not is_few and sum(count == 1 for count in values.values()) > len(values) / 2
    are_entries = all(map(_ENTRY.fullmatch, counts)) and (is_few or len(values) < len(counts))
    if (is_few and not are_scores) or (are_entries and not words & _MEASURE_WORDS and not is_mostly_rare):
        return _CLASSES
    if words & _CLASS_WORDS and not is_mostly_rare:
        return _CLASSES
    if not all(value.is_integer() for value in values):
        is_sure = len(values) > _SURE_COUNT_OF_DECIMALS or (
            words & _MEASURE_WORDS and len(values) > MOST_STEPS_OF_A_SCALE
        )
        return Candidates((Regression,) if is_sure else (Classification, Regression), what)
    is_dense = len(values) > (max(values) - min(values)) / 2
    are_class_ids = is_dense and min(values) in (-1, 0, 1) and most_classes == MOST_STEPS_OF_A_SCALE
    are_codes = not is_dense and min(values.values()) > 2 and len(values) < counts.total() / 10
    if (are_class_ids or are_codes) and not (are_scores or is_mostly_rare or words & _MEASURE_WORDS):
        return _CLASSES
    return Candidates((Classification, Regression), what)


def _are_steps_of_a_score(values: Collection[float]) -> bool:
    """Such as tenths, percents or multiples of five. Stars and half stars are as good as classes, and so are a few."""
    if not all(value.is_integer() for value in values):
        return len(values) > 3 and not all((2 * value).is_integer() and abs(value) <= 10 for value in values)
    least = min(values)
    are_fives = sum(value % 5 == 0 for value in values) >= 0.8 * len(values)
    return len(values) > 4 and (max(values) == 100 or are_fives or math.gcd(*(int(v - least) for v in values)) > 1)


def _numbers_that_may_be_lists(counts: Counter[str]) -> list[str]:
    """Cells such as `3,12`, unless they are half stars, or cannot be labels, as `3,3` and `3,05` cannot."""
    pairs = {cell: cell.split(",") for cell in counts if "," in cell and "," in normalize_label(cell)}
    if not pairs or any(len(parts) != 2 or not parts[1].isdigit() for parts in pairs.values()):
        return []
    if {last for _, last in pairs.values()} <= {"5", "50", "25", "75"}:
        return []
    if any(first == last or (last.startswith("0") and last != "0") for first, last in pairs.values()):
        return []
    return list(pairs) if lists.joins_labels(counts, ",") else []
