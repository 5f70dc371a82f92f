"""fastText's lines: `__label__NAME` once or more, and then the text."""

import json
import re
from collections.abc import Iterator

from lightning_finetune.reading.decoding import FileText
from lightning_finetune.reading.rows import Row, Table

_PREFIX = "__label__"
_LINE = re.compile(rf"((?:{_PREFIX}\S+(?:\s+|$))*)(?:,\s)?(.*)", re.DOTALL)
# With a tab or a comma after the label, the file is a table like any other.
_TYPICAL_START = re.compile(rf"{_PREFIX}[^\s,;]+ ")
_TWO_LABELS = re.compile(rf"{_PREFIX}\S+\s+{_PREFIX}")
_LABEL_AND_TAB_OR_SPACE = re.compile(rf"{_PREFIX}[^\s,;]+\s")


def read_fasttext(text: FileText) -> Table | None:
    lines = [line for line in text.head.split("\n", 100)[:100] if line.strip()]
    start = _LABEL_AND_TAB_OR_SPACE if any(map(_TWO_LABELS.match, lines)) else _TYPICAL_START
    if sum(start.match(line) is not None for line in lines) <= 0.8 * len(lines):
        return None

    def read_rows() -> Iterator[Row]:
        for number, line in enumerate(text.lines(), start=1):
            if line.strip() and (parts := _LINE.fullmatch(line.strip())):
                labels = [label.removeprefix(_PREFIX) for label in parts[1].split()]
                cell = json.dumps(labels, ensure_ascii=False) if len(labels) > 1 else "".join(labels)
                yield Row(number, [parts[2], cell])

    return Table(text.path, ["text", "label"], read_rows)
