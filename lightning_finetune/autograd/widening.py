"""Turning weights that are stored in half precision into ones that can take small steps."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lightning_finetune.introspect.nested import map_batch

HALF_TYPES = (torch.float16, torch.bfloat16)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def can_widen(tensor: Tensor) -> bool:
    """A subclass may hold shards or packed numbers."""
    return tensor.dtype in HALF_TYPES and type(tensor) in (Tensor, nn.Parameter)


def widen_model(model: nn.Module) -> None:
    """Make all that is in half precision fp32, so that the parts still fit. Parameters stay the same objects."""
    for tensor in filter(can_widen, chain(model.parameters(), model.buffers())):
        tensor.grad = None
        tensor.data = tensor.data.float()


def widen_batch(batch: Any) -> Any:
    return map_batch(batch, lambda _, tensor: tensor.float() if tensor.dtype in HALF_TYPES else tensor)
