"""Single JSON values: decoding that loses nothing to a repeated key, and measuring one before it is decoded."""

import json
from typing import Any

import numpy as np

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
