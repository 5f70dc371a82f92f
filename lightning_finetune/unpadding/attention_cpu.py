"""Attention on a CPU, one row at a time, so that a row's scores stay in the cache and none is padding."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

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
        queries, keys, values = _by_head(query) * scale, _by_head(key), _by_head(value)
        output = value.new_zeros(value.shape)
        outputs = output.transpose(0, 1)
        masks = []
        for row in packing.rows:
            weights = _weights(queries, keys, row, packing.out_of_reach(row, reach))
            masks.append(draw_keep_mask(weights.shape, dropout) if dropout else None)
            attended = torch.bmm(_dropped(weights, masks[-1]), values[:, row.keys])
            torch.mul(attended, keep_scale(dropout), out=outputs[:, row.queries])
        ctx.save_for_backward(query, key, value, *masks)
        ctx.settings = packing, scale, dropout, reach
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *masks = ctx.saved_tensors
        packing, scale, dropout, reach = ctx.settings
        queries, keys, values = _by_head(query) * scale, _by_head(key), _by_head(value)
        of_attended = _by_head(gradient) * keep_scale(dropout)
        gradients = [tensor.new_zeros(tensor.shape) for tensor in (query, key, value)]
        of_queries, of_keys, of_values = (tensor.transpose(0, 1) for tensor in gradients)
        with torch.autocast("cpu", enabled=False):
            for row, keep in zip(packing.rows, masks, strict=True):
                weights = _weights(queries, keys, row, packing.out_of_reach(row, reach))
                dropped = _dropped(weights, keep)
                of_values[:, row.keys] = torch.bmm(dropped.mT, of_attended[:, row.queries])
                # Dropout's derivative and then softmax's, in place.
                of_scores = torch.bmm(of_attended[:, row.queries], values[:, row.keys].mT).mul_(dropped)
                of_scores.addcmul_(weights, of_scores.sum(-1, keepdim=True), value=-1)
                torch.mul(torch.bmm(of_scores, keys[:, row.keys]), scale, out=of_queries[:, row.queries])
                of_keys[:, row.keys] = torch.bmm(of_scores.mT, queries[:, row.queries])
        return *gradients, None, None, None, None


def _by_head(tensor: Tensor) -> Tensor:
    """`[heads, tokens, head size]`, in fp32 at least: bf16 products would generate new code for each row length."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).transpose(0, 1)


def _weights(queries: Tensor, keys: Tensor, row: Row, out_of_reach: Tensor | None) -> Tensor:
    scores = torch.bmm(queries[:, row.queries], keys[:, row.keys].mT)
    if out_of_reach is None:
        return scores.softmax(-1)
    weights = scores.add_(torch.where(out_of_reach, -torch.inf, 0.0)).softmax(-1)
    if out_of_reach[0].all():
        # A first position with no real token in reach gets zeros, as from torch's own attention.
        weights[:, 0] = 0
    return weights


def _dropped(weights: Tensor, keep: Tensor | None) -> Tensor:
    return weights if keep is None else keep.to(weights.dtype).mul_(weights)
