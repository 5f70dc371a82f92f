"""fp32 linear layers through oneDNN, on processors where that beats torch's default library."""

import functools
from typing import Any

import torch
from torch import Tensor

from lightning_finetune.unpadding.hardware import onednn_is_faster_than_blas
from lightning_finetune.unpadding.override import Override, is_plain_cpu_tensor, one_operation

# oneDNN generates code for each new shape, which a smaller product does not pay back.
_FEWEST_MULTIPLICATIONS = 2**24


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`, with no autograd. The operator is the one that torch.compile emits, and is private."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


@functools.cache
def onednn_linear_works() -> bool:
    """Whether this torch has the operator, and it is right for both layouts of a weight."""
    rows = torch.arange(12, dtype=torch.float32, device="cpu").view(3, 4)
    weight = torch.arange(20, dtype=torch.float32, device="cpu").view(5, 4)
    bias = weight[:, 0].contiguous()
    expected = (rows[:, None] * weight).sum(-1) + bias
    try:
        return all(onednn_linear(rows, each, bias).equal(expected) for each in (weight, weight.T.contiguous().T))
    except (AttributeError, RuntimeError):
        return False


class _Linear(torch.autograd.Function):
    """Takes a matrix. Of more dimensions the operator returns a view, which autograd would let nobody change."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # A frozen layer needs no record of its input.
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)
        return onednn_linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        # The grad mode is on here only for a second derivative.
        linear = torch.nn.functional.linear if torch.is_grad_enabled() else onednn_linear
        gradient = gradient.contiguous()
        of_input = of_weight = of_bias = None
        if ctx.needs_input_grad[0]:
            of_input = linear(gradient, weight.T)
        if ctx.needs_input_grad[1]:
            rows = input.contiguous()
            # The operator copies its first argument into row order, so that should be the narrower one.
            if rows.shape[1] < gradient.shape[1]:
                of_weight = linear(rows.T, gradient.T).T.contiguous()
            else:
                of_weight = linear(gradient.T, rows.T)
        if ctx.needs_input_grad[2]:
            of_bias = gradient.sum(0)
        return of_input, of_weight, of_bias


@one_operation
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _Linear.apply(input.flatten(0, -2), weight, bias).unflatten(0, input.shape[:-1])


class OneDnnLinear(Override):
    """The `forward` of an `nn.Linear`."""

    def run(self, input: Tensor) -> Tensor:
        weight, bias = self.module.weight, self.module.bias
        if _suits_onednn(input, weight):
            return _linear(input, weight, bias)
        return torch.nn.functional.linear(input, weight, bias)


def _suits_onednn(input: Tensor, weight: Tensor) -> bool:
    return (
        is_plain_cpu_tensor(input)
        and is_plain_cpu_tensor(weight)
        and input.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and input.dim() >= 2
        and weight.is_contiguous()
        and input.numel() * weight.shape[0] >= _FEWEST_MULTIPLICATIONS
        and onednn_is_faster_than_blas()
        and onednn_linear_works()
    )
