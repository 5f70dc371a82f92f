"""Sequences of strings that hold no Python object per item, for files with millions of rows."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import overload

import numpy as np


class _ListLike(Sequence[str]):
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence) or isinstance(other, str):
            return NotImplemented
        return len(self) == len(other) and all(ours == theirs for ours, theirs in zip(self, other, strict=True))

    def __repr__(self) -> str:
        first = ", ".join(f"{item!r:.60}" for item in self[:3])
        rest = f", and {len(self) - 3:,} more" if len(self) > 3 else ""
        return f"{type(self).__name__}([{first}{rest}])"


class Strings(_ListLike):
    """A list of strings that can only grow, kept as one UTF-8 buffer and 8 bytes of offset for each."""

    def __init__(self, items: Iterable[str] = ()) -> None:
        self._buffer = bytearray()
        self._offsets = array("q", [0])
        self.extend(items)

    def append(self, item: str) -> None:
        self._buffer += item.encode("utf-8", "surrogatepass")
        self._offsets.append(len(self._buffer))

    def extend(self, items: Iterable[str]) -> None:
        for item in self[:] if items is self else items:
            self.append(item)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        """One string, or a plain list for a slice."""
        rows = range(len(self))
        if isinstance(index, slice):
            return [self[row] for row in rows[index]]
        row = rows[index]
        return self._buffer[self._offsets[row] : self._offsets[row + 1]].decode("utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[str]:
        for start, end in pairwise(self._offsets):
            yield self._buffer[start:end].decode("utf-8", "surrogatepass")


class Labels(_ListLike):
    """Strings with few distinct values: item `i` is `names[ids[i]]`."""

    def __init__(self, names: list[str], ids: np.ndarray) -> None:
        self.names = names
        self.ids = ids

    @classmethod
    def of(cls, items: Iterable[str]) -> "Labels":
        if isinstance(items, Labels):
            return items
        id_of_name: dict[str, int] = {}
        ids = np.fromiter((id_of_name.setdefault(item, len(id_of_name)) for item in items), dtype=np.int64)
        return cls(list(id_of_name), ids)

    @classmethod
    def joined(cls, parts: Sequence["Labels"]) -> "Labels":
        distinct = cls.of(name for part in parts for name in part.names)
        starts = np.cumsum([0, *(len(part.names) for part in parts)])
        return cls(
            distinct.names,
            np.concatenate([distinct.ids[part.ids + start] for part, start in zip(parts, starts, strict=False)]),
        )

    def renamed(self, new_names: Mapping[str, str]) -> "Labels":
        distinct = Labels.of(new_names[name] for name in self.names)
        return Labels(distinct.names, distinct.ids[self.ids])

    def counts(self) -> Counter[str]:
        return Counter(dict(zip(self.names, np.bincount(self.ids, minlength=len(self.names)).tolist(), strict=True)))

    def __len__(self) -> int:
        return len(self.ids)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [self.names[label_id] for label_id in self.ids[index]]
        return self.names[self.ids[index]]

    def __iter__(self) -> Iterator[str]:
        return map(self.names.__getitem__, self.ids)
