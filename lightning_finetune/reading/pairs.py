"""Files with more than one text in a row."""

import re
from collections.abc import Collection

from lightning_finetune.reading import names
from lightning_finetune.reading.columns import Column, has_letter, profile
from lightning_finetune.reading.rows import Table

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
