"""The weights that a Trainer's ModelCheckpoint has found best."""

import sys
from collections import OrderedDict
from pathlib import Path
from typing import Any

import fsspec
import torch
from torch import nn

from lightning_finetune.autograd.parameters import plain_name
from lightning_finetune.errors import ExportError
from lightning_finetune.export.failures import failure_from
from lightning_finetune.export.model.copying import copy_model


def with_weights_of(checkpoint: str, model: nn.Module, *, prefix: str, is_strict: bool) -> nn.Module:
    """A copy of the model with the weights that a checkpoint has under `prefix`."""
    duplicate = copy_model(model)
    try:
        saved = _read(checkpoint, {prefix + name: value for name, value in duplicate.state_dict().items()})
        weights = {plain_name(name): value for name, value in saved["state_dict"].items()}
        own = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
        duplicate.load_state_dict(own, strict=is_strict)
    except Exception as error:
        raise ExportError(
            f"The best weights cannot be taken from {checkpoint}: {failure_from(error)}\n"
            "Load that checkpoint into the model yourself, and call export_model."
        ) from error
    for name, key in (("current_epoch", "epoch"), ("global_step", "global_step")):
        if key in saved and isinstance(vars(type(duplicate)).get(name), int):
            setattr(type(duplicate), name, saved[key])  # The copy has a class of its own for these.
    return duplicate


def _read(checkpoint: str, like: dict[str, Any]) -> Any:
    if Path(checkpoint).is_dir():  # The shards of a ModelParallelStrategy.
        from torch.distributed.checkpoint.state_dict_loader import load

        saved = {"state_dict": like}
        load(saved, checkpoint_id=checkpoint, no_dist=True)
        return saved
    with fsspec.open(checkpoint) as file:
        # Hyperparameters are often objects of the user's classes. They are not needed, and none of them is built.
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        file.seek(0)
        with torch.serialization.safe_globals([(_stand_in(name), name) for name in names]):
            return torch.load(file, map_location="cpu", weights_only=True)


def _stand_in(name: str) -> type:
    """A class that takes any arguments and state. torch lets a pickle fill only its own kinds of container."""
    module, _, attribute = name.rpartition(".")
    real = getattr(sys.modules.get(module), attribute, None)

    def new(cls: type, *_: Any) -> Any:
        for container, stand_in in ((dict, OrderedDict), (list, list)):
            if isinstance(real, type) and issubclass(real, container):
                return stand_in()
        return object.__new__(cls)

    return type("Unread", (), {"__new__": new, "__init__": lambda *_: None, "__setstate__": lambda *_: None})
