"""The optimizer of a FineTuneModule that is given none."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_finetune.autograd.groups import optimized_parameters


def default_optimizer(parameters: list[Tensor]) -> Optimizer:
    return torch.optim.AdamW(parameters, lr=5e-5, fused=all(map(_can_fuse, parameters)) or None)


def make_gradients_dense(optimizer: Optimizer) -> None:
    """AdamW refuses the sparse gradient of an embedding, and its state is dense anyway."""
    for weight in optimized_parameters(optimizer):
        if weight.grad is not None and weight.grad.is_sparse:
            weight.grad = weight.grad.to_dense()


def _can_fuse(weight: Tensor) -> bool:
    """The fused kernel silently updates the wrong elements of a weight that has gaps in memory."""
    is_dense = is_lazy(weight) or weight.is_contiguous()
    return is_dense and weight.dtype.is_floating_point and weight.device.type in ("cpu", "cuda")
