"""Putting back what a call changed: the state of modules, and that of the random generators."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lightning_finetune.autograd.memory import memory_of

# A larger tensor is taken for a constant table, which would be costly to copy at each step.
_MAX_ELEMENTS = 2**22


class BufferSnapshot:
    """The buffers and tensor attributes of the modules in train mode, such as batch norm's running statistics."""

    def __init__(self, model: nn.Module) -> None:
        self._places = [
            (module, name, value)
            for module in model.modules()
            if module.training
            for name, value in (*module.named_buffers(recurse=False), *vars(module).items())
            if type(value) is Tensor and not value.requires_grad and memory_of(value) and value.numel() <= _MAX_ELEMENTS
        ]
        self._copies = [torch.empty_like(buffer) for _, _, buffer in self._places]
        groups = defaultdict(list)
        for (_, _, buffer), saved in zip(self._places, self._copies, strict=True):
            groups[buffer.device, buffer.dtype].append((saved, buffer))
        for pairs in groups.values():
            torch._foreach_copy_([saved for saved, _ in pairs], [buffer for _, buffer in pairs])

    def restore(self) -> None:
        for (module, name, buffer), saved in zip(self._places, self._copies, strict=True):
            if buffer.shape != saved.shape:
                buffer.resize_as_(saved)
            # A constant may be an expanded tensor, which cannot be written.
            if not torch.equal(buffer, saved) and 0 not in buffer.stride():
                buffer.data.copy_(saved)  # through `data`, since a pending backward pass may hold the buffer
            if getattr(module, name, None) is not buffer:
                setattr(module, name, buffer)


class RandomState:
    """The state of torch's generators for the CPU and for one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._cpu = torch.get_rng_state()
        has_own = device.type in ("cuda", "mps", "xpu")
        self._own = torch.get_device_module(device).get_rng_state(device) if has_own else None

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        if self._own is not None:
            torch.get_device_module(self._device).set_rng_state(self._own, self._device)


@contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """For a call that only asks a question: afterwards attributes, buffers and generators are as before."""
    random_state = RandomState(next(model.parameters(), torch.empty(0)).device)
    buffers = BufferSnapshot(model)
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for current, before in attributes:
            current.clear()
            current.update(before)
        buffers.restore()
        random_state.restore()
