"""Which columns of a file hold the texts: in a training file, and in any later one."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from lightning_finetune.errors import ConfigError, DataError
from lightning_finetune.reading import lists, names
from lightning_finetune.reading.cells import number_readings
from lightning_finetune.reading.columns import (
    ROWS_LOOKED_AT,
    Column,
    Columns,
    as_list,
    find_columns,
    find_label_column,
    find_text_column,
    has_letter,
    only_candidate,
    profile,
)
from lightning_finetune.reading.rows import Table
from lightning_finetune.reading.sentences import as_sentences, as_untagged_sentences, find_words_column, listed_words
from lightning_finetune.reading.spans import are_span_tags
from lightning_finetune.tasks import Classification, MultiLabel, Regression, Tagging, Task
from lightning_finetune.tasks.detection import doubt
from lightning_finetune.tasks.label_cells import LabelCells, find_flags, label_cells
from lightning_finetune.tasks.tagging import tags_in
from lightning_finetune.wording import listing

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


_TEXT_KEY, _LABEL_KEY = "data.text_column", "data.label_column"
_ENTITY_WORDS = {"ner", "entity", "entities", "label", "labels", "slots", "bio", "iob", "upos"}
_OUTRIGHT_LABEL_WORDS = {"label", "labels", "class", "target", "y", "sentiment"}
_PHRASE_TAGS = {"B-NP", "B-VP"}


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
    if task is None or task.tags_words:
        table = as_sentences(table, is_announced=task is not None) or _unless_untagged(table, label_column)
    texts = find_columns(table, as_list(text_column), _TEXT_KEY)
    labels = find_columns(table, as_list(label_column), _LABEL_KEY)
    require_different(table, texts, labels)
    if (task is None or task.tags_words) and (tagged := _tagged_words(table, texts, labels, task)):
        return tagged
    texts = texts or list(find_pair(table, labels) or [find_text_column(table, other_than=labels)])
    labels = labels or _find_labels(table, texts, task)
    return TextColumns(table, texts, *label_cells(table.columns, table.sample, labels, task, str(table.path)))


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


def _unless_untagged(table: Table, label_column: Columns) -> Table:
    """Beside the id of its sentence, a word would be taken for a text or for a class."""
    is_id = any(names.words_of(name) & {"sentence", "sent", "id"} for name in table.columns)
    if len(table.columns) == 2 and is_id and label_column is None and as_untagged_sentences(table):
        raise DataError(f"{table.path} has a row for each word, but no tags. Add a column with the tag of each word.")
    return table


def require_different(table: Table, texts: list[int], labels: list[int]) -> None:
    if both := [table.columns[at] for at in texts if at in labels]:
        raise DataError(
            f"{_TEXT_KEY} and {_LABEL_KEY} both name {both[0]!r} in {table.path}. Name two different columns."
        )


def _find_labels(table: Table, texts: list[int], task: type[Task] | None) -> list[int]:
    columns = profile(table, texts)
    try:
        usual = find_label_column(table, other_than=texts)
    except DataError:
        found = _find_other_labels(table, texts, columns, task)
        # Beside `gold_label`, the list in `annotator_labels` is no sure sign of several labels.
        rivals = [each for each in columns if each.at not in found and each.words & names.LABEL_WORDS]
        if found and (task or not any(each.has_classes for each in rivals)):
            return found
        raise
    (column,) = (column for column in columns if column.at == usual)
    is_named = bool(column.words & (names.LABEL_WORDS | names.SECOND_CHOICE_LABEL_WORDS))
    if task and issubclass(task, Regression) and not _holds_numbers(column):
        return _find_other_labels(table, texts, columns, task) or [usual]
    if is_named and task is None and not column.words & _OUTRIGHT_LABEL_WORDS:
        _refuse_one_of_many_flags(table, texts, usual)
    others = [] if is_named and task is not MultiLabel else _find_other_labels(table, texts, columns, task)
    if not others or others == [usual] or (is_named and column.distinct > 2 and column.holds_lists):
        return [usual]
    if task or usual in others:
        return others
    names_of_others = listing([table.columns[at] for at in others])
    raise doubt(
        f"{table.path} has classes in {table.columns[usual]!r} and labels in {names_of_others}",
        Classification,
        MultiLabel,
    )


def _refuse_one_of_many_flags(table: Table, texts: list[int], usual: int) -> None:
    """`feedback` is a usual name of the label, but not between `bug` and `question`."""
    flags = find_flags(table, texts)
    if usual in flags and len(flags) > 2:
        others = listing([table.columns[at] for at in flags if at != usual])
        finding = f"{table.path} has 0 and 1 in {table.columns[usual]!r}, and also in {others}"
        raise doubt(finding, Classification, MultiLabel)


def _find_other_labels(table: Table, texts: list[int], columns: list[Column], task: type[Task] | None) -> list[int]:
    """The columns that hold labels of another kind than classes, if they leave no doubt."""
    if task is not None and issubclass(task, Regression):
        measured = [
            column.at
            for column in columns
            if not column.words & {"id", "index", "idx", "unnamed"} and _holds_numbers(column)
        ]
        return measured if len(measured) == 1 else []
    listed = [
        column
        for column in columns
        if column.holds_lists and (column.words & names.LIST_WORDS or len(columns) == 1 or task is MultiLabel)
    ]
    if len(listed) == 1 and task is not Classification:
        return [listed[0].at]
    flags = find_flags(table, texts)
    if task is None and len(flags) == 2:
        first, second = (table.columns[at] for at in flags)
        raise DataError(
            f"{table.path} has several columns that could hold the label: {first!r} and {second!r}.\n"
            f"Name one with {_LABEL_KEY}=NAME for data.task=classification, or learn both with data.task=multi_label."
        )
    if task is Classification:
        return flags if _are_one_hot(table, flags) else []
    if flags or len(columns) != 1:
        return flags
    is_measure = _holds_numbers(columns[0]) and not columns[0].words & {"id", "index", "idx", "unnamed"}
    return [columns[0].at] if task or is_measure else []


def _are_one_hot(table: Table, flags: list[int]) -> bool:
    return all(
        sum(row.values[at].strip().lower() in ("1", "1.0", "true", "x") for at in flags) <= 1 for row in table.sample
    )


def _holds_numbers(column: Column) -> bool:
    cells = column.filled[:ROWS_LOOKED_AT]
    return sum(bool(number_readings(cell)) for cell in cells) > 0.8 * len(cells)


def _tagged_words(table: Table, texts: list[int], labels: list[int], task: type[Task] | None) -> TextColumns | None:
    """The columns of words and of their tags, if the file has such."""
    words_at = texts[0] if texts else find_words_column(table, labels)
    tags = _tag_columns(table, words_at)
    if not tags and not texts:  # The only lists may be the tags of a plain text.
        tags = _tag_columns(table, None)
        words_at = None if tags else words_at
    if task is None and not (set(labels) & {column.at for column in tags} if labels else tags):
        return None
    if len(texts) > 1 or len(labels) > 1:
        raise ConfigError(
            f"Tagging takes one column of words and one of tags. Name one in {_TEXT_KEY} and one in {_LABEL_KEY}."
        )
    if not labels:
        if task is None:
            _refuse_rival_classes(table, tags, words_at)
        labels = [only_candidate(table, _likeliest_tags(tags), "tags", _LABEL_KEY)]
    if words_at is None:
        words_at = find_text_column(table, other_than=[*labels, *(column.at for column in tags)])
    return TextColumns(table, [words_at], LabelCells(labels, [table.columns[labels[0]]]), task or Tagging)


def _tag_columns(table: Table, words_at: int | None) -> list[Column]:
    """Those with the tags of a scheme such as BIO, or with a list that is always as long as that of the words."""
    columns = profile(table, [] if words_at is None else [words_at])
    rows = [row.values for row in table.sample if not row.problem][:ROWS_LOOKED_AT]
    lengths = [None if words_at is None else len(listed_words(row[words_at]) or ()) for row in rows]

    def holds_tags(column: Column) -> bool:
        cells = column.cells[:ROWS_LOOKED_AT]
        if not any("O" in cell.upper() or cell.startswith("[") for cell in cells):
            return False
        tags = [tags_in(cell) for cell in cells]
        agreeing = sum(len(each) == length > 0 for each, length in zip(tags, lengths, strict=False) if length)
        if agreeing > 0.8 * len(cells) or _has_an_item_per_word(cells, rows, column.at):
            return True
        return max(map(len, tags)) > 1 and are_span_tags([tag for each in tags for tag in each])

    return list(filter(holds_tags, columns))


def _has_an_item_per_word(cells: list[str], rows: list[list[str]], at: int) -> bool:
    """Whether these lists are as long as the plain texts of another column."""
    sizes = [len(lists.items_of(cell) or ()) for cell in cells]
    for other, texts in enumerate(zip(*rows, strict=True)):
        plain = [0 if lists.is_enclosed(text) else len(text.split()) for text in texts]
        agreeing = [size for size, words in zip(sizes, plain, strict=False) if size == words > 1]
        if other != at and len(agreeing) > 0.8 * len(cells):
            return True
    return False


def _likeliest_tags(columns: list[Column]) -> list[Column]:
    """Entities go before chunks and parts of speech, and a column that is nearly all O holds the nested ones."""
    tags_of = {
        column.at: [tag for cell in column.cells[:ROWS_LOOKED_AT] for tag in tags_in(cell)] for column in columns
    }
    spans = [column for column in columns if are_span_tags(tags_of[column.at])]
    choices = (
        [column for column in columns if column.words & _ENTITY_WORDS],
        [column for column in spans if _PHRASE_TAGS.isdisjoint(tags_of[column.at])],
        spans,
        [column for column in columns if column.words in ({"tag"}, {"tags"})],
        [column for column in columns if not all(map(str.isdigit, tags_of[column.at]))],
    )
    return next(filter(None, choices), columns)


def _refuse_rival_classes(table: Table, tags: list[Column], words_at: int | None) -> None:
    """A corpus of requests has an intent for each sentence as well as a tag for each word."""
    for column in profile(table, [column.at for column in tags]):
        is_named = column.words & (names.LABEL_WORDS | names.SECOND_CHOICE_LABEL_WORDS)
        if column.at != words_at and is_named and column.has_classes and column.distinct > 1:
            finding = (
                f"{table.path} has classes in {table.columns[column.at]!r} and tags in {table.columns[tags[0].at]!r}"
            )
            raise doubt(finding, Classification, Tagging)
