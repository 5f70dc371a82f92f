"""Saves captured models so that a full disk is an OSError. Left to itself, torch's writer aborts the process."""

import io
import tempfile
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_finetune.introspect.nested import tensors_in
from lightning_finetune.torchscript import access
from lightning_finetune.torchscript.pruning import copy_pruned

# Saving by way of memory takes three times the file's size. An archive is its tensors, and less than this of code.
_SMALL_BYTES = 2**25
_BLOCK = bytes(2**20)


def save_archive(module: Any, path: Path, model: nn.Module) -> None:
    """Save a TorchScript module that was captured from `model`, with only what its code reads."""
    attributes = (tensor for part in model.modules() for tensor in tensors_in(vars(part)))
    tensors = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers(), attributes)}
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        whole = Path(folder, "whole.pt")
        _save_module(module, whole, size)
        holds_unread_values = copy_pruned(whole, path)
    if holds_unread_values:
        _save_module(access.load(path), path, size)


def _save_module(module: Any, path: Path, size: int) -> None:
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
