"""The records in a JSON document, streamed, each with its line."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from lightning_finetune.errors import DataError
from lightning_finetune.reading import limits
from lightning_finetune.reading.decoding import FileText

_NESTING_STEP = np.zeros(256, np.int8)
_NESTING_STEP[list(b"[{")] = 1
_NESTING_STEP[list(b"]}")] = -1
_NOT_MARKS = bytes(set(range(256)) - set(b'[]{}"'))


class Unreadable(str):
    """Stands in for a record that cannot be read, and says why."""


class RepeatedKeyError(Exception):
    """An object gives one key two different values."""

    def __init__(self, key: str) -> None:
        super().__init__(f"has two different values for the key {key!r:.60}")
        self.key = key


def object_of(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            if members[key] is not value and members[key] != value:
                raise RepeatedKeyError(key)
    return members


# Tabs and line breaks that were typed into a string leave no doubt about what is meant.
DECODER = json.JSONDecoder(strict=False, object_pairs_hook=object_of)
LAX_DECODER = json.JSONDecoder(strict=False)


class ValueEnd:
    """Follows a string, array or object through pieces of text. Decoding it could take 30 times its size in memory."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._backslash = b""

    def is_in(self, piece: bytes) -> bool:
        bare = (self._backslash + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" if bare.endswith(b"\\") else b""
        marks = np.frombuffer(bare.translate(None, _NOT_MARKS), np.uint8)
        if not len(marks):
            return False
        in_string = np.logical_xor.accumulate(marks == ord('"')) ^ self._in_string
        depth = self._depth + np.cumsum(_NESTING_STEP[marks] * ~in_string)
        self._depth, self._in_string = int(depth[-1]), bool(in_string[-1])
        return bool(np.any((depth <= 0) & ~in_string))


# White space, and the comments and code fences that come along when JSON is copied.
FILLER = re.compile(r"(?:\s+|(?://|```)[^\n]*|/\*.*?\*/)*", re.DOTALL)
_LOOK_AHEAD = 65_536


class Scanner:
    """Steps through the marks and values of a document, and counts its lines."""

    def __init__(self, text: FileText) -> None:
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
            end = LAX_DECODER.raw_decode(self._window, self._at)[1]
        except (ValueError, RecursionError):
            return False
        return self._window[end:].lstrip(", \t\n").startswith("{")

    def at_array_of_objects(self) -> bool:
        return self.peek() == "[" and self._window[self._at + 1 : self._at + 1000].lstrip().startswith("{")

    def items(self) -> Iterator[tuple[int, Any]]:
        for _ in self._entries("]"):
            yield self.line, self.record()

    def keys(self) -> Iterator[str]:
        """Each key of an object; the caller reads its value."""
        for _ in self._entries("}"):
            key = self.value(limits.MAX_ROW_CHARACTERS, LAX_DECODER)
            if not isinstance(key, str) or not self.skip(":"):
                raise self.invalid("Expecting a key and ':'")
            yield key

    def record(self) -> Any:
        try:
            return self.value(limits.MAX_ROW_CHARACTERS)
        except RepeatedKeyError as error:
            self.value(limits.MAX_ROW_CHARACTERS, LAX_DECODER)
            return Unreadable(error)

    def value(self, limit: int, decoder: json.JSONDecoder = DECODER) -> Any:
        is_whole = False
        while True:
            try:
                value, end = decoder.raw_decode(self._window, self._at)
            except RecursionError:
                raise limits.nested_too_deeply(self.path, self.line) from None
            except json.JSONDecodeError as error:
                is_cut_off = error.msg.startswith("Unterminated") or len(self._window) - error.pos < 20
                if is_whole or not is_cut_off:
                    self._advance(error.pos)
                    raise self.invalid(error.msg.removesuffix(" at")) from None
                self._read_whole_value(limit)
                is_whole = True
            except ValueError:
                raise self.invalid("A number has too many digits") from None
            else:
                if end - self._at > limit:
                    raise limits.json_value_too_long(self.path, self.line, limit)
                self._advance(end)
                return value

    def repeated(self, key: str) -> DataError:
        return DataError(
            f"{self.path}, line {self.line}: the key {key!r:.60} is there twice, so one of its values would be lost. "
            "Give each a key of its own, or save the records as an array."
        )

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

    def _read_whole_value(self, limit: int) -> None:
        """Widen the window to the end of the value that starts here, or refuse the value without decoding it."""
        end, pieces, characters = ValueEnd(), [], 0
        for chunk in chain([self._window[self._at :]], self._chunks):
            if characters > limit:
                raise limits.json_value_too_long(self.path, self.line, limit)
            # As text, a piece with one emoji would take four bytes for each of its characters.
            pieces.append(chunk.encode("utf-8", "surrogatepass"))
            characters += len(chunk)
            if end.is_in(pieces[-1]):
                break
        self._window, self._at = b"".join(pieces).decode("utf-8", "surrogatepass"), 0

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


class Document:
    """The items of an array, of the one array in an object, or of a table by columns; or objects one after another."""

    def __init__(self, text: FileText) -> None:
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
