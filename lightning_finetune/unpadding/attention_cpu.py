"""Attention on a CPU, one row at a time, so that a row's scores stay in the cache and none is padding."""

import math
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from lightning_finetune.unpadding.dropout import draw_keep_mask, keep_scale
from lightning_finetune.unpadding.override import one_operation
from lightning_finetune.unpadding.packing import Packing, Row


@one_operation
def attend_row_by_row(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float, dropout: float, reach: int | None
) -> Tensor:
    """Takes and returns `[tokens, heads, head size]`."""
    with torch.autocast("cpu", enabled=False):
        return _RowAttention.apply(query, key, value, packing, scale, dropout, reach)


class _RowAttention(torch.autograd.Function):
    """torch's fused CPU kernel takes no dropout, and autograd would keep three floats per score.

    This keeps one byte, the dropout mask, and computes the weights again in the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        packing: Packing,
        scale: float,
        dropout: float,
        reach: int | None,
    ) -> Tensor:
        queries, keys, values = map(_by_head, (query, key, value))
        output = value.new_zeros(value.shape)
        outputs = output.transpose(0, 1)
        keep = draw_keep_mask([sum(_score_counts(queries, packing))], dropout) if dropout else None
        for row, row_keep, (weights, dropped) in _rows(queries, packing, keep, buffers=2):
            _weigh(queries, keys, row, scale, packing.out_of_reach(row, reach), out=weights, spare=dropped)
            attended = torch.bmm(_drop(weights, row_keep, out=dropped), values[:, row.keys])
            torch.mul(attended, keep_scale(dropout), out=outputs[:, row.queries])
        ctx.save_for_backward(query, key, value, keep)
        ctx.settings = packing, scale, dropout, reach
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *_RowGradients.apply(gradient, *ctx.saved_tensors, ctx.settings), None, None, None, None


class _RowGradients(torch.autograd.Function):
    """The backward pass of `_RowAttention`, as a node that every second derivative must pass through.

    `once_differentiable` would not do: `torch.autograd.grad` skips its error, and leaves out attention's share.
    """

    @staticmethod
    def forward(
        ctx: Any,
        gradient: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        keep: Tensor | None,
        settings: tuple[Packing, float, float, int | None],
    ) -> tuple[Tensor, ...]:
        packing, scale, dropout, reach = settings
        queries, keys, values, of_attended = map(_by_head, (query, key, value, gradient))
        gradients = [tensor.new_zeros(tensor.shape) for tensor in (query, key, value)]
        of_queries, of_keys, of_values = (tensor.transpose(0, 1) for tensor in gradients)
        kept = keep_scale(dropout)
        with torch.autocast("cpu", enabled=False):
            for row, row_keep, (weights, dropped, of_scores) in _rows(queries, packing, keep, buffers=3):
                _weigh(queries, keys, row, scale, packing.out_of_reach(row, reach), out=weights, spare=dropped)
                dropped = _drop(weights, row_keep, out=dropped)
                torch.mul(torch.bmm(dropped.mT, of_attended[:, row.queries]), kept, out=of_values[:, row.keys])
                # Dropout's derivative and then softmax's, in place.
                torch.bmm(of_attended[:, row.queries], values[:, row.keys].mT, out=of_scores).mul_(dropped)
                of_scores.addcmul_(weights, of_scores.sum(-1, keepdim=True), value=-1)
                torch.mul(torch.bmm(of_scores, keys[:, row.keys]), kept * scale, out=of_queries[:, row.queries])
                torch.mul(torch.bmm(of_scores.mT, queries[:, row.queries]), kept * scale, out=of_keys[:, row.keys])
        return tuple(gradients)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "unpad: attention on a CPU has no second derivative.\n"
            'Call lightning_finetune.unpadding.remove_unpadding(model) and model.set_attn_implementation("eager").'
        )


def _by_head(tensor: Tensor) -> Tensor:
    """`[heads, tokens, head size]`, in fp32 at least: bf16 products would generate new code for each row length."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).transpose(0, 1)


def _score_counts(queries: Tensor, packing: Packing) -> list[int]:
    return [len(queries) * math.prod(row.shape) for row in packing.rows]


def _rows(
    queries: Tensor, packing: Packing, keep: Tensor | None, buffers: int
) -> Iterator[tuple[Row, Tensor | None, tuple[Tensor, ...]]]:
    """Each row, its part of the dropout mask, and buffers of its scores' shape.

    All rows share the buffers' memory. Tensors of their own, each of another size, would leave gaps in the heap.
    """
    counts = _score_counts(queries, packing)
    memory = queries.new_empty(buffers * max(counts))
    start = 0
    for row, count in zip(packing.rows, counts, strict=True):
        shape = len(queries), *row.shape
        row_keep = None if keep is None else keep[start : start + count].view(shape)
        yield row, row_keep, memory[: buffers * count].view(buffers, *shape).unbind()
        start += count


def _weigh(
    queries: Tensor, keys: Tensor, row: Row, scale: float, out_of_reach: Tensor | None, out: Tensor, spare: Tensor
) -> None:
    scores = spare.baddbmm_(queries[:, row.queries], keys[:, row.keys].mT, beta=0, alpha=scale)
    if out_of_reach is not None:
        scores.add_(torch.where(out_of_reach, -torch.inf, 0.0))
    torch.softmax(scores, -1, out=out)
    if out_of_reach is not None and out_of_reach[0].all():
        # A first position with no real token in reach gets zeros, as from torch's own attention.
        out[:, 0] = 0


def _drop(weights: Tensor, keep: Tensor | None, out: Tensor) -> Tensor:
    return weights if keep is None else out.copy_(keep).mul_(weights)
