"""The records in a JSON document, streamed, each with its line."""

import json
import re
from collections.abc import Iterator
from typing import Any

from lightning_finetune.data.reading import limits
from lightning_finetune.data.reading.text import Text
from lightning_finetune.errors import DataError

# Tabs and line breaks that were typed into a string leave no doubt about what is meant.
DECODER = json.JSONDecoder(strict=False)
# White space, and the comments and code fences that come along when JSON is copied.
FILLER = re.compile(r"(?:\s+|(?://|```)[^\n]*|/\*.*?\*/)*", re.DOTALL)
_LOOK_AHEAD = 65_536


def document_records(text: Text) -> Iterator[tuple[int, Any]]:
    """The items of an array, of the one array in an object, or of a table by columns; or objects one after another."""
    scanner = _Scanner(text)
    is_series = scanner.peek() == "{" and scanner.has_second_value()
    while mark := scanner.peek():
        if mark == "[":
            yield from scanner.items()
        elif mark == "{" and is_series:
            yield scanner.line, scanner.value(limits.MAX_ROW_CHARACTERS)
        elif mark == "{":
            yield from _object_records(scanner)
        elif not scanner.skip(","):
            raise scanner.invalid("Expecting '[' or '{'")


def _object_records(scanner: "_Scanner") -> Iterator[tuple[int, Any]]:
    line = scanner.line
    members: dict[str, Any] = {}
    streamed = None
    for key in scanner.keys():  # noqa: SIM118
        if isinstance(members.get(key), dict | list):
            raise DataError(
                f"{scanner.path}, line {scanner.line}: the key {key!r:.60} is there twice, so one of its values would "
                "be lost. Give each a key of its own, or save the records as an array."
            )
        if not scanner.at_array_of_objects():
            members[key] = scanner.value(limits.MAX_JSON_VALUE_CHARACTERS)
        elif streamed is None:
            streamed = key
            yield from scanner.items()
        else:
            raise DataError(
                f"{scanner.path} has several lists of records, among them {streamed!r} and {key!r}. "
                "Save the one to read as a file of its own."
            )
    if streamed is None:
        table = _as_table(members)
        yield from [(line, members)] if table is None else enumerate(table, start=1)


def _as_table(members: dict[str, Any]) -> list[Any] | None:
    """The records in an object as pandas writes it, by columns, by index or split; None if it is itself a record."""
    names, rows = members.get("columns"), members.get("data")
    if isinstance(names, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows):
        return [dict(zip(map(str, names), row, strict=True)) if len(row) == len(names) else row for row in rows]
    values = list(members.values())
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return (
            values[0]
            if len(values) == 1
            else [dict(zip(members, row, strict=True)) for row in zip(*values, strict=True)]
        )
    if not values or not all(isinstance(value, dict) for value in values):
        return None
    index = dict.fromkeys(key for value in values for key in value)
    if not all(key.isdigit() for key in index):
        return values
    return [{name: column.get(key) for name, column in members.items()} for key in index]


class _Scanner:
    """A position in JSON text, of which only a window is in memory."""

    def __init__(self, text: Text) -> None:
        self.path = text.path
        self.line = 1
        self._chunks = text.chunks()
        self._window = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that counts, or "" at the end."""
        while True:
            if len(self._window) - self._at < _LOOK_AHEAD:
                self._read(_LOOK_AHEAD)
            start = self._at
            self._advance(FILLER.match(self._window, start).end())  # type: ignore[union-attr]
            if self._at == start or len(self._window) - self._at >= _LOOK_AHEAD:
                return self._window[self._at : self._at + 1]

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def has_second_value(self) -> bool:
        try:
            end = DECODER.raw_decode(self._window, self._at)[1]
        except (ValueError, RecursionError):
            return False
        return self._window[end:].lstrip(", \t\n").startswith("{")

    def at_array_of_objects(self) -> bool:
        return self.peek() == "[" and self._window[self._at + 1 : self._at + 1000].lstrip().startswith("{")

    def items(self) -> Iterator[tuple[int, Any]]:
        for _ in self._entries("]"):
            yield self.line, self.value(limits.MAX_ROW_CHARACTERS)

    def keys(self) -> Iterator[str]:
        """Each key of an object; the caller reads its value."""
        for _ in self._entries("}"):
            key = self.value(limits.MAX_ROW_CHARACTERS)
            if not isinstance(key, str) or not self.skip(":"):
                raise self.invalid("Expecting a key and ':'")
            yield key

    def value(self, limit: int) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._window, self._at)
            except RecursionError:
                raise limits.nested_too_deeply(self.path, self.line) from None
            except json.JSONDecodeError as error:
                held = len(self._window) - self._at
                is_cut_off = error.msg.startswith("Unterminated") or len(self._window) - error.pos < 20
                if is_cut_off and held > limit:
                    raise limits.row_too_long(self.path, self.line, limit) from None
                if not (is_cut_off and self._read(held)):
                    self._advance(error.pos)
                    raise self.invalid(error.msg.removesuffix(" at")) from None
            except ValueError:
                raise self.invalid("A number has too many digits") from None
            else:
                self._advance(end)
                return value

    def invalid(self, reason: str) -> DataError:
        found = self._window[self._at : self._at + 30]
        where = f"at {found!r}" if found else "where the file ends, so it may be cut short"
        return DataError(
            f"{self.path}, line {self.line}: not valid JSON. {reason} {where}.\nMend it or export it again."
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

    def _read(self, characters: int) -> bool:
        """Widen the window by at least so much, if the file has more."""
        pieces, added = [], 0
        for chunk in self._chunks:
            pieces.append(chunk)
            added += len(chunk)
            if added >= characters:
                break
        if pieces:
            self._window, self._at = "".join([self._window[self._at :], *pieces]), 0
        return bool(pieces)
