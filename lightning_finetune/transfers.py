"""A batch's way to an accelerator: one copy that nobody waits for, and no read to learn what was in it."""

import functools
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_finetune.autograd.memory import changes_of
from lightning_finetune.introspect.nested import declared_parts, leaves_of, map_batch

_ALIGNMENT = 64  # bytes

_originals = WeakTensorKeyDictionary()


def upload(batch: Any, device: torch.device) -> Any:
    """`batch` with its dense CPU tensors on `device`. They travel in one buffer, pinned where the device has that."""
    tensors = list(filter(_can_travel_as_bytes, leaves_of(batch, declared_parts).values()))
    if device.type == "cpu" or not tensors:
        return batch
    starts = [0, *accumulate(tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors)]

    def places_in(buffer: Tensor) -> list[Tensor]:
        # With `.data`, autograd does not take a change to one tensor for a change to its neighbours.
        return [
            buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).data
            for tensor, start in zip(tensors, starts, strict=False)
        ]

    with torch.inference_mode(False):
        staged = torch.empty(starts[-1], dtype=torch.uint8, device="cpu", pin_memory=_can_pin(device.type))
        for place, tensor in zip(places_in(staged), tensors, strict=True):
            place.copy_(tensor)
        arrived = places_in(staged.to(device, non_blocking=staged.is_pinned()))
    for copy, tensor in zip(arrived, tensors, strict=True):
        _originals[copy] = tensor, changes_of(copy)
    copy_of = dict(zip(map(id, tensors), arrived, strict=True))
    return map_batch(batch, lambda _, tensor: copy_of.get(id(tensor), tensor))


def on_host(tensor: Tensor) -> Tensor:
    """`tensor.cpu()`, with no wait for the device if `upload` brought it there and nothing has changed it since."""
    original, changes = _originals.get(tensor, (None, None))
    return tensor.cpu() if original is None or changes_of(tensor) != changes else original


def _can_travel_as_bytes(value: Any) -> bool:
    return type(value) is Tensor and value.is_cpu and value.layout == torch.strided and not value.requires_grad


@functools.cache
def _can_pin(device_type: str) -> bool:
    if device_type == "mps":  # It shares the host's memory.
        return False
    try:
        return torch.empty(1, device="cpu", pin_memory=True).is_pinned()
    except RuntimeError:
        return False
