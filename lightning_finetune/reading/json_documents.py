"""The records in a JSON document, streamed, each with its line."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from lightning_finetune.errors import DataError
from lightning_finetune.reading import limits
from lightning_finetune.reading.json_scanner import Scanner
from lightning_finetune.reading.json_values import RepeatedKeyError, object_of
from lightning_finetune.reading.text import Text


class Document:
    """The items of an array, of the one array in an object, or of a table by columns; or objects one after another."""

    def __init__(self, text: Text) -> None:
        self._text = text
        # A file that is one table in an object cannot be streamed, so it is decoded once and kept.
        self._table: list[Any] | None = None

    def records(self) -> Iterator[tuple[int, Any]]:
        return self._scan() if self._table is None else enumerate(self._table, start=1)

    def _scan(self) -> Iterator[tuple[int, Any]]:
        scanner = Scanner(self._text)
        is_series = scanner.peek() == "{" and scanner.has_second_value()
        is_first = True
        while mark := scanner.peek():
            if mark == "[":
                yield from scanner.items()
            elif mark == "{" and is_series:
                yield scanner.line, scanner.record()
            elif mark == "{":
                yield from self._object_records(scanner, is_first)
            elif not scanner.skip(","):
                raise scanner.invalid("Expecting '[' or '{'")
            is_first = False

    def _object_records(self, scanner: Scanner, is_first: bool) -> Iterator[tuple[int, Any]]:
        line = scanner.line
        members: dict[str, Any] = {}
        repeat = None
        streamed = None
        for key in scanner.keys():  # noqa: SIM118
            if isinstance(members.get(key), dict | list):
                raise scanner.repeated(key)
            if not scanner.at_array_of_objects():
                value = _member(scanner)
                if key in members and members[key] != value:
                    repeat = repeat or scanner.repeated(key)
                members[key] = value
                # Only objects can be rows, so other members are columns.
                if not isinstance(value, dict) and not isinstance(next(iter(members.values())), dict):
                    limits.check_width(scanner.path, len(members))
            elif streamed is None:
                streamed = key
                yield from scanner.items()
            else:
                raise DataError(
                    f"{scanner.path} has several lists of records, among them {streamed!r} and {key!r}. "
                    "Save the one to read as a file of its own."
                )
        if streamed is not None:
            return  # The other members only describe the list.
        if repeat:
            raise repeat
        try:
            table = _as_table(members)
        except RepeatedKeyError as error:
            raise scanner.repeated(error.key) from None
        if is_first and not scanner.peek():
            self._table = table
        yield from [(line, members)] if table is None else enumerate(table, start=1)


def _member(scanner: Scanner) -> Any:
    try:
        return scanner.value(limits.MAX_JSON_VALUE_CHARACTERS)
    except RepeatedKeyError as error:
        raise scanner.repeated(error.key) from None


def _as_table(members: dict[str, Any]) -> list[Any] | None:
    """The records in an object as pandas writes it, by columns, by index or split; None if it is itself a record."""
    names, rows = members.get("columns"), members.get("data")
    if isinstance(names, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows):
        keys = list(map(str, names))
        return [object_of(list(zip(keys, row, strict=True))) if len(row) == len(keys) else row for row in rows]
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
