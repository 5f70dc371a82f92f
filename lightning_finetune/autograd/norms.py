"""Norms and clipping of gradients that may be dense, sparse or sharded, with no wait for the device."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor. Importing that class is slow, and not possible in every build of torch."""
    return hasattr(tensor, "device_mesh")


def local_values(tensor: Any) -> Tensor:
    """The dense numbers that this process holds."""
    if is_sharded(tensor):
        return tensor.to_local()
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def sample_of(weight: Tensor, size: int = 1024) -> Tensor:
    """Enough of a weight to see later whether it has changed."""
    return local_values(weight.detach()).flatten()[:size].clone()


@torch.no_grad()
def total_norm(gradients: Iterable[Any]) -> Tensor:
    """The 2-norm of all gradients together. With shards, every process must call this and gets the same result."""
    groups: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    for gradient in gradients:
        layout = (gradient.device_mesh, gradient.placements) if is_sharded(gradient) else (None, ())
        groups[(*layout, gradient.device, gradient.dtype)].append(local_values(gradient))
    squares = []
    for (mesh, placements, _, dtype), values in groups.items():
        wide = torch.promote_types(dtype, torch.float32)  # the norm of finite fp16 values can overflow fp16
        square = torch.stack(torch._foreach_norm(values, 2, dtype=wide)).square().sum()
        for axis, placement in enumerate(placements):
            if not placement.is_replicate():
                torch.distributed.all_reduce(square, group=mesh.get_group(axis))
        squares.append(square)
    if not squares:
        return torch.zeros(())
    return torch.stack([square.to(squares[0].device) for square in squares]).sum().sqrt()


@torch.no_grad()
def clip_by_norm(parameters: list[Tensor], limit: float) -> None:
    norm = total_norm(_coalesced_gradients(parameters))
    scale_gradients(parameters, (limit / (norm + 1e-6)).clamp(max=1.0))


@torch.no_grad()
def scale_gradients(parameters: list[Tensor], factor: Tensor) -> None:
    by_device = defaultdict(list)
    for gradient in _coalesced_gradients(parameters):
        by_device[gradient.device].append(local_values(gradient))
    for device, values in by_device.items():
        torch._foreach_mul_(values, factor.to(device))


@torch.no_grad()
def clip_by_value(parameters: list[Tensor], limit: float) -> None:
    for gradient in _coalesced_gradients(parameters):
        local_values(gradient).clamp_(-limit, limit)


def _coalesced_gradients(parameters: list[Tensor]) -> list[Tensor]:
    """Sums the repeated rows of sparse gradients, so that `local_values` can be written to."""
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
