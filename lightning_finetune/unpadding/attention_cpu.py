"""Attention on a CPU, in a few products over groups of rows, so that next to none of it is padding.

torch's fused CPU kernel takes no dropout, and autograd would keep three floats per score. This keeps the indices of
the dropped scores, and in bf16 a bounded number of weights. The backward pass computes the others again. Both
passes are operators, so torch.compile and the modes that watch a step do not look inside. Their products work in
place, so autocast has no say.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from lightning_finetune.unpadding.dropout import draw_seed, dropped_by, keep_scale, zeroed
from lightning_finetune.unpadding.hardware import bf16_is_faster_on_cpu
from lightning_finetune.unpadding.packing import Packing

# Every operation waits for all threads, which is slow beside a busy process. So a group takes on this many scores of
# padding before the next one starts.
_PADDING_PER_GROUP = 200_000
_SCORES_PER_GROUP = 2**21  # They should fit the cache.
_LENGTH_STEP = 8  # Products and softmax are up to a quarter slower on other lengths.
# All weights would take memory by the square of a row's length. This many are a quarter of what a layer keeps.
_KEPT_PER_VALUE = 6


@dataclass(frozen=True)
class RowGroup:
    rows: int
    length: int
    # Added to the last columns of the scores: minus infinity where a query must not see a key.
    bias: Tensor | None
    # The rows whose first position has no key at all.
    blind_rows: Tensor | None

    def weights(self, queries: Tensor, keys: Tensor, scale: float, scratch: Tensor) -> Tensor:
        scores = scratch[: len(queries) * self.length**2].view(-1, self.length, self.length)
        scores.baddbmm_(queries, keys.mT, beta=0, alpha=scale)
        by_row = scores.unflatten(0, (self.rows, -1))
        if self.bias is not None:
            by_row[..., -self.bias.size(-1) :].add_(self.bias)
        torch.softmax(scores, -1, out=scores)
        if self.blind_rows is not None:
            by_row[:, :, 0].index_fill_(0, self.blind_rows, 0)  # as from torch's own attention
        return scores


@dataclass(frozen=True)
class RowGroups:
    """In grouped order, a token's vector for each head lies by group, row, head and column."""

    heads: int
    groups: list[RowGroup]
    _sources: Tensor
    _padding: Tensor
    _destinations: Tensor
    _filler: Tensor

    def gather(self, packed: Tensor, dtype: torch.dtype, *, zero_padding: bool = False) -> Tensor:
        """`[tokens, heads, size]` to grouped order."""
        grouped = packed.flatten(0, 1).index_select(0, self._sources).to(dtype)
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

    def scratch(self, dtype: torch.dtype) -> Tensor:
        """Room for any one group's scores. Tensors of their own, each of another size, would leave gaps in the heap."""
        return self._sources.new_empty(max(self.counts_of_scores), dtype=dtype)

    def dropped(self, seed: Tensor | None, rate: float) -> list[Tensor]:
        """For each group, the indices of the scores to drop."""
        if seed is None:
            return [self._filler[:0]] * len(self.groups)
        return dropped_by(seed, self.counts_of_scores, rate)

    def kept_in(self, store: Tensor) -> Iterator[Tensor | None]:
        """For each group, the place of its weights, or None if they do not fit."""
        for group, count in zip(self.groups, self.counts_of_scores, strict=True):
            if count > len(store):
                yield None
            else:
                yield store[:count].view(torch.bfloat16).view(-1, group.length, group.length)
                store = store[count:]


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
    rounded = lengths + -lengths % _LENGTH_STEP
    for rows in _similar_rows(rounded.tolist(), heads):
        positions = np.arange(rounded[rows[0]])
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
    inputs = [query, key, value]
    keeps = torch.is_grad_enabled() and value.dtype == torch.bfloat16 and any(each.requires_grad for each in inputs)
    return _forward(inputs, packing.real, draw_seed() if dropout else None, scale, dropout, reach, keeps)[0]


@torch.library.custom_op("lightning_finetune::attention", mutates_args=())
def _forward(
    inputs: list[Tensor], real: Tensor, seed: Tensor | None, scale: float, rate: float, reach: int | None, keeps: bool
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the weights that are kept for the backward pass."""
    rows, dtype = _groups_for(inputs[0], real, reach), _dtype_of_products(inputs[2])
    query, key = (rows.gather(each, _at_least_fp32(dtype)) for each in inputs[:2])
    value, store = rows.gather(inputs[2], dtype), _store_for(inputs[2], keeps)
    attended, scores, narrow = torch.empty_like(value), rows.scratch(query.dtype), rows.scratch(dtype)
    parts = map(rows.split, (query, key, value, attended))
    for group, dropped, kept, queries, keys, values, output in zip(
        rows.groups, rows.dropped(seed, rate), rows.kept_in(store), *parts, strict=True
    ):
        weights = group.weights(queries, keys, scale, scores)
        if kept is not None:
            kept.copy_(weights)
        output.baddbmm_(zeroed(_as(weights, narrow), dropped), values, beta=0, alpha=keep_scale(rate))
    return rows.scatter(attended, inputs[2].dtype), store


@torch.library.custom_op("lightning_finetune::attention_backward", mutates_args=())
def _backward(
    gradient: Tensor,
    inputs: list[Tensor],
    store: Tensor,
    real: Tensor,
    seed: Tensor | None,
    scale: float,
    rate: float,
    reach: int | None,
) -> list[Tensor]:
    rows, dtype = _groups_for(inputs[0], real, reach), _dtype_of_products(inputs[2])
    tensors = [rows.gather(gradient, dtype, zero_padding=True), *(rows.gather(each, dtype) for each in inputs)]
    gradients = [torch.empty_like(each) for each in tensors[1:]]
    scores, narrow, upstream = map(rows.scratch, (_at_least_fp32(dtype), dtype, dtype))
    factor = keep_scale(rate)
    for group, dropped, kept, of_output, queries, keys, values, of_queries, of_keys, of_values in zip(
        rows.groups, rows.dropped(seed, rate), rows.kept_in(store), *map(rows.split, tensors + gradients), strict=True
    ):
        if kept is None:
            weights = _as(group.weights(queries.to(scores.dtype), keys.to(scores.dtype), scale, scores), narrow)
        else:
            weights = _shaped_as(kept, narrow).copy_(kept)  # The graph may be gone through again.
        of_weights = _shaped_as(weights, upstream).baddbmm_(of_output, values.mT, beta=0, alpha=factor)
        of_scores = _softmax_backward_in_place(zeroed(of_weights, dropped), weights)
        of_queries.baddbmm_(of_scores, keys, beta=0, alpha=scale)
        of_keys.baddbmm_(of_scores.mT, queries, beta=0, alpha=scale)
        of_values.baddbmm_(zeroed(weights, dropped).mT, of_output, beta=0, alpha=factor)
    return [rows.scatter(grouped, each.dtype) for grouped, each in zip(gradients, inputs, strict=True)]


def _at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _dtype_of_products(value: Tensor) -> torch.dtype:
    """Of all but the scores. As in flash attention, those are never rounded: bf16 would move a weight by percents."""
    return value.dtype if value.dtype == torch.bfloat16 and bf16_is_faster_on_cpu() else _at_least_fp32(value.dtype)


def _store_for(value: Tensor, keeps: bool) -> Tensor:
    """Of integers, so that no search for a NaN reads the part that stays unwritten."""
    return value.new_empty(_KEPT_PER_VALUE * value.numel() if keeps else 0, dtype=torch.int16)


def _shaped_as(weights: Tensor, scratch: Tensor) -> Tensor:
    return scratch[: weights.numel()].view_as(weights)


def _as(weights: Tensor, scratch: Tensor) -> Tensor:
    """The weights in the dtype of `scratch`."""
    return weights if weights.dtype == scratch.dtype else _shaped_as(weights, scratch).copy_(weights)


def _softmax_backward_in_place(gradient: Tensor, weights: Tensor) -> Tensor:
    """The operator that autograd itself calls. Public ones would take three passes over the scores."""
    return torch.ops.aten._softmax_backward_data.out(gradient, weights, -1, weights.dtype, grad_input=gradient)


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, real, seed, *ctx.settings, _ = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, output[1], real, seed)


def _gradients(ctx: Any, gradient: Tensor | None, of_store: None) -> tuple[Any, ...]:
    *inputs, store, real, seed = ctx.saved_tensors
    of_inputs = [None] * 3 if gradient is None else _backward(gradient, inputs, store, real, seed, *ctx.settings)
    return of_inputs, *[None] * 6


def _refuse_second_derivative(ctx: Any, gradients: list[Tensor]) -> NoReturn:
    raise RuntimeError(
        "unpad: attention on a CPU has no second derivative.\n"
        'Call lightning_finetune.unpadding.remove_unpadding(model) and model.set_attn_implementation("eager").'
    )


_forward.register_autograd(_gradients, setup_context=_keep_inputs)
_forward.register_fake(lambda inputs, *rest: (inputs[2].new_empty(inputs[2].shape), _store_for(inputs[2], rest[-1])))
_backward.register_autograd(_refuse_second_derivative)
_backward.register_fake(lambda gradient, inputs, *rest: [each.new_empty(each.shape) for each in inputs])
