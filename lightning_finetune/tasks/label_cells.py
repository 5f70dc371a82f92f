"""Where a row's label stands: in one cell, or in a column of 0 and 1 for each label."""

import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

from lightning_finetune.errors import ConfigError, DataError, FineTuneWarning
from lightning_finetune.old_runs import old_run
from lightning_finetune.reading.cells import is_missing, normalize_label, plain_number
from lightning_finetune.reading.columns import profile
from lightning_finetune.reading.names import NOT_FLAG_WORDS
from lightning_finetune.reading.rows import Table
from lightning_finetune.tasks import labels
from lightning_finetune.tasks.base import Objection, Task
from lightning_finetune.tasks.classification import Classification
from lightning_finetune.tasks.detection import doubt
from lightning_finetune.tasks.labels import BLANK, NO, UNSURE, YES, LabelColumn, LabelStyle, flag_of, knows
from lightning_finetune.tasks.multi_label import MultiLabel, label_of
from lightning_finetune.wording import listing

# A smaller share of zeros may be slips in a sheet that marks only the yeses.
_SURE_SHARE_OF_ZEROS = 0.1


@dataclass
class LabelCells:
    """One column."""

    places: list[int]
    names: list[str]

    @property
    def name(self) -> str:
        return ", ".join(self.names)

    def cell(self, values: list[str]) -> str:
        """What the row has for its label, as one cell. A ValueError says why there is none."""
        return values[self.places[0]]

    def style_of(self, task: type[Task], column: LabelColumn) -> LabelStyle:
        """The style in which to read a file that has these cells."""
        return task.style_of(column)

    def screen(self, task: type[Task], sample: Sequence[str], style: LabelStyle) -> Objection:
        """Tells which cells are no labels, given the file's first ones."""
        objection_of_task, is_known = task.screen(sample), knows(style)
        marks = {normalize_label(mark) for mark in style.unlabelled or ()}

        def objection(cell: str) -> str | None:
            if (reason := objection_of_task(cell)) and not is_known(cell):
                return reason
            if met := marks and marks.intersection(map(normalize_label, task.parts(cell, style))):
                return f"the label {min(met)!r} marks a missing value (see data.unlabelled)"
            return None

        return objection

    def label(self, cell: str, style: LabelStyle) -> str:
        """A cell as the task settles it."""
        return cell

    def with_other_flags(self, table: Table, inputs: Collection[int]) -> "LabelCells":
        """For a file to score, where a further column of 0 and 1 may be a new label, or no label at all."""
        return self

    def _other_flags(self, table: Table, inputs: Collection[int]) -> dict[int, str]:
        return {at: table.columns[at] for at in find_flags(table, inputs) if at not in self.places}


@dataclass
class Threshold(LabelCells):
    """A number that makes the class 1 from `positive_from` on, and the class 0 below."""

    positive_from: float

    @staticmethod
    def task(named: type[Task] | None, label_columns: int) -> type[Task]:
        if named not in (None, Classification) or label_columns > 1:
            raise ConfigError("data.positive_from makes two classes of one column. Leave it out for another task.")
        return Classification

    def cell(self, values: list[str]) -> str:
        if not is_missing(cell := super().cell(values)):
            self._number(cell)
        return cell

    def style_of(self, task: type[Task], column: LabelColumn) -> LabelStyle:
        # The names are those of the two classes, and say nothing of the numbers.
        numbers = column._replace(style=replace(column.style, names=None))
        return column.style.filled(unlabelled=labels.unlabelled_marks(numbers))

    def label(self, cell: str, style: LabelStyle) -> str:
        return str(int(self._number(cell) >= self.positive_from))

    def _number(self, cell: str) -> float:
        return plain_number(normalize_label(cell), self.name)


@dataclass
class OneHot(LabelCells):
    """A column for each class. `others` are by place, and count only for a row that has none of those."""

    others: dict[int, str] = field(default_factory=dict)

    def cell(self, values: list[str]) -> str:
        marked = list(compress(self.names, (flag == YES for flag in _flags(self, values))))
        marked = marked or [name for at, name in self.others.items() if flag_of(values[at]) == YES]
        if len(marked) != 1:
            raise ValueError(f"{len(marked)} classes are marked, and not one")
        return marked[0]

    def style_of(self, task: type[Task], column: LabelColumn) -> LabelStyle:
        return column.style.filled(has_codes=True)

    def screen(self, task: type[Task], sample: Sequence[str], style: LabelStyle) -> Objection:
        return lambda cell: None

    def with_other_flags(self, table: Table, inputs: Collection[int]) -> LabelCells:
        return replace(self, others=self._other_flags(table, inputs))


@dataclass
class Flags(LabelCells):
    """A column for each of several labels. A cell has the row's flags between commas."""

    def cell(self, values: list[str]) -> str:
        return ",".join(_flags(self, values))

    def style_of(self, task: type[Task], column: LabelColumn) -> LabelStyle:
        style, is_present = column.style, knows(LabelStyle(names=self.names))
        if missing := [name for name in style.names or () if not is_present(name)]:
            raise DataError(
                f"{column.file} lacks the label columns {listing(missing)}, which the training file has.\n"
                "Give each label a column, with 0 in every row if no row has that label."
            )
        counts = self._counts(column)
        whole = sum(counts, Counter[str]())
        noes = Counter({flag: count for flag, count in whole.items() if flag not in (YES, UNSURE)})
        usual_no = NO if (whole[NO] and not style.blank_is_no) or not noes else noes.most_common(1)[0][0]
        style = style.filled(no_mark=usual_no, has_codes=True)
        written = {NO, style.no_mark} - {BLANK}
        meanings = {_blank_is_no(each, written) for each in counts if each[BLANK] and each.total() > each[BLANK]}
        if style.blank_is_no is None and whole[BLANK]:
            if None in meanings or len(meanings) > 1:
                raise _doubt_of_blanks(column, "has many blanks, and writes a no in only a few cells or columns")
            style = replace(style, blank_is_no=meanings != {False} if meanings else not written & whole.keys())
        elif style.no_mark == BLANK and meanings == {False} and column.style.names is not None:
            style = replace(style, blank_is_no=False)
        if whole[YES] and noes and not (written & whole.keys() or (style.blank_is_no and whole[BLANK])):
            raise _doubt_of_blanks(column, "writes no 0, and its other cells count as unjudged")
        return style

    def _counts(self, column: LabelColumn) -> list[Counter[str]]:
        """How often each column has each flag. Where zeros are written, a blank row says nothing of blank cells."""
        counts = [Counter[str]() for _ in self.places]
        writes_zeros = any(NO in cell for cell in column.counts)
        for cell, count in column.counts.items():
            if cell.strip(",") or not writes_zeros:
                for of_column, flag in zip(counts, cell.split(","), strict=True):
                    of_column[flag] += count
        return counts

    def screen(self, task: type[Task], sample: Sequence[str], style: LabelStyle) -> Objection:
        zeros = sum(cell.count(NO) for cell in sample) / max(1, len(sample) * len(self.places))
        skips_blank_rows = style.blank_is_no is False or zeros > (_SURE_SHARE_OF_ZEROS if style.no_mark == BLANK else 0)
        judged = {YES, NO, style.no_mark} - {BLANK} | (set() if skips_blank_rows else {BLANK})
        is_settled = style.no_mark is not None
        return lambda cell: "the labels are blank" if is_settled and judged.isdisjoint(cell.split(",")) else None

    def label(self, cell: str, style: LabelStyle) -> str:
        flags = dict(zip(self.names, cell.split(","), strict=True))
        judged = {YES, NO, style.no_mark} - {BLANK} | ({BLANK} if style.blank_is_no else set())
        names = [name for name, flag in flags.items() if flag == YES]
        return label_of(names, [name for name, flag in flags.items() if flag not in judged])

    def with_other_flags(self, table: Table, inputs: Collection[int]) -> LabelCells:
        if others := list(self._other_flags(table, inputs).values()):
            warnings.warn(
                f"{table.path} also has 0 and 1 in columns that the model does not know: {listing(others)}. "
                "They are not scored. To count them as missed labels, name each label's column with --label-column.",
                FineTuneWarning,
                stacklevel=2,
            )
        return self


def _blank_is_no(flags: Counter[str], written: set[str | None]) -> bool | None:
    """By the flags of one column, of which `written` stand for a no. None where they leave doubt."""
    noes = sum(count for flag, count in flags.items() if flag in written)
    if noes > flags[BLANK] or noes >= _SURE_SHARE_OF_ZEROS * flags.total():
        return False
    return None if noes else True


def _doubt_of_blanks(column: LabelColumn, finding: str) -> DataError:
    return DataError(
        f"{column.file} {finding}. Write 0 for each no in {column.name:.80}, or say in training what a blank is:\n"
        "  data.blank_is_no=true: the row does not have the label\n"
        "  data.blank_is_no=false: nobody has judged it, so it is left out of the loss and the scores"
    )


def _flags(cells: LabelCells, values: list[str]) -> list[str]:
    flags = []
    for at, name in zip(cells.places, cells.names, strict=True):
        if (flag := flag_of(values[at])) is None:
            raise ValueError(f"{name} is {values[at].strip()!r:.40}, and not 0 or 1")
        flags.append(flag)
    return flags


def label_cells(table: Table, places: list[int], task: type[Task] | None) -> tuple[LabelCells, type[Task] | None]:
    """Also returns the task, which several columns settle."""
    names, file = [table.columns[at] for at in places], table.path
    if len(places) == 1:
        return LabelCells(places, names), task
    rows = [[flag_of(row.values[at]) for at in places] for row in table.sample if not row.problem]
    are_flags = 2 * sum(row.count(None) for row in rows) < len(rows) / 2
    if not are_flags or (task and not issubclass(task, Classification | MultiLabel)):
        raise ConfigError(
            f"data.label_column names several columns of {file}: {listing(names)}. That is for a column of 0 and 1 per "
            "label.\nFor classes or numbers, train a model on each column."
        )
    if task is None and all(row.count(YES) == 1 for row in rows):
        raise doubt(f"In {file}, each row has a 1 in just one of {listing(names)}", Classification, MultiLabel)
    task = task or MultiLabel
    return (OneHot if issubclass(task, Classification) else Flags)(places, names), task


def find_flags(table: Table, other_than: Collection[int]) -> list[int]:
    """The columns of 0 and 1, if at least two of them vary."""
    places, varying = [], 0
    for column in profile(table, other_than):
        if column.words & NOT_FLAG_WORDS or not any(column.cells) or len(set(column.cells)) > 6:
            continue
        flags = list(map(flag_of, column.cells))
        # A few other values are slips. A column of gaps alone says nothing.
        if flags.count(None) <= 0.05 * len(flags) and (YES in flags or NO in flags or old_run()):
            places.append(column.at)
            varying += YES in flags and bool(set(flags) - {YES, None})
    return places if varying > 1 else []
