"""Attention on a CPU, one row at a time, so that a row's scores stay in the cache and none is padding."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_finetune.unpadding.dropout import draw_keep_mask, keep_scale
from lightning_finetune.unpadding.packing import Packing


def attend_row_by_row(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float, dropout: float, reach: int | None
) -> Tensor:
    """Takes and returns `[tokens, heads, head size]`."""
    records = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)
    return _RowAttention.apply(query, key, value, packing, scale, dropout, reach, records)


def _by_head(tensor: Tensor) -> Tensor:
    """`[heads, tokens, head size]`, in fp32 at least: bf16 products would generate new code for each row length."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).transpose(0, 1)


class _RowAttention(torch.autograd.Function):
    """torch's fused CPU kernel takes no dropout, and autograd would keep three floats per score where we keep one."""

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        packing: Packing,
        scale: float,
        dropout: float,
        reach: int | None,
        records: bool,
    ) -> Tensor:
        queries, keys, values = _by_head(query), _by_head(key), _by_head(value)
        output = value.new_zeros(value.shape)
        outputs = output.transpose(0, 1)
        recorded: list[Tensor | None] = []
        for row in packing.rows:
            scores = torch.bmm(queries[:, row.queries] * scale, keys[:, row.keys].mT)
            out_of_reach = packing.out_of_reach(row, reach)
            if out_of_reach is not None:
                scores += torch.where(out_of_reach, -torch.inf, 0.0)
            weights = torch.softmax(scores, -1, out=scores)
            if out_of_reach is not None and row.keys != row.queries:
                # A first position with no real token in reach gets zeros, as from torch's own attention.
                weights[:, 0].nan_to_num_(0.0)
            keep = draw_keep_mask(weights.shape, dropout) if dropout else None
            attended = torch.bmm(_dropped(weights, keep), values[:, row.keys])
            torch.mul(attended, keep_scale(dropout), out=outputs[:, row.queries])
            if records:
                recorded += (weights, keep)
        ctx.save_for_backward(query, key, value, *recorded)
        ctx.rows, ctx.scale, ctx.dropout = packing.rows, scale, dropout
        return output

    @staticmethod
    @once_differentiable
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *recorded = ctx.saved_tensors
        queries, keys, values, upstream = _by_head(query), _by_head(key), _by_head(value), _by_head(gradient)
        gradients = [tensor.new_zeros(tensor.shape) for tensor in (query, key, value)]
        of_queries, of_keys, of_values = (tensor.transpose(0, 1) for tensor in gradients)
        for row, weights, keep in zip(ctx.rows, recorded[::2], recorded[1::2], strict=True):
            of_attended = upstream[:, row.queries] * keep_scale(ctx.dropout)
            dropped = _dropped(weights, keep)
            of_values[:, row.keys] = torch.bmm(dropped.mT, of_attended)
            # Dropout's derivative and then softmax's, in place.
            of_scores = torch.bmm(of_attended, values[:, row.keys].mT).mul_(dropped)
            of_scores.addcmul_(weights, of_scores.sum(-1, keepdim=True), value=-1)
            torch.mul(torch.bmm(of_scores, keys[:, row.keys]), ctx.scale, out=of_queries[:, row.queries])
            torch.mul(torch.bmm(of_scores.mT, queries[:, row.queries]), ctx.scale, out=of_keys[:, row.keys])
        return *gradients, None, None, None, None, None


def _dropped(weights: Tensor, keep: Tensor | None) -> Tensor:
    return weights if keep is None else keep.to(weights.dtype).mul_(weights)
