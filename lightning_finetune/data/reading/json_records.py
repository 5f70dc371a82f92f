"""JSON and JSON Lines as a table: one column for each key that any record has."""

import ast
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any

from lightning_finetune.data.reading import limits
from lightning_finetune.data.reading.cells import tidy, to_cell
from lightning_finetune.data.reading.grids import table_from_grid
from lightning_finetune.data.reading.json_documents import DECODER, FILLER, document_records
from lightning_finetune.data.reading.table import Row, Table
from lightning_finetune.data.reading.text import Text
from lightning_finetune.errors import DataError

_SUFFIXES = (".json", ".jsonl", ".ndjson")
_START_OF_RECORDS = re.compile(r"""(\[\s*)?\{\s*("[^"\n]*"|'[^'\n]*')\s*:""")
_NESTED = frozenset((dict, list))


class _Unreadable(str):
    """Stands in for a line that is not JSON, and says why."""


def is_json(text: Text) -> bool:
    start = _without_filler(text.head)
    if text.suffix in _SUFFIXES and (start.startswith(("[", "{", '"')) or "\n{" in start[:10_000]):
        return True
    return _START_OF_RECORDS.match(start) is not None


def read_json(text: Text, search_keys_in: int | None) -> Table:
    read = _line_records if _is_one_per_line(text) else document_records
    first = [record for _, record in islice(read(text), 20) if not isinstance(record, _Unreadable)]
    if first and not any(isinstance(record, dict) for record in first):
        return table_from_grid(text.path, lambda: _rows_without_keys(text, read(text)), expects_header=False)

    keys: dict[str, Any] = {}
    records = read(text)
    for line, record in islice(records, search_keys_in):
        if isinstance(record, dict):
            keys.update(_flatten(text, line, record))
            limits.check_width(text.path, len(keys))
    if not keys:
        raise DataError(f'{text.path} has no records with keys. Each row should be like {{"text": ..., "label": ...}}.')

    column_of_key = {key: at for at, key in enumerate(keys)}

    def read_rows() -> Iterator[Row]:
        for line, record in read(text):
            if isinstance(record, dict):
                values = [""] * len(keys)
                for key, value in _flatten(text, line, record).items():
                    if key in column_of_key:
                        values[column_of_key[key]] = to_cell(value)
                yield Row(line, values, text.problem_in("".join(values)) if text.has_bad_bytes else None)
            else:
                yield Row(line, [""] * len(keys), _problem_of(record))

    columns = [tidy(to_cell(key)) or str(at + 1) for at, key in enumerate(keys)]
    return Table(text.path, columns, read_rows, may_lack_columns=next(records, None) is not None)


def _without_filler(content: str) -> str:
    return content[FILLER.match(content).end() :]  # type: ignore[union-attr]


def _is_one_per_line(text: Text) -> bool:
    """Whether lines can be read each by itself, so that a broken one costs only its own row."""
    start = _without_filler(text.head)
    lines = [line for line in start.split("\n", 50)[:50] if _without_filler(line)]
    if len(lines) <= 1:
        return start.startswith(("{'", '"')) or (
            len(start) > 100_000 and text.suffix in _SUFFIXES[1:] and start[0] == "{"
        )
    try:
        is_whole = [not isinstance(_parse_line(line), _Unreadable) for line in lines]
    except RecursionError:
        return True
    opens_a_document = not is_whole[0] and (lines[0][0] == "[" or lines[0].rstrip().endswith(("{", "[", "},")))
    return not opens_a_document and 2 * sum(is_whole) >= len(lines)


def _line_records(text: Text) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(text.lines(), start=1):
        if line.startswith("{") or _without_filler(line):
            try:
                yield number, _parse_line(line)
            except RecursionError:
                raise limits.nested_too_deeply(text.path, number) from None


def _parse_line(line: str) -> Any:
    line = line.strip("\ufeff\0 \t\r,")
    try:
        return DECODER.decode(line)
    except ValueError as error:
        reason = getattr(error, "msg", "A number has too many digits").removesuffix(" at")
    # The older Amazon review files hold Python dicts, and hand-written lines can end in ",}".
    if line.startswith("{") and len(line) < limits.MAX_FIELD_CHARACTERS:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return DECODER.decode(re.sub(r",\s*\}$", "}", line)) if line[1:2] == '"' else ast.literal_eval(line)
        except (ValueError, SyntaxError, TypeError, MemoryError):
            pass
    return _Unreadable(f"is not valid JSON ({reason})")


def _problem_of(record: Any) -> str:
    return str(record) if isinstance(record, _Unreadable) else "is not a JSON object, as the other rows are"


def _rows_without_keys(text: Text, records: Iterator[tuple[int, Any]]) -> Iterator[Row]:
    for line, record in records:
        _check_nesting(text, line, [record], 0)
        values = [to_cell(value) for value in (record if isinstance(record, list) else [record])]
        yield Row(line, values, str(record) if isinstance(record, _Unreadable) else text.problem_in("".join(values)))


def _flatten(text: Text, line: int, record: dict[str, Any], depth: int = 1) -> dict[str, Any]:
    """The record with {"review": {"text": ...}} as {"review.text": ...}."""
    if _NESTED.isdisjoint(map(type, record.values())):
        return record
    if depth >= limits.MAX_NESTING:
        raise limits.nested_too_deeply(text.path, line)
    flat = {}
    for key, value in record.items():
        if type(value) is dict:
            flat.update({f"{key}.{inner}": cell for inner, cell in _flatten(text, line, value, depth + 1).items()})
        else:
            if type(value) is list:
                _check_nesting(text, line, value, depth + 1)
            flat[key] = value
    return flat


def _check_nesting(text: Text, line: int, container: list[Any] | dict[str, Any], depth: int) -> None:
    if depth > limits.MAX_NESTING:
        raise limits.nested_too_deeply(text.path, line)
    for value in container.values() if isinstance(container, dict) else container:
        if type(value) in _NESTED:
            _check_nesting(text, line, value, depth + 1)
