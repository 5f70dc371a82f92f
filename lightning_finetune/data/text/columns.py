"""Which columns of a file hold the texts: in a training file, and in any later one."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from lightning_finetune.data.layouts import Layout, kinds_of_columns
from lightning_finetune.errors import DataError
from lightning_finetune.reading import names
from lightning_finetune.reading.cells import has_letter
from lightning_finetune.reading.columns import Column, Columns, as_list, find_columns, find_text_column, profile
from lightning_finetune.reading.rows import Table
from lightning_finetune.reading.sentences import find_words_column
from lightning_finetune.tasks import Task, label_columns
from lightning_finetune.tasks.label_cells import LabelCells, label_cells
from lightning_finetune.tasks.label_columns import LABEL_KEY, TEXT_KEY

# In the order in which a model usually gets them.
_USUAL_PAIRS = (
    ("premise", "hypothesis"),
    ("text", "hypothesis"),
    ("text", "textpair"),
    ("question", "sentence"),
    ("question", "answer"),
    ("question", "passage"),
    ("question", "context"),
    ("query", "passage"),
    ("query", "document"),
    ("claim", "evidence"),
)
_STEMS = names.TEXT_WORDS | {"question", "sent", "s", "q", "string", "seq", "sequence", "input", "title", "satz"}
_MARKS = (("1", "2"), ("a", "b"), ("left", "right"), ("first", "second"))
_TEXT_NAMES = names.TEXT_WORDS | {"title", "headline", "summary", "subject", "description"}
_TEXT_NAMES |= {name for pair in _USUAL_PAIRS for name in pair}


@dataclass
class TextColumns:
    """`table` has a row for each sentence where the file has one for each word."""

    table: Table
    texts: list[int]
    labels: LabelCells
    # None where only the labels can tell.
    task: type[Task] | None


def find_text_columns(
    table: Table, text_column: Columns, label_column: Columns, task: type[Task] | None
) -> TextColumns:
    require_two_columns(table)
    table = label_columns.with_a_row_per_sentence(table, label_column, task)
    texts = find_columns(table, as_list(text_column), TEXT_KEY)
    labels = find_columns(table, as_list(label_column), LABEL_KEY)
    require_different(table, texts, labels)
    if tagged := label_columns.find_tagged_words(table, texts, labels, task):
        return TextColumns(table, *tagged)
    texts = texts or list(find_pair(table, labels) or [find_text_column(table, other_than=labels)])
    labels = labels or label_columns.find_labels(table, texts, task)
    return TextColumns(table, texts, *label_cells(table, labels, task))


def require_two_columns(table: Table) -> None:
    if len(table.columns) == 1:
        first = table.sample[0].values[0]
        fix = "Separate the two by a tab, a comma, a semicolon or a bar."
        if first.startswith("[{"):
            fix = f"Save the records in {table.columns[0]!r} as one JSON array, or one per line."
        raise DataError(
            f"{table.path} has one column, but training needs a text and a label. "
            f"Its first row is {first!r:.80}.\n{fix}"
        )


def require_different(table: Table, texts: list[int], labels: list[int]) -> None:
    if both := [table.columns[at] for at in texts if at in labels]:
        raise DataError(
            f"{TEXT_KEY} and {LABEL_KEY} both name {both[0]!r} in {table.path}. Name two different columns."
        )


def find_pair(table: Table, other_than: Collection[int] = ()) -> tuple[int, int] | None:
    """The two columns whose names say that they belong together, such as `sentence1` and `sentence2`."""
    columns = {re.sub(r"[\W_]", "", table.columns[each.at].casefold()): each for each in profile(table, other_than)}
    marked = [(stem + first, stem + second) for stem in sorted(_STEMS) for first, second in _MARKS]
    marked += [(first + stem, second + stem) for stem in sorted(_STEMS) for first, second in _MARKS]
    labelled = [each for each in columns.values() if each.words & {"label", "labels", "target", "score"}]
    for first, second in (*_USUAL_PAIRS, *marked):
        pair = [columns[name] for name in (first, second) if name in columns]
        has_other_label = second != "answer" and bool(other_than or labelled)
        if len(pair) < 2 or not all(_can_be_text(each, has_other_label) for each in pair):
            continue
        # Beside a column that is plainly the text, `q1` and `q2` are something else.
        if not any(name in names.TEXT_WORDS and each not in pair and each.is_wordy for name, each in columns.items()):
            return pair[0].at, pair[1].at
    return None


def other_text_columns(table: Table, other_than: Collection[int]) -> list[str]:
    """The names of the columns that hold text too."""
    return [table.columns[column.at] for column in profile(table, other_than) if _holds_text(column)]


def _can_be_text(column: Column, has_other_label: bool) -> bool:
    """A few single words can be the classes, as in the `answer` to a question."""
    if column.holds_files:
        return False
    return column.is_wordy or ((has_other_label or not column.has_classes) and any(map(has_letter, column.filled)))


def _holds_text(column: Column) -> bool:
    if column.words & names.DETAIL_WORDS or column.holds_files or not column.is_wordy:
        return False
    if column.words & _TEXT_NAMES and not column.words & names.LABEL_WORDS:
        return True
    return not column.has_classes and column.distinct > min(20, len(column.filled) / 2)


def trained_texts(layout: Layout, table: Table, key: str, other_than: Collection[int] = ()) -> list[int]:
    """Where the model's texts are. `key` is what settles it where this cannot."""
    if places := layout.settled(table, layout.inputs):
        return places
    kinds = kinds_of_columns(table)
    places = _found_as_in_training(layout, table, kinds, key, other_than)
    layout.require_used(table, places, layout.inputs, key)
    # Training chose among several texts, so what is found by looks must be at the place of its choice.
    offered = [at for at, kind in enumerate(layout.kinds) if kind == "text" and at not in layout.labels]
    was_a_choice = min(kinds.count("text"), len(offered)) > len(layout.inputs)
    if not places or (was_a_choice and places != layout.by_order_of_texts(kinds, layout.inputs)):
        raise layout.unsettled(table, layout.inputs, key)
    return places


def trained_words(layout: Layout, table: Table, key: str) -> list[int]:
    """Where a tagger's words are. It takes raw texts too, which its training file may have had beside them."""
    if places := layout.settled(table, layout.inputs):
        return places
    at = find_words_column(table)
    return [find_text_column(table, key) if at is None else at]


def _found_as_in_training(
    layout: Layout, table: Table, kinds: list[str], key: str, other_than: Collection[int]
) -> list[int]:
    count = len(layout.inputs)
    if count == 1:
        return [find_text_column(table, key, other_than=other_than)]
    if count == 2 and (pair := find_pair(table, other_than)):
        return list(pair)
    # Only the order can tell where one of the files has no names.
    if table.has_header and any(layout.names_at(layout.inputs)):
        return []
    texts = [at for at, kind in enumerate(kinds) if kind == "text"]
    lettered = [at for at, kind in enumerate(kinds) if kind not in ("index", "numbers")]
    choices = (layout.by_order_of_texts(kinds, layout.inputs), texts, lettered if len(kinds) == count else [])
    return next((places for places in choices if len(places) == count), [])
