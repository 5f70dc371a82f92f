"""Saves captured models so that a full disk is an OSError. Left to itself, torch's writer aborts the process."""

import io
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_finetune.autograd.nested import tensors_in
from lightning_finetune.torchscript import access

# Saving by way of memory takes three times the file's size. An archive is its tensors, and less than this of code.
_SMALL_BYTES = 2**25
_BLOCK = bytes(2**20)


def save_archive(module: Any, path: Path, model: nn.Module) -> None:
    """Save a TorchScript module that was captured from `model`."""
    attributes = (tensor for part in model.modules() for tensor in tensors_in(vars(part)))
    tensors = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers(), attributes)}
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
    with path.open("wb") as file:
        if size < _SMALL_BYTES:
            access.save(module, file)
            return
        for _ in range((size + _SMALL_BYTES) // len(_BLOCK)):  # Shows that there is room.
            file.write(_BLOCK)
    access.save(module, path)


class _PatientFile(io.FileIO):
    """Keeps a failure to write until torch's writer has finished."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        length = len(rest)
        try:
            while rest and self.failure is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        return length


def save_program(program: Any, path: Path) -> None:
    with _PatientFile(path, "w") as file:
        torch.export.save(program, file)  # type: ignore[arg-type]
    if file.failure is not None:
        raise file.failure
