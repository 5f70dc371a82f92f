"""The products of attention on a CPU, forward and backward, for autograd and for torch.compile alike.

The rows of a packed batch go into a few groups of similar length, each padded to its longest.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_finetune.unpadding.dropped_elements import draw_dropped, generator_of, keep_scale

# Every operation waits for all threads, which is slow beside a busy process. So a group takes on this many scores of
# padding before the next one starts.
_PADDING_PER_GROUP = 200_000
_SCORES_PER_GROUP = 2**21  # They should fit the cache.


@dataclass(frozen=True)
class RowGroup:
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
    groups: list[RowGroup]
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

    def split(self, *grouped: Tensor) -> Iterator[tuple[RowGroup, list[Tensor]]]:
        """Each group, with its part of each tensor as `[rows * heads, length, size]`."""
        start = 0
        for group in self.groups:
            end = start + group.rows * self.heads * group.length
            yield group, [tensor[start:end].unflatten(0, (-1, group.length)) for tensor in grouped]
            start = end

    def scores_in(self, group: RowGroup) -> int:
        return group.rows * self.heads * group.length**2


@functools.lru_cache(maxsize=2)  # for local and for global attention
def _group_rows(mask: bytes, batch_size: int, tokens: int, heads: int, reach: int | None) -> RowGroups:
    """`tokens` counts the filler too. All layers of a step get the same answer, so it is worked out once."""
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


def _group_hiding(hidden: np.ndarray) -> RowGroup:
    """`hidden` is `[rows, queries or 1, keys]`."""
    rows, _, length = hidden.shape
    blind_rows = np.flatnonzero(hidden[:, 0].all(1))
    # A softmax of nothing is NaN. Such a query sees everything, and its weights are then set to zero.
    hidden = hidden & ~hidden.all(2, keepdims=True)
    affected = np.flatnonzero(hidden.any(axis=(0, 1)))
    bias = None
    if len(affected):
        bias = torch.from_numpy(np.where(hidden[:, None, :, affected[0] :], np.float32("-inf"), np.float32(0)))
    return RowGroup(rows, length, bias, torch.from_numpy(blind_rows) if len(blind_rows) else None)


@dataclass(frozen=True)
class GroupedAttention:
    """One call's settings. Its methods take tensors in grouped order. They work in place, so autocast has no say."""

    rows: RowGroups
    scale: float
    dropout: float

    @classmethod
    def of(cls, query: Tensor, real: Tensor, scale: float, dropout: float, reach: int | None) -> "GroupedAttention":
        rows = _group_rows(real.numpy().tobytes(), len(real), query.size(0), query.size(1), reach)
        return cls(rows, scale, dropout)

    def draw_dropped(self, seed: Tensor | None) -> list[Tensor]:
        """For each group, the indices of its dropped scores."""
        if seed is None:
            return [torch.empty(0, dtype=torch.int64, device="cpu")] * len(self.rows.groups)
        generator = generator_of(seed)
        return [draw_dropped(self.rows.scores_in(group), self.dropout, generator) for group in self.rows.groups]

    def forward(self, inputs: Sequence[Tensor], dropped: Sequence[Tensor]) -> Tensor:
        attended, memory = torch.empty_like(inputs[2]), self._memory(inputs[0])
        parts = self.rows.split(*inputs, attended)
        for (group, (queries, keys, values, output)), indices in zip(parts, dropped, strict=True):
            weights = _zeroed(self._weights(group, queries, keys, memory), indices)
            output.baddbmm_(weights, values, beta=0, alpha=keep_scale(self.dropout))
        return attended

    def backward(self, gradient: Tensor, inputs: Sequence[Tensor], dropped: Sequence[Tensor]) -> list[Tensor]:
        """`gradient` is in packed order."""
        gradients = [torch.empty_like(tensor) for tensor in inputs]
        memory, more_memory, kept = self._memory(inputs[0]), self._memory(inputs[0]), keep_scale(self.dropout)
        parts = self.rows.split(self.rows.gather(gradient, zero_padding=True), *inputs, *gradients)
        for (group, tensors), indices in zip(parts, dropped, strict=True):
            of_output, queries, keys, values, of_queries, of_keys, of_values = tensors
            weights = self._weights(group, queries, keys, memory)
            of_weights = more_memory[: weights.numel()].view_as(weights)
            of_weights.baddbmm_(of_output, values.mT, beta=0, alpha=kept)
            of_scores = _softmax_backward_in_place(_zeroed(of_weights, indices), weights)
            of_queries.baddbmm_(of_scores, keys, beta=0, alpha=self.scale)
            of_keys.baddbmm_(of_scores.mT, queries, beta=0, alpha=self.scale)
            of_values.baddbmm_(_zeroed(weights, indices).mT, of_output, beta=0, alpha=kept)
        return gradients

    def _memory(self, like: Tensor) -> Tensor:
        """All groups share it. Tensors of their own, each of another size, would leave gaps in the heap."""
        return like.new_empty(max(map(self.rows.scores_in, self.rows.groups)))

    def _weights(self, group: RowGroup, queries: Tensor, keys: Tensor, memory: Tensor) -> Tensor:
        scores = memory[: self.rows.scores_in(group)].view(-1, group.length, group.length)
        scores.baddbmm_(queries, keys.mT, beta=0, alpha=self.scale)
        by_row = scores.unflatten(0, (group.rows, -1))
        if group.bias is not None:
            by_row[..., -group.bias.size(-1) :].add_(group.bias)
        torch.softmax(scores, -1, out=scores)
        if group.blind_rows is not None:
            by_row[:, :, 0].index_fill_(0, group.blind_rows, 0)  # as from torch's own attention
        return scores


def _zeroed(scores: Tensor, indices: Tensor) -> Tensor:
    scores.view(-1).index_fill_(0, indices, 0)
    return scores


def _softmax_backward_in_place(gradient: Tensor, weights: Tensor) -> Tensor:
    """The operator that autograd itself calls. Public ones would take three passes over the scores."""
    return torch.ops.aten._softmax_backward_data.out(gradient, weights, -1, weights.dtype, grad_input=gradient)
