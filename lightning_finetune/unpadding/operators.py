"""The CPU kernels as operators, which torch.compile calls without looking inside.

A graph cannot hold a list of dropped elements, whose length varies. So the backward pass draws it again from the seed.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_finetune.unpadding.dropped_elements import drop_by_seed
from lightning_finetune.unpadding.grouped_attention import GroupedAttention


@torch.library.custom_op("lightning_finetune::dropout", mutates_args=())
def dropout(values: Tensor, seed: Tensor, rate: float) -> Tensor:
    return drop_by_seed(values.detach(), seed, rate)


@torch.library.custom_op("lightning_finetune::attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    real: Tensor,
    seed: Tensor | None,
    scale: float,
    rate: float,
    reach: int | None,
) -> Tensor:
    call = GroupedAttention.of(query, real, scale, rate, reach)
    inputs = [call.rows.gather(each) for each in (query, key, value)]
    return call.rows.scatter(call.forward(inputs, call.draw_dropped(seed)), value.dtype)


@torch.library.custom_op("lightning_finetune::attention_backward", mutates_args=())
def _attention_backward(
    gradient: Tensor,
    inputs: list[Tensor],
    real: Tensor,
    seed: Tensor | None,
    scale: float,
    rate: float,
    reach: int | None,
) -> list[Tensor]:
    call = GroupedAttention.of(inputs[0], real, scale, rate, reach)
    gradients = call.backward(gradient, [call.rows.gather(each) for each in inputs], call.draw_dropped(seed))
    return [call.rows.scatter(grouped, each.dtype) for grouped, each in zip(gradients, inputs, strict=True)]


def _keep_for_dropout(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.rate = inputs[2]


def _keep_for_attention(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


def _dropout_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return dropout(gradient, ctx.saved_tensors[0], ctx.rate), None, None


def _attention_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, real, seed = ctx.saved_tensors
    return *_attention_backward(gradient, inputs, real, seed, *ctx.settings), None, None, None, None, None


dropout.register_autograd(_dropout_gradients, setup_context=_keep_for_dropout)
dropout.register_fake(lambda values, *rest: values.new_empty(values.shape))
attention.register_autograd(_attention_gradients, setup_context=_keep_for_attention)
attention.register_fake(lambda query, key, value, *rest: value.new_empty(value.shape))
_attention_backward.register_fake(lambda gradient, inputs, *rest: [each.new_empty(each.shape) for each in inputs])
