"""The records in a JSON document, streamed, each with its line. The json module reads every value.

Streaming parsers tell no lines, and refuse the NaN that Python writes. So we step from record to record here.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from lightning_finetune.errors import DataError
from lightning_finetune.reading import limits
from lightning_finetune.reading.decoding import FileText

# White space, and the comments and code fences that come along when JSON is copied.
FILLER = re.compile(r"(?:\s+|(?://|```)[^\n]*|/\*.*?\*/)*", re.DOTALL)
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*\{")


class Unreadable(Exception):
    """Stands in for a record that cannot be read, and says why."""


class RepeatedKey(Unreadable):
    def __init__(self, key: str) -> None:
        super().__init__(f"has two different values for the key {key!r:.60}")


def object_of(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            if members[key] is not value and members[key] != value:
                raise RepeatedKey(key)
    return members


# Tabs and line breaks that were typed into a string leave no doubt about what is meant.
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=object_of)
_LAX_DECODER = json.JSONDecoder(strict=False)


def decode(content: str, start: int = 0) -> tuple[Any, int]:
    """The value that starts there, or a RepeatedKey in its place, and where it ends."""
    try:
        return _DECODER.raw_decode(content, start)
    except RepeatedKey as repeat:
        return repeat, _LAX_DECODER.raw_decode(content, start)[1]


class Document:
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
                if isinstance(value, RepeatedKey):
                    raise self._would_lose(its_line, value)
                if (earlier := members.setdefault(key, value)) is not value and earlier != value:
                    repeat = repeat or self._would_lose(its_line, RepeatedKey(key))
                # Only objects can be rows, so other members are columns.
                if not isinstance(value, dict) and not isinstance(next(iter(members.values())), dict):
                    limits.check_width(path, len(members))
            elif isinstance(members.get(key), dict | list):
                raise self._would_lose(cursor.line, RepeatedKey(key))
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
        except RepeatedKey as error:
            raise self._would_lose(line, error) from None
        if is_first and not cursor.peek():
            self._table = table
        yield from [(line, members)] if table is None else enumerate(table, start=1)

    def _would_lose(self, line: int, repeat: RepeatedKey) -> DataError:
        return DataError(
            f"{self._text.path}, line {line}: an object {repeat}, so one of them would be lost. "
            "Give each a key of its own, or save the records as an array."
        )


def _starts_with_two_objects(head: str) -> bool:
    try:
        first, end = decode(head, FILLER.match(head).end())  # type: ignore[union-attr]
    except (ValueError, RecursionError):
        return False
    return not isinstance(first, list) and head[end:].lstrip(", \t\n").startswith("{")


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


class _Cursor:
    """A place in a document. More than the longest record is in memory ahead of it, so none is ever cut."""

    def __init__(self, text: FileText) -> None:
        self.line = 1
        self._text, self._chunks = text, text.chunks()
        self._window, self._at, self._has_more = "", 0, True

    def peek(self) -> str:
        """The next character that counts, or "" at the end."""
        while True:
            self._advance(FILLER.match(self._window, self._at).end())  # type: ignore[union-attr]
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
            value, end = decode(self._window, self._at)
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
