"""Linear layers on a CPU: straight through oneDNN where that beats torch's own way, and lean after a GELU."""

import functools
from typing import Any

import torch
from torch import Tensor

from lightning_finetune.unpadding.gelu import before_gelu, is_marked
from lightning_finetune.unpadding.hardware import bf16_is_faster_on_cpu, computing_dtype, onednn_is_faster_than_blas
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
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, gelu_input: Tensor | None) -> Tensor:
        ctx.on_onednn, ctx.follows_gelu = _suits_onednn(input, weight), gelu_input is not None
        # A frozen layer needs no record of its input.
        record = gelu_input if ctx.follows_gelu else input if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(record, weight)
        return (onednn_linear if ctx.on_onednn else torch.nn.functional.linear)(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        record, weight = ctx.saved_tensors
        # torch's own products in bf16 are oneDNN's. The grad mode is on here only for a second derivative.
        on_onednn = ctx.on_onednn and weight.dtype == torch.float32 and not torch.is_grad_enabled()
        gradient = gradient.contiguous()
        of_input = of_weight = of_bias = None
        # This comes first, so that the input's gradient can take the memory of the GELU's output.
        if ctx.needs_input_grad[1]:
            rows = torch.nn.functional.gelu(record).flatten(0, -2) if ctx.follows_gelu else record
            of_weight = _onednn_weight_gradient(gradient, rows.contiguous()) if on_onednn else gradient.T @ rows
            del rows
        if ctx.needs_input_grad[0]:
            of_input = onednn_linear(gradient, weight.T) if on_onednn else gradient @ weight
        if ctx.needs_input_grad[2]:
            of_bias = gradient.sum(0)
        return of_input, of_weight, of_bias, None


def _onednn_weight_gradient(gradient: Tensor, rows: Tensor) -> Tensor:
    """The operator copies its first argument into row order, so that should be the narrower one."""
    if rows.shape[1] < gradient.shape[1]:
        return onednn_linear(rows.T, gradient.T).T.contiguous()
    return onednn_linear(gradient.T, rows.T)


@one_operation
def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Named as torch's, so that the checks take it for that."""
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        input, weight, bias = input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    gelu_input = before_gelu(input) if weight.requires_grad else None
    return _Linear.apply(input.flatten(0, -2), weight, bias, gelu_input).unflatten(0, input.shape[:-1])


class OneDnnLinear(Override):
    """The `forward` of an `nn.Linear`."""

    def run(self, input: Tensor) -> Tensor:
        weight, bias = self.module.weight, self.module.bias
        is_served = _is_plain(input) and _is_plain(weight) and input.dim() >= 2
        if is_served and (_suits_onednn(input, weight) or (is_marked(input) and weight.requires_grad)):
            return linear(input, weight, bias)
        return torch.nn.functional.linear(input, weight, bias)


def _is_plain(tensor: Tensor) -> bool:
    return is_plain_cpu_tensor(tensor) and tensor.dtype in (torch.float32, torch.bfloat16)


def _suits_onednn(input: Tensor, weight: Tensor) -> bool:
    """In bf16, torch would first fill the output with the bias, and have oneDNN read that back."""
    is_faster = {torch.float32: onednn_is_faster_than_blas, torch.bfloat16: bf16_is_faster_on_cpu}
    dtype = computing_dtype(weight.device, weight.dtype)
    return (
        weight.is_contiguous()
        and input.numel() * weight.shape[0] >= _FEWEST_MULTIPLICATIONS
        and dtype in is_faster
        and is_faster[dtype]()
        and onednn_linear_works()
    )
