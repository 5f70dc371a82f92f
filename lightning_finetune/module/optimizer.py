"""The optimizer of a FineTuneModule: the default one, and its groups by learning rate and weight decay."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_finetune.autograd.parameters import optimized_parameters, parameters_by_name, values_by_name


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


def regroup(optimizer: Optimizer, model: nn.Module, by_pattern: Mapping[str, float], undecayed: set[int]) -> None:
    """Give parameters their own rate or, by id, no weight decay. An optimizer that needs neither stays as it is."""
    by_name = parameters_by_name(model)
    rates = {id(by_name[name]): rate for name, rate in values_by_name(model, by_pattern, "learning_rates").items()}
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
