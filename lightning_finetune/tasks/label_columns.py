"""Which columns of a file hold the labels, and what that says about the task."""

from lightning_finetune.errors import ConfigError, DataError
from lightning_finetune.reading import lists, names
from lightning_finetune.reading.cells import number_readings
from lightning_finetune.reading.columns import (
    ROWS_LOOKED_AT,
    Column,
    Columns,
    find_label_column,
    find_text_column,
    only_candidate,
    profile,
)
from lightning_finetune.reading.rows import Table
from lightning_finetune.reading.sentences import as_sentences, as_untagged_sentences, find_words_column, listed_words
from lightning_finetune.reading.spans import are_span_tags
from lightning_finetune.tasks.base import Task
from lightning_finetune.tasks.classification import Classification
from lightning_finetune.tasks.detection import doubt
from lightning_finetune.tasks.label_cells import LabelCells, find_flags
from lightning_finetune.tasks.multi_label import MultiLabel
from lightning_finetune.tasks.regression import Regression
from lightning_finetune.tasks.tagging import Tagging, tags_in
from lightning_finetune.wording import listing

TEXT_KEY, LABEL_KEY = "data.text_column", "data.label_column"
_ID_WORDS = {"id", "index", "idx", "unnamed"}
_ENTITY_WORDS = {"ner", "entity", "entities", "label", "labels", "slots", "bio", "iob", "upos"}
_OUTRIGHT_LABEL_WORDS = {"label", "labels", "class", "target", "y", "sentiment"}
_PHRASE_TAGS = {"B-NP", "B-VP"}
_MOST_ITEMS_OF_A_RECORD = 4


def find_labels(table: Table, inputs: list[int], task: type[Task] | None) -> list[int]:
    columns = profile(table, inputs)
    try:
        usual = find_label_column(table, other_than=inputs)
    except DataError:
        found = _find_other_labels(table, inputs, columns, task)
        # Beside `gold_label`, the list in `annotator_labels` is no sure sign of several labels.
        rivals = [each for each in columns if each.at not in found and each.words & names.LABEL_WORDS]
        if found and (task or not any(each.has_classes for each in rivals)):
            return found
        raise
    (column,) = (column for column in columns if column.at == usual)
    is_named = bool(column.words & (names.LABEL_WORDS | names.SECOND_CHOICE_LABEL_WORDS))
    if task and issubclass(task, Regression) and not _holds_numbers(column):
        return _find_other_labels(table, inputs, columns, task) or [usual]
    if is_named and task is None and not column.words & _OUTRIGHT_LABEL_WORDS:
        _refuse_one_of_many_flags(table, inputs, usual)
    others = [] if is_named and task is not MultiLabel else _find_other_labels(table, inputs, columns, task)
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


def _refuse_one_of_many_flags(table: Table, inputs: list[int], usual: int) -> None:
    """`feedback` is a usual name of the label, but not between `bug` and `question`."""
    flags = find_flags(table, inputs)
    if usual in flags and len(flags) > 2:
        others = listing([table.columns[at] for at in flags if at != usual])
        finding = f"{table.path} has 0 and 1 in {table.columns[usual]!r}, and also in {others}"
        raise doubt(finding, Classification, MultiLabel)


def _find_other_labels(table: Table, inputs: list[int], columns: list[Column], task: type[Task] | None) -> list[int]:
    """The columns that hold labels of another kind than classes, if they leave no doubt."""
    if task is not None and issubclass(task, Regression):
        measured = [column.at for column in columns if not column.words & _ID_WORDS and _holds_numbers(column)]
        return measured if len(measured) == 1 else []
    listed = [
        column
        for column in columns
        if column.holds_lists and (column.words & names.LIST_WORDS or len(columns) == 1 or task is MultiLabel)
    ]
    if len(listed) == 1 and task is not Classification:
        return [listed[0].at]
    flags = find_flags(table, inputs)
    if task is None and len(flags) == 2:
        first, second = (table.columns[at] for at in flags)
        raise DataError(
            f"{table.path} has several columns that could hold the label: {first!r} and {second!r}.\n"
            f"Name one with {LABEL_KEY}=NAME for data.task=classification, or learn both with data.task=multi_label."
        )
    if task is Classification:
        return flags if _are_one_hot(table, flags) else []
    if flags or len(columns) != 1:
        return flags
    is_measure = _holds_numbers(columns[0]) and not columns[0].words & _ID_WORDS
    return [columns[0].at] if task or is_measure else []


def _are_one_hot(table: Table, flags: list[int]) -> bool:
    return all(
        sum(row.values[at].strip().lower() in ("1", "1.0", "true", "x") for at in flags) <= 1 for row in table.sample
    )


def _holds_numbers(column: Column) -> bool:
    cells = column.filled[:ROWS_LOOKED_AT]
    return sum(bool(number_readings(cell)) for cell in cells) > 0.8 * len(cells)


def with_a_row_per_sentence(table: Table, label_column: Columns, task: type[Task] | None) -> Table:
    """The table as it is, unless it has a row for each word."""
    if task and not issubclass(task, Tagging):
        return table
    if sentences := as_sentences(table, is_announced=task is not None):
        return sentences
    # Beside the id of its sentence, a word would be taken for a text or for a class.
    is_id = any(names.words_of(name) & {"sentence", "sent", "id"} for name in table.columns)
    if len(table.columns) == 2 and is_id and label_column is None and as_untagged_sentences(table):
        raise DataError(f"{table.path} has a row for each word, but no tags. Add a column with the tag of each word.")
    return table


def find_tagged_words(
    table: Table, texts: list[int], labels: list[int], task: type[Task] | None
) -> tuple[list[int], LabelCells, type[Task]] | None:
    """The columns of words and of their tags, if the file has such. `texts` and `labels` are those that are named."""
    if task and not issubclass(task, Tagging):
        return None
    words_at = texts[0] if texts else find_words_column(table, labels)
    tags = _tag_columns(table, words_at)
    if not tags and not texts:  # The only lists may be the tags of a plain text.
        tags = _tag_columns(table, None)
        words_at = None if tags else words_at
    if task is None and not (set(labels) & {column.at for column in tags} if labels else tags):
        return None
    if len(texts) > 1 or len(labels) > 1:
        raise ConfigError(
            f"Tagging takes one column of words and one of tags. Name one in {TEXT_KEY} and one in {LABEL_KEY}."
        )
    if not labels:
        if task is None:
            _refuse_rival_classes(table, tags, words_at)
        labels = [only_candidate(table, _likeliest_tags(tags), "tags", LABEL_KEY)]
    if words_at is None:
        words_at = find_text_column(table, other_than=[*labels, *(column.at for column in tags)])
    return [words_at], LabelCells(labels, [table.columns[labels[0]]]), task or Tagging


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
        # A few numbers, such as two counts of votes, agree by chance with a column of names or dates.
        is_telling = len(set(agreeing)) > 1 or max(agreeing, default=0) > _MOST_ITEMS_OF_A_RECORD
        if other != at and len(agreeing) > 0.8 * len(cells) and is_telling:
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
