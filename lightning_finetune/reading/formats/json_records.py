"""JSON and JSON Lines as a table: one column for each key that any record has."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from lightning_finetune.errors import DataError
from lightning_finetune.reading import limits
from lightning_finetune.reading.cells import to_cell
from lightning_finetune.reading.decoding import FileText
from lightning_finetune.reading.formats.grids import table_from_grid
from lightning_finetune.reading.formats.json_documents import (
    FILLER,
    Document,
    RepeatedKey,
    Unreadable,
    decode,
    object_of,
)
from lightning_finetune.reading.rows import Row, Table

_SUFFIXES = (".json", ".jsonl", ".ndjson")
_START_OF_RECORDS = re.compile(r"""(\[\s*)?\{\s*("[^"\n]*"|'[^'\n]*')\s*:""")
_NESTED = frozenset((dict, list))


def is_json(text: FileText) -> bool:
    start = _without_filler(text.head)
    if text.suffix in _SUFFIXES and (start.startswith(("[", "{", '"')) or "\n{" in start[:10_000]):
        return True
    return _START_OF_RECORDS.match(start) is not None


def read_json(text: FileText, search_keys_in: int | None) -> Table:
    read = partial(_line_records, text) if _is_one_per_line(text) else Document(text).records
    first = [type(record) for _, record in islice(read(), 20) if not isinstance(record, Unreadable)]
    if first and dict not in first:
        return table_from_grid(text.path, lambda: _rows_without_keys(text, read()), expects_header=False)

    records = read()
    keys = _keys_of(text, islice(records, search_keys_in))
    column_of_key = {key: at for at, key in enumerate(keys)}

    def read_rows() -> Iterator[Row]:
        for line, record in read():
            if isinstance(record, dict):
                values = [""] * len(keys)
                for key, value in _flatten(text, line, record).items():
                    if key in column_of_key:
                        values[column_of_key[key]] = to_cell(value)
                yield Row(line, values)
            else:
                problem = (
                    str(record) if isinstance(record, Unreadable) else "is not a JSON object, as the other rows are"
                )
                yield Row(line, [""] * len(keys), problem)

    return Table(text.path, list(map(to_cell, keys)), read_rows, may_lack_columns=next(records, None) is not None)


def _keys_of(text: FileText, records: Iterator[tuple[int, Any]]) -> list[Any]:
    keys: dict[Any, Any] = {}
    fault = ""
    for line, record in records:
        if isinstance(record, dict):
            keys.update(_flatten(text, line, record))
            limits.check_width(text.path, len(keys))
        elif isinstance(record, Unreadable):
            fault = fault or f" The record in line {line} {record}."
    if not keys:
        raise DataError(
            f'{text.path} has no records with keys.{fault} Each row should be like {{"text": ..., "label": ...}}.'
        )
    return list(keys)


def _without_filler(content: str) -> str:
    return content[FILLER.match(content).end() :]  # type: ignore[union-attr]


def _is_one_per_line(text: FileText) -> bool:
    """Whether lines can be read each by itself, so that a broken one costs only its own row."""
    start = _without_filler(text.head)
    lines = [line for line in start.split("\n", 50)[:50] if _without_filler(line)]
    if len(lines) <= 1:
        return start.startswith(("{'", '"')) or (
            len(start) > 100_000 and text.suffix in _SUFFIXES[1:] and start[0] == "{"
        )
    try:
        is_whole = [type(_parse_line(line)) is not Unreadable for line in lines]
    except RecursionError:
        return True
    opens_a_document = not is_whole[0] and (lines[0][0] == "[" or lines[0].rstrip().endswith(("{", "[", "},")))
    return not opens_a_document and 2 * sum(is_whole) >= len(lines)


def _line_records(text: FileText) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(text.lines(), start=1):
        if line.startswith("{") or _without_filler(line):
            try:
                yield number, _parse_line(line)
            except RecursionError:
                raise limits.nested_too_deeply(text.path, number) from None


def _parse_line(line: str) -> Any:
    line = line.strip("\ufeff\0 \t\r,")
    try:
        return _whole_value(line)
    except ValueError as error:
        reason = getattr(error, "msg", "A number has too many digits").removesuffix(" at")
    # The older Amazon review files hold Python dicts, and hand-written lines can end in ",}".
    if line.startswith("{") and len(line) < limits.MAX_FIELD_CHARACTERS:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return _whole_value(re.sub(r",\s*\}$", "}", line)) if line[1:2] == '"' else _python_record(line)
        except RepeatedKey as repeat:
            return repeat
        except (ValueError, SyntaxError, TypeError, MemoryError):
            pass
    return Unreadable(f"is not valid JSON ({reason})")


def _whole_value(line: str) -> Any:
    value, end = decode(line)
    if end < len(line):
        raise json.JSONDecodeError("Extra data", line, end)
    return value


def _python_record(line: str) -> Any:
    tree = ast.parse(line, mode="eval").body
    record = ast.literal_eval(tree)
    if isinstance(tree, ast.Dict) and len(record) < len(tree.keys):
        pairs = zip(tree.keys, tree.values, strict=True)
        return object_of([(ast.literal_eval(key), ast.literal_eval(value)) for key, value in pairs if key])
    return record


def _rows_without_keys(text: FileText, records: Iterator[tuple[int, Any]]) -> Iterator[Row]:
    line = 0
    for line_in_file, record in records:
        line = max(line_in_file, line + 1)  # Rows that share a line with the header must still come after it.
        _check_nesting(text, line, [record], 0)
        values = [to_cell(value) for value in (record if isinstance(record, list) else [record])]
        yield Row(line, values, str(record) if isinstance(record, Unreadable) else None)


def _flatten(text: FileText, line: int, record: dict[str, Any], depth: int = 1) -> dict[str, Any]:
    """The record with {"review": {"text": ...}} as {"review.text": ...}."""
    if _NESTED.isdisjoint(map(type, record.values())):
        return record
    if depth >= limits.MAX_NESTING:
        raise limits.nested_too_deeply(text.path, line)
    flat = {}
    for key, value in record.items():
        if type(value) is dict:
            cells = _flatten(text, line, value, depth + 1)
            if len(str(key)) * len(cells) > limits.MAX_ROW_CHARACTERS:
                raise limits.row_too_long(text.path, line)
            flat.update({f"{key}.{inner}": cell for inner, cell in cells.items()})
        else:
            if type(value) is list:
                _check_nesting(text, line, value, depth + 1)
            flat[key] = value
    return flat


def _check_nesting(text: FileText, line: int, container: list[Any] | dict[str, Any], depth: int) -> None:
    if depth > limits.MAX_NESTING:
        raise limits.nested_too_deeply(text.path, line)
    if len(container) > limits.MAX_FIELD_CHARACTERS:
        raise limits.field_too_long(text.path, line)
    for value in container.values() if isinstance(container, dict) else container:
        if type(value) in _NESTED:
            _check_nesting(text, line, value, depth + 1)
