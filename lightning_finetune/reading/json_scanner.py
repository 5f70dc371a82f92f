"""A position in JSON text, of which only a window is in memory."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from lightning_finetune.errors import DataError
from lightning_finetune.reading import limits
from lightning_finetune.reading.json_values import DECODER, LAX_DECODER, RepeatedKeyError, Unreadable, ValueEnd
from lightning_finetune.reading.text import Text

# White space, and the comments and code fences that come along when JSON is copied.
FILLER = re.compile(r"(?:\s+|(?://|```)[^\n]*|/\*.*?\*/)*", re.DOTALL)
_LOOK_AHEAD = 65_536


class Scanner:
    """Steps through the marks and values of a document, and counts its lines."""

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
