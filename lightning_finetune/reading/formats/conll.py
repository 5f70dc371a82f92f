"""CoNLL files: a word and its tags on each line, and an empty line after each sentence. Quotes are words like any."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from lightning_finetune.old_runs import old_run
from lightning_finetune.reading import names
from lightning_finetune.reading.decoding import FileText
from lightning_finetune.reading.rows import Row, Table, take_sample
from lightning_finetune.reading.sentences import tag_places

_CONLL_U = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_HEADER_WORDS = {"word", "words", "token", "tokens", "form", "tag", "tags", "pos", "upos", "ner", "chunk", "lemma"}
# Without any of these, spaces alone separate the fields.
_SEPARATORS = ("\t", ", ", "; ", " | ", "| ")
_FIRST_LINES = 1000
_MOST_FIELDS = 20
# CoNLL-U also lists contractions and omitted words, as "1-2" and "1.1".
_NO_WORD_OF_ITS_OWN = re.compile(r"\d+[-.]\d+")


def read_conll(text: FileText) -> Table | None:
    """A table with a row for each word, or None if the text is something else."""
    first_lines = [line for line in islice(text.head.split("\n"), _FIRST_LINES) if line.strip()]
    lines = [line for line in first_lines if not line.startswith("#")]
    separator = _separator_of(lines)
    widths = Counter(len(_fields(line, separator)) for line in lines)
    width = max(widths, key=widths.__getitem__, default=0)
    if not 2 <= width <= _MOST_FIELDS or widths[width] < 0.9 * len(lines):
        return None
    header = _fields(lines[0], separator)
    usual_names = [field for field in header if names.words_of(field) & _HEADER_WORDS or names.is_usual_name(field)]
    has_header = len(header) == width and len(usual_names) > 1
    is_conll_u = width == len(_CONLL_U) and header[0][:1].isdigit()

    def read_rows() -> Iterator[Row]:
        return islice(_word_rows(text, separator, width, is_conll_u), int(has_header), None)

    columns = header if has_header else _CONLL_U if is_conll_u else [str(at + 1) for at in range(width)]
    if not tag_places(columns, take_sample(read_rows()), is_announced="conll" in text.path.name.lower()):
        return None
    return Table(text.path, columns, read_rows, has_header=has_header or is_conll_u)


def _separator_of(lines: list[str]) -> str | None:
    marks = _SEPARATORS[:1] if old_run() else _SEPARATORS
    # Between spaces, a line has ", " only where the comma is its word.
    most = {mark: 0.5 if mark == "\t" else 0.9 for mark in marks}
    return next((mark for mark in marks if sum(mark in line.strip() for line in lines) > most[mark] * len(lines)), None)


def _fields(line: str, separator: str | None) -> list[str]:
    if separator is None or separator not in line:
        return re.findall(r"[^ \t]+", line)
    fields = [field.strip(" ") for field in line.rstrip(" \t").split(separator)]
    return fields if separator == "\t" else list(map(_unquoted, fields))


def _unquoted(field: str) -> str:
    return field[1:-1].replace('""', '"') if len(field) > 2 and field[0] == field[-1] == '"' else field


def _word_rows(text: FileText, separator: str | None, width: int, is_conll_u: bool) -> Iterator[Row]:
    """A row's `line` jumps where a sentence ends."""
    for number, line in enumerate(text.lines(), start=1):
        fields = _fields(line, separator)
        if not line.strip() or fields[0] == "-DOCSTART-" or _is_comment(line, fields, separator == "\t", width):
            continue
        problem = None
        if len(fields) != width:
            problem = f"has {len(fields)} field{'s' * (len(fields) > 1)}, not {width}"
        if is_conll_u and _NO_WORD_OF_ITS_OWN.fullmatch(fields[0]):
            yield Row(number, [""] * width)
        else:
            yield Row(number, (fields + [""] * width)[:width], problem)


def _is_comment(line: str, fields: list[str], has_tabs: bool, width: int) -> bool:
    """`#` and `#hashtag` can be words too."""
    if not line.startswith("#"):
        return False
    return len(fields) != width or "=" in fields[1:] or (has_tabs and "\t" not in line and fields[1].islower())
