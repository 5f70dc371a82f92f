"""JSON and JSON Lines as a table: one column for each key that any record has. The json module reads every value.

Streaming parsers tell no lines, and refuse the NaN that Python writes. So we step from record to record here.
"""

import ast
import json
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, islice
from typing import Any

from lightning_finetune.errors import DataError
from lightning_finetune.reading import limits
from lightning_finetune.reading.cells import to_cell
from lightning_finetune.reading.decoding import FileText
from lightning_finetune.reading.formats.grids import table_from_grid
from lightning_finetune.reading.rows import Row, Table

_SUFFIXES = (".json", ".jsonl", ".ndjson")
_START_OF_RECORDS = re.compile(r"""(\[\s*)?\{\s*("[^"\n]*"|'[^'\n]*')\s*:""")
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*\{")
# White space, and the comments and code fences that come along when JSON is copied.
_FILLER = re.compile(r"(?:\s+|(?://|```)[^\n]*|/\*.*?\*/)*", re.DOTALL)
_NESTED = frozenset((dict, list))


def is_json(text: FileText) -> bool:
    start = _without_filler(text.head)
    if text.suffix in _SUFFIXES and (start.startswith(("[", "{", '"')) or "\n{" in start[:10_000]):
        return True
    return _START_OF_RECORDS.match(start) is not None


def read_json(text: FileText, search_keys_in: int | None) -> Table:
    read = partial(_line_records, text) if _is_one_per_line(text) else _Document(text).records
    first = [type(record) for _, record in islice(read(), 20) if not isinstance(record, _Unreadable)]
    if first and dict not in first:
        return table_from_grid(text.path, lambda: _rows_without_keys(text, read()), expects_header=False)

    records = read()
    keys = _keys_of(text, islice(records, search_keys_in))
    column_of_key = {key: at for at, key in enumerate(keys)}

    def read_rows() -> Iterator[Row]:
        for line, record in read():
            values = [""] * len(keys)
            if isinstance(record, dict):
                for key, value in _flatten(text, line, record).items():
                    if key in column_of_key:
                        values[column_of_key[key]] = to_cell(value)
                yield Row(line, values)
            else:
                problem = record if isinstance(record, _Unreadable) else "is not a JSON object, as the other rows are"
                yield Row(line, values, str(problem))

    return Table(text.path, list(map(to_cell, keys)), read_rows, may_lack_columns=next(records, None) is not None)


def _keys_of(text: FileText, records: Iterator[tuple[int, Any]]) -> list[Any]:
    keys: dict[Any, Any] = {}
    fault = ""
    for line, record in records:
        if isinstance(record, dict):
            keys.update(_flatten(text, line, record))
            limits.check_width(text.path, len(keys))
        elif isinstance(record, _Unreadable):
            fault = fault or f" The record in line {line} {record}."
    if not keys:
        raise DataError(
            f'{text.path} has no records with keys.{fault} Each row should be like {{"text": ..., "label": ...}}.'
        )
    return list(keys)


def _without_filler(content: str) -> str:
    return content[_FILLER.match(content).end() :]  # type: ignore[union-attr]


def _is_one_per_line(text: FileText) -> bool:
    """Whether lines can be read each by itself, so that a broken one costs only its own row."""
    start = _without_filler(text.head)
    lines = [line for line in start.split("\n", 50)[:50] if _without_filler(line)]
    if len(lines) <= 1:
        is_long_line = len(start) > 100_000 and text.suffix in _SUFFIXES[1:] and start[0] == "{"
        return is_long_line or start.startswith(("{'", '"'))
    try:
        is_whole = [type(_parse_line(line)) is not _Unreadable for line in lines]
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
        except _RepeatedKey as repeat:
            return repeat
        except (ValueError, SyntaxError, TypeError, MemoryError):
            pass
    return _Unreadable(f"is not valid JSON ({reason})")


def _whole_value(line: str) -> Any:
    value, end = _decode(line)
    if end < len(line):
        raise json.JSONDecodeError("Extra data", line, end)
    return value


def _python_record(line: str) -> Any:
    tree = ast.parse(line, mode="eval").body
    record = ast.literal_eval(tree)
    if isinstance(tree, ast.Dict) and len(record) < len(tree.keys):
        pairs = zip(tree.keys, tree.values, strict=True)
        return _object_of([(ast.literal_eval(key), ast.literal_eval(value)) for key, value in pairs if key])
    return record


def _rows_without_keys(text: FileText, records: Iterator[tuple[int, Any]]) -> Iterator[Row]:
    line = 0
    for line_in_file, record in records:
        line = max(line_in_file, line + 1)  # Rows that share a line with the header must still come after it.
        _check_nesting(text, line, [record], 0)
        values = [to_cell(value) for value in (record if isinstance(record, list) else [record])]
        yield Row(line, values, str(record) if isinstance(record, _Unreadable) else None)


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


class _Unreadable(Exception):
    """Stands in for a record that cannot be read, and says why."""


class _RepeatedKey(_Unreadable):
    def __init__(self, key: str) -> None:
        super().__init__(f"has two different values for the key {key!r:.60}")


def _object_of(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            if members[key] is not value and members[key] != value:
                raise _RepeatedKey(key)
    return members


# Tabs and line breaks that were typed into a string leave no doubt about what is meant.
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object_of)
_LAX_DECODER = json.JSONDecoder(strict=False)


def _decode(content: str, start: int = 0) -> tuple[Any, int]:
    """The value that starts there, or a _RepeatedKey in its place, and where it ends."""
    try:
        return _DECODER.raw_decode(content, start)
    except _RepeatedKey as repeat:
        return repeat, _LAX_DECODER.raw_decode(content, start)[1]


class _Document:
    """The items of an array, of the one array in an object, or of a table by columns; or objects one after another."""

    def __init__(self, text: FileText) -> None:
        self._text = text
        # A file that is one table in an object cannot be streamed, so it is decoded once and kept.
        self._table: list[Any] | None = None

    def records(self) -> Iterator[tuple[int, Any]]:
        return self._read() if self._table is None else enumerate(self._table, start=1)

    def _read(self) -> Iterator[tuple[int, Any]]:
        cursor, is_series, is_first = _Cursor(self._text), _starts_with_two_objects(self._text.head), True
        while mark := cursor.peek():
            if mark == "[":
                yield from cursor.items()
            elif mark == "{" and is_series:
                yield cursor.line, cursor.value()
            elif mark == "{":
                yield from self._object_records(cursor, is_first)
            elif not cursor.skip(","):
                raise cursor.invalid("Expecting '[' or '{'")
            is_first = False

    def _object_records(self, cursor: "_Cursor", is_first: bool) -> Iterator[tuple[int, Any]]:
        path, line = self._text.path, cursor.line
        members: dict[str, Any] = {}
        repeat = streamed = None
        for key in cursor.keys():  # noqa: SIM118
            if not cursor.is_at(_ARRAY_OF_OBJECTS):
                its_line, value = cursor.line, cursor.value(may_be_column=True)
                if isinstance(value, _RepeatedKey):
                    raise self._would_lose(its_line, value)
                if (earlier := members.setdefault(key, value)) is not value and earlier != value:
                    repeat = repeat or self._would_lose(its_line, _RepeatedKey(key))
                # Only objects can be rows, so other members are columns.
                if not isinstance(value, dict) and not isinstance(next(iter(members.values())), dict):
                    limits.check_width(path, len(members))
            elif isinstance(members.get(key), dict | list):
                raise self._would_lose(cursor.line, _RepeatedKey(key))
            elif streamed is None:
                streamed = key
                yield from cursor.items()
            else:
                raise DataError(
                    f"{path} has several lists of records, among them {streamed!r} and {key!r}. "
                    "Save the one to read as a file of its own."
                )
        if streamed is not None:
            return  # The other members only describe the list.
        if repeat:
            raise repeat
        try:
            table = _as_table(members)
        except _RepeatedKey as error:
            raise self._would_lose(line, error) from None
        if is_first and not cursor.peek():
            self._table = table
        yield from [(line, members)] if table is None else enumerate(table, start=1)

    def _would_lose(self, line: int, repeat: _RepeatedKey) -> DataError:
        return DataError(
            f"{self._text.path}, line {line}: an object {repeat}, so one of them would be lost. "
            "Give each a key of its own, or save the records as an array."
        )


def _starts_with_two_objects(head: str) -> bool:
    start = _without_filler(head)
    try:
        first, end = _decode(start)
    except (ValueError, RecursionError):
        return False
    return not isinstance(first, list) and start[end:].lstrip(", \t\n").startswith("{")


def _as_table(members: dict[str, Any]) -> list[Any] | None:
    """The records in an object as pandas writes it, by columns, by index or split; None if it is itself a record."""
    names, rows = members.get("columns"), members.get("data")
    if isinstance(names, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows):
        keys = list(map(str, names))
        return [_object_of(list(zip(keys, row, strict=True))) if len(row) == len(keys) else row for row in rows]
    values = list(members.values())
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        if len(values) == 1:
            return values[0]
        return [dict(zip(members, row, strict=True)) for row in zip(*values, strict=True)]
    if not values or not all(isinstance(value, dict) for value in values):
        return None
    if not all(key.isdigit() for value in values for key in value):
        return values
    records: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, column in members.items():
        for index, cell in column.items():
            records[index][name] = cell
    table = list(records.values())
    if table:  # The first record names every column, which keeps them in the order of the file.
        table[0] = dict.fromkeys(members) | table[0]
    return table


class _Cursor:
    """A place in a document. More than the longest record is in memory ahead of it, so none is ever cut."""

    def __init__(self, text: FileText) -> None:
        self.line = 1
        self._text, self._chunks = text, text.chunks()
        self._window, self._at, self._has_more = "", 0, True

    def peek(self) -> str:
        """The next character that counts, or "" at the end."""
        while True:
            self._advance(_FILLER.match(self._window, self._at).end())  # type: ignore[union-attr]
            if not self._has_more or len(self._window) - self._at > 1.1 * limits.MAX_ROW_CHARACTERS:
                return self._window[self._at : self._at + 1]
            self._read_ahead(1.3 * limits.MAX_ROW_CHARACTERS)

    def is_at(self, form: re.Pattern[str]) -> bool:
        return bool(self.peek() and form.match(self._window, self._at))

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def items(self) -> Iterator[tuple[int, Any]]:
        return ((self.line, self.value()) for _ in self._entries("]"))

    def keys(self) -> Iterator[str]:
        """Each key of an object; the caller reads its value."""
        for _ in self._entries("}"):
            key = self.value()
            if not isinstance(key, str) or not self.skip(":"):
                raise self.invalid("Expecting a key and ':'")
            yield key

    def value(self, *, may_be_column: bool = False) -> Any:
        limit = limits.MAX_JSON_TABLE_CHARACTERS if may_be_column else limits.MAX_ROW_CHARACTERS
        try:
            value, end = _decode(self._window, self._at)
        except RecursionError:
            raise limits.nested_too_deeply(self._text.path, self.line) from None
        except json.JSONDecodeError as error:
            # The fault of a string that never ends is put at its start.
            end = len(self._window) if error.msg.startswith("Unterminated") else error.pos
            if not self._has_more or end - self._at <= limits.MAX_ROW_CHARACTERS:
                self._advance(error.pos)
                raise self.invalid(error.msg.removesuffix(" at")) from None
            if not may_be_column:
                raise limits.row_too_long(self._text.path, self.line) from None
        except ValueError:
            raise self.invalid("A number has too many digits") from None
        else:
            if end - self._at > limit:
                raise limits.row_too_long(self._text.path, self.line)
            self._advance(end)
            return value
        # A column cannot be streamed. The file is measured first, since decoding can take 30 times its size.
        if any(size > limit for size in accumulate(map(len, self._text.chunks()))):
            raise limits.json_table_too_long(self._text.path, self.line)
        self._read_ahead(math.inf)
        return self.value(may_be_column=True)

    def invalid(self, reason: str) -> DataError:
        found = self._window[self._at : self._at + 30]
        where = f"at {found!r}" if found else "where the file ends, so it may be cut short"
        return DataError(
            f"{self._text.path}, line {self.line}: not valid JSON. {reason} {where}.\nMend it or export it again."
        )

    def _entries(self, closing: str) -> Iterator[None]:
        self._at += 1
        while not self.skip(closing):
            yield
            if not self.skip(",") and self.peek() != closing:
                raise self.invalid(f"Expecting ',' or '{closing}'")

    def _advance(self, to: int) -> None:
        self.line += self._window.count("\n", self._at, to)
        self._at = to

    def _read_ahead(self, characters: float) -> None:
        pieces = [self._window[self._at :]]
        ahead = len(pieces[0])
        while self._has_more and ahead < characters:
            pieces.append(next(self._chunks, ""))
            ahead, self._has_more = ahead + len(pieces[-1]), bool(pieces[-1])
        self._window, self._at = "".join(pieces), 0
