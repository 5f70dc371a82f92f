"""Runs the exported file of a model folder on arrays."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_finetune.errors import ConfigError
from lightning_finetune.export.worker import load_forward
from lightning_finetune.extras import import_onnxruntime
from lightning_finetune.model_folder import FILE_OF_FORMAT


def open_model(folder: Path) -> Callable[..., np.ndarray]:
    forward = _load(folder)

    def call(*inputs: np.ndarray) -> np.ndarray:
        # The optimizing executor would compile again for each new length.
        with torch.no_grad(), torch.jit.optimized_execution(False):
            output = forward(*map(torch.from_numpy, inputs))
        return (output if isinstance(output, torch.Tensor) else output[0]).numpy()

    return call


def _load(folder: Path) -> Callable[..., Any]:
    path = next((folder / name for name in FILE_OF_FORMAT.values() if (folder / name).is_file()), None)
    if path is None:
        raise ConfigError(
            f"{folder} holds none of {', '.join(FILE_OF_FORMAT.values())}. Copy the run's whole model folder."
        )
    if path.suffix == ".onnx":
        import_onnxruntime(f"Running {path}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That TorchScript is deprecated is no news to this call's user.
            return load_forward(str(path))
    except Exception as error:  # Each runtime has error classes of its own.
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"{path} cannot be loaded: {cause}\nCopy it again from the run that made it.") from error
