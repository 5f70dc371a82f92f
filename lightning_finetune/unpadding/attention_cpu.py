"""Attention on a CPU, in a few products over groups of rows, so that next to none of it is padding.

torch's fused CPU kernel takes no dropout, and autograd would keep three floats per score. This keeps the indices of
the dropped scores, and computes the weights again in the backward pass.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from lightning_finetune.unpadding.dropped_elements import draw_seed
from lightning_finetune.unpadding.grouped_attention import GroupedAttention
from lightning_finetune.unpadding.override import one_operation
from lightning_finetune.unpadding.packing import Packing


def attend_row_by_row(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float, dropout: float, reach: int | None
) -> Tensor:
    """A `Kernel`. Pickles name this function."""
    arguments = query, key, value, packing.real, draw_seed() if dropout else None, scale, dropout, reach
    if torch.compiler.is_compiling():
        from lightning_finetune.unpadding import operators

        return operators.attention(*arguments)
    return _attend(*arguments)


@one_operation
def _attend(*arguments: Any) -> Tensor:
    return _Attention.apply(*arguments)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, real: Tensor, seed: Tensor | None, *settings: Any
    ) -> Tensor:
        ctx.attention = attention = GroupedAttention.of(query, real, *settings)
        inputs, dropped = [attention.rows.gather(each) for each in (query, key, value)], attention.draw_dropped(seed)
        output = attention.rows.scatter(attention.forward(inputs, dropped), value.dtype)
        ctx.save_for_backward(output, *inputs, *dropped)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *_Gradients.apply(ctx.attention, gradient, *ctx.saved_tensors), None, None, None, None, None


class _Gradients(torch.autograd.Function):
    """The backward pass of `_Attention`, as a node that every second derivative must pass through.

    `once_differentiable` would not do: `torch.autograd.grad` skips its error, and leaves out attention's share.
    """

    @staticmethod
    def forward(
        ctx: Any, attention: GroupedAttention, gradient: Tensor, output: Tensor, *saved: Tensor
    ) -> tuple[Tensor, ...]:
        """`output` only ties this node to the graph of the inputs."""
        gradients = attention.backward(gradient, saved[:3], saved[3:])
        return tuple(attention.rows.scatter(each, each.dtype) for each in gradients)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "unpad: attention on a CPU has no second derivative.\n"
            'Call lightning_finetune.unpadding.remove_unpadding(model) and model.set_attn_implementation("eager").'
        )
