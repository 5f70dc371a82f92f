"""Attention on a CPU, in a few products over groups of rows, so that next to none of it is padding.

torch's fused CPU kernel takes no dropout, and autograd would keep three floats per score. This keeps the indices of
the dropped scores, and computes the weights again in the backward pass. Both passes are operators, so torch.compile and
the modes that watch a step do not look inside. Their products work in place, so autocast has no say.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from lightning_finetune.unpadding.dropout import draw_seed, dropped_by, keep_scale, zeroed
from lightning_finetune.unpadding.packing import Packing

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

    def split(self, grouped: Tensor) -> list[Tensor]:
        """Each group's part, as `[rows * heads, length, size]`."""
        parts = grouped.split([group.rows * self.heads * group.length for group in self.groups])
        return [part.unflatten(0, (-1, group.length)) for part, group in zip(parts, self.groups, strict=True)]

    @property
    def counts_of_scores(self) -> list[int]:
        return [group.rows * self.heads * group.length**2 for group in self.groups]


def _groups_for(query: Tensor, real: Tensor, reach: int | None) -> RowGroups:
    """All layers of a step get the same answer, so it is worked out once."""
    return _group_rows(real.numpy().tobytes(), len(real), query.size(0), query.size(1), reach)


@functools.lru_cache(maxsize=2)  # for local and for global attention
def _group_rows(mask: bytes, batch_size: int, tokens: int, heads: int, reach: int | None) -> RowGroups:
    """`tokens` counts the filler too."""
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


def attend_row_by_row(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float, dropout: float, reach: int | None
) -> Tensor:
    """A `Kernel`. Pickles name this function."""
    return _forward([query, key, value], packing.real, draw_seed() if dropout else None, scale, dropout, reach)


@torch.library.custom_op("lightning_finetune::attention", mutates_args=())
def _forward(
    inputs: list[Tensor], real: Tensor, seed: Tensor | None, scale: float, rate: float, reach: int | None
) -> Tensor:
    rows = _groups_for(inputs[0], real, reach)
    query, key, value = map(rows.gather, inputs)
    attended = torch.empty_like(value)
    for weights, dropped, (values, output) in _weights(rows, query, key, seed, scale, rate, value, attended):
        output.baddbmm_(zeroed(weights, dropped), values, beta=0, alpha=keep_scale(rate))
    return rows.scatter(attended, inputs[2].dtype)


@torch.library.custom_op("lightning_finetune::attention_backward", mutates_args=())
def _backward(
    gradient: Tensor,
    inputs: list[Tensor],
    real: Tensor,
    seed: Tensor | None,
    scale: float,
    rate: float,
    reach: int | None,
) -> list[Tensor]:
    rows = _groups_for(inputs[0], real, reach)
    query, key, value = map(rows.gather, inputs)
    gradients = [torch.empty_like(each) for each in (query, key, value)]
    memory, kept = query.new_empty(max(rows.counts_of_scores)), keep_scale(rate)
    tensors = rows.gather(gradient, zero_padding=True), query, key, value, *gradients
    for weights, dropped, parts in _weights(rows, query, key, seed, scale, rate, *tensors):
        of_output, queries, keys, values, of_queries, of_keys, of_values = parts
        of_weights = memory[: weights.numel()].view_as(weights)
        of_weights.baddbmm_(of_output, values.mT, beta=0, alpha=kept)
        of_scores = _softmax_backward_in_place(zeroed(of_weights, dropped), weights)
        of_queries.baddbmm_(of_scores, keys, beta=0, alpha=scale)
        of_keys.baddbmm_(of_scores.mT, queries, beta=0, alpha=scale)
        of_values.baddbmm_(zeroed(weights, dropped).mT, of_output, beta=0, alpha=kept)
    return [rows.scatter(grouped, each.dtype) for grouped, each in zip(gradients, inputs, strict=True)]


def _weights(
    rows: RowGroups, query: Tensor, key: Tensor, seed: Tensor | None, scale: float, rate: float, *others: Tensor
) -> Iterator[tuple[Tensor, Tensor, list[Tensor]]]:
    """For each group: its weights, which the next overwrites, the indices to drop, and its part of the `others`."""
    counts = rows.counts_of_scores
    # All groups share it. Tensors of their own, each of another size, would leave gaps in the heap.
    memory = query.new_empty(max(counts))
    drawn = [query.new_empty(0, dtype=torch.int64)] * len(counts) if seed is None else dropped_by(seed, counts, rate)
    tensors = map(rows.split, (query, key, *others))
    for group, dropped, queries, keys, *parts in zip(rows.groups, drawn, *tensors, strict=True):
        scores = memory[: len(queries) * group.length**2].view(-1, group.length, group.length)
        scores.baddbmm_(queries, keys.mT, beta=0, alpha=scale)
        by_row = scores.unflatten(0, (group.rows, -1))
        if group.bias is not None:
            by_row[..., -group.bias.size(-1) :].add_(group.bias)
        torch.softmax(scores, -1, out=scores)
        if group.blind_rows is not None:
            by_row[:, :, 0].index_fill_(0, group.blind_rows, 0)  # as from torch's own attention
        yield scores, dropped, parts


def _softmax_backward_in_place(gradient: Tensor, weights: Tensor) -> Tensor:
    """The operator that autograd itself calls. Public ones would take three passes over the scores."""
    return torch.ops.aten._softmax_backward_data.out(gradient, weights, -1, weights.dtype, grad_input=gradient)


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, real, seed, *ctx.settings = inputs
    ctx.save_for_backward(*tensors, real, seed)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    *inputs, real, seed = ctx.saved_tensors
    return _backward(gradient, inputs, real, seed, *ctx.settings), None, None, None, None, None


def _refuse_second_derivative(ctx: Any, gradients: list[Tensor]) -> NoReturn:
    raise RuntimeError(
        "unpad: attention on a CPU has no second derivative.\n"
        'Call lightning_finetune.unpadding.remove_unpadding(model) and model.set_attn_implementation("eager").'
    )


_forward.register_autograd(_gradients, setup_context=_keep_inputs)
_forward.register_fake(lambda inputs, *rest: inputs[2].new_empty(inputs[2].shape))
_backward.register_autograd(_refuse_second_derivative)
_backward.register_fake(lambda gradient, inputs, *rest: [each.new_empty(each.shape) for each in inputs])
