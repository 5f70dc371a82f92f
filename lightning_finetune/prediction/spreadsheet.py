"""CSV that a spreadsheet shows as it was meant: no cell runs as a formula, and no letter is garbled."""

import csv
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lightning_finetune.errors import ConfigError, FineTuneError
from lightning_finetune.own_files import IsEarlier, atomic_path, is_answers
from lightning_finetune.tasks.base import Prediction, Task

_FORMULA_SIGN = r"[=+\-@\uff1d\uff0b\uff0d\uff20]"
_FORMULA = re.compile(rf"[\t\r\n]|\s*{_FORMULA_SIGN}")
# A spreadsheet that splits at semicolons or tabs ignores the quotes of our cells, and starts cells inside them.
_BREAK_BEFORE_FORMULA = re.compile(rf'[;\t\r\n](?=(?:"|[^\S\t\r\n])*{_FORMULA_SIGN})')
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_OTHER_FORMATS = (".xlsx", ".xls", ".json", ".jsonl", ".parquet", ".gz", ".zip", ".tsv")


def as_text(cell: str) -> str:
    """A leading apostrophe tells a spreadsheet that a cell is text, so one goes wherever a formula could start."""
    if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        cell = f"'{cell}"
    return _BREAK_BEFORE_FORMULA.sub(r"\g<0>'", cell)


def answer_cells(task: Task, answer: Prediction) -> list[str]:
    label, confidence = answer
    return ["" if label is None else task.as_cell(label), "" if confidence is None else f"{confidence:.6f}"]


def apart_from(added: Sequence[str], columns: Iterable[str]) -> list[str]:
    """The titles of the user's columns, with a prefix on those that an added column has too."""
    titles = list(columns)
    for at, title in enumerate(titles):
        if title in added:
            while titles[at] in (*added, *titles[:at], *titles[at + 1 :]):
                titles[at] = f"input_{titles[at]}"
    return titles


@contextmanager
def csv_writer(path: Path | None, is_earlier: IsEarlier = is_answers) -> Iterator[Callable[[Sequence[str]], None]]:
    """Yield a function that writes one row, to the standard output or to a file that appears when all is written."""
    if path is None:
        to_terminal = csv.writer(sys.stdout)
        yield lambda cells: to_terminal.writerow(map(as_text, cells))
        return
    if path.suffix.lower() in _OTHER_FORMATS:
        raise ConfigError(
            f"The answers are written as CSV, so the output cannot be {path}.\n"
            "Name a file such as answers.csv, or none for the standard output."
        )
    all_ascii = True

    def write(cells: Sequence[str]) -> None:
        nonlocal all_ascii
        all_ascii = all_ascii and all(map(str.isascii, cells))
        to_file.writerow(map(as_text, cells))

    try:
        with (
            atomic_path(path, is_earlier) as scratch,
            tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace", newline="", dir=scratch.parent) as body,
        ):
            to_file = csv.writer(body)
            yield write
            body.seek(0)
            # Excel needs the byte order mark to see UTF-8, but it trips simple readers, so only where it matters.
            with scratch.open("w", encoding="utf-8" if all_ascii else "utf-8-sig", newline="") as file:
                shutil.copyfileobj(body, file)
    except OSError as error:
        raise FineTuneError(f"Cannot write {path}: {error.strerror}. Make room, or name another output.") from error
