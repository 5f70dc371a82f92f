"""Splitting an optimizer's parameter groups by learning rate and weight decay."""

from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer


def optimized_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def biases_and_norms(model: nn.Module) -> set[int]:
    """The ids of the parameters that weight decay should leave alone: those, and any other vector or scalar."""
    return {
        id(parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if "bias" in name.split("_")
        or "Norm" in getattr(module, "original_name", type(module).__name__)
        or (not is_lazy(parameter) and parameter.dim() < 2)
    }


def set_rate(optimizer: Optimizer, rate: float) -> None:
    optimizer.defaults["lr"] = rate
    for group in optimizer.param_groups:
        group["lr"] = rate


def regroup(optimizer: Optimizer, rates: Mapping[int, float], undecayed: set[int]) -> None:
    """Give parameters, by id, their own rate or no weight decay. An optimizer that needs neither stays as it is."""
    groups = []
    for group in optimizer.param_groups:
        parts = defaultdict(list)
        for parameter in group["params"]:
            spared = id(parameter) in undecayed and bool(group.get("weight_decay"))
            parts[rates.get(id(parameter)), spared].append(parameter)
        for (rate, spared), parameters in parts.items():
            changes = ({} if rate is None else {"lr": rate}) | ({"weight_decay": 0.0} if spared else {})
            groups.append({**group, "params": parameters, **changes} if changes or len(parts) > 1 else group)
    optimizer.param_groups[:] = groups
