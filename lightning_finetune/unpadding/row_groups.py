"""The rows of a packed batch in a few groups of similar length, each padded to its longest for attention on a CPU."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# Every operation waits for all threads, which is slow beside a busy process. So a group takes on this many scores of
# padding before the next one starts.
_PADDING_PER_GROUP = 200_000
_SCORES_PER_GROUP = 2**21  # They should fit the cache.


@dataclass(frozen=True)
class Group:
    rows: int
    length: int
    # Added to the last columns of the scores: minus infinity where a query must not see a key.
    bias: Tensor | None
    # The rows whose first position has no key at all.
    blind_rows: Tensor | None


@dataclass(frozen=True)
class RowGroups:
    """In grouped order, a token's vector for each head lies by group, row, head and column."""

    heads: int
    groups: list[Group]
    _sources: Tensor
    _padding: Tensor
    _destinations: Tensor
    _filler: Tensor

    def gather(self, packed: Tensor, *, zero_padding: bool = False) -> Tensor:
        """`[tokens, heads, size]` to grouped order, in fp32 at least: bf16 would generate code for each length."""
        wide = packed.to(torch.promote_types(packed.dtype, torch.float32))
        grouped = wide.flatten(0, 1).index_select(0, self._sources)
        return grouped.index_fill_(0, self._padding, 0) if zero_padding else grouped

    def scatter(self, grouped: Tensor, dtype: torch.dtype) -> Tensor:
        """The reverse of `gather`, with zeros for the filler."""
        packed = grouped.new_empty(len(self._destinations) // self.heads, self.heads, grouped.size(1))
        torch.index_select(grouped, 0, self._destinations, out=packed.flatten(0, 1))
        return packed.index_fill_(0, self._filler, 0).to(dtype)

    def split(self, *grouped: Tensor) -> Iterator[tuple[Group, list[Tensor]]]:
        """Each group, with its part of each tensor as `[rows * heads, length, size]`."""
        start = 0
        for group in self.groups:
            end = start + group.rows * self.heads * group.length
            yield group, [tensor[start:end].unflatten(0, (-1, group.length)) for tensor in grouped]
            start = end

    def scores_in(self, group: Group) -> int:
        return group.rows * self.heads * group.length**2


def group_rows(real: Tensor, tokens: int, heads: int, reach: int | None) -> RowGroups:
    """`tokens` counts the filler too. All layers of a step get the same answer, so it is worked out once."""
    return _group_rows(real.numpy().tobytes(), len(real), tokens, heads, reach)


@functools.lru_cache(maxsize=2)  # for local and for global attention
def _group_rows(mask: bytes, batch_size: int, tokens: int, heads: int, reach: int | None) -> RowGroups:
    real = np.frombuffer(mask, dtype=bool).reshape(batch_size, -1)
    kept = real.copy()
    kept[:, 0] = True
    lengths = kept.sum(1)
    starts, columns, is_real = np.cumsum(lengths) - lengths, kept.nonzero()[1], real[kept]
    groups, sources, paddings = [], [], []
    for rows in _similar_rows(lengths.tolist(), heads):
        positions = np.arange(lengths[rows[0]])
        is_padding = positions >= lengths[rows, None]
        # Padding repeats a row's last token, so its scores are as finite as that token's.
        token = starts[rows, None] + np.minimum(positions, lengths[rows, None] - 1)
        hidden = (is_padding | ~is_real[token])[:, None, :]
        if reach is not None and columns[token].max() > reach:
            hidden = hidden | (np.abs(columns[token][:, :, None] - columns[token][:, None, :]) > reach)
        groups.append(_group_hiding(hidden))
        sources.append((token[:, None, :] * heads + np.arange(heads)[:, None]).ravel())
        paddings.append(is_padding[:, None, :].repeat(heads, axis=1).ravel())
    source, padding = np.concatenate(sources), np.concatenate(paddings)
    destinations = np.zeros(tokens * heads, dtype=np.int64)
    destinations[source[~padding]] = np.flatnonzero(~padding)
    indices = source, np.flatnonzero(padding), destinations, np.arange(lengths.sum(), tokens)
    return RowGroups(heads, groups, *map(torch.from_numpy, indices))


def _similar_rows(lengths: list[int], heads: int) -> Iterator[list[int]]:
    """Row numbers by group, each group's longest first."""
    rows: list[int] = []
    padding = 0
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if rows:
            scores = heads * lengths[rows[0]] ** 2
            padding += scores - heads * lengths[row] ** 2
            if padding > _PADDING_PER_GROUP or scores * (len(rows) + 1) > _SCORES_PER_GROUP:
                yield rows
                rows, padding = [], 0
        rows.append(row)
    yield rows


def _group_hiding(hidden: np.ndarray) -> Group:
    """`hidden` is `[rows, queries or 1, keys]`."""
    rows, _, length = hidden.shape
    blind_rows = np.flatnonzero(hidden[:, 0].all(1))
    # A softmax of nothing is NaN. Such a query sees everything, and its weights are then set to zero.
    hidden = hidden & ~hidden.all(2, keepdims=True)
    affected = np.flatnonzero(hidden.any(axis=(0, 1)))
    bias = None
    if len(affected):
        bias = torch.from_numpy(np.where(hidden[:, None, :, affected[0] :], np.float32("-inf"), np.float32(0)))
    return Group(rows, length, bias, torch.from_numpy(blind_rows) if len(blind_rows) else None)
