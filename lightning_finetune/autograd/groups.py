"""Splitting an optimizer's parameter groups by learning rate and weight decay."""

from torch import Tensor
from torch.optim import Optimizer


def optimized_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
