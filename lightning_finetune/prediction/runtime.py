"""Runs an exported file on arrays. Each format imports its own runtime, and no other."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from lightning_finetune.errors import ConfigError, FineTuneError
from lightning_finetune.extras import import_onnxruntime
from lightning_finetune.model_folder import COPY_AGAIN, FILE_OF_FORMAT

Forward = Callable[..., np.ndarray]


def wanted_threads() -> int | None:
    """torch follows this variable, and ONNX Runtime by itself does not."""
    value = os.environ.get("OMP_NUM_THREADS", "")
    return int(value) if value.isdecimal() and int(value) else None


def open_file(path: Path, onnx_threads: int | None = None) -> Forward:
    """`path` has one of the names in FILE_OF_FORMAT."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That TorchScript is deprecated is no news to this call's user.
            if path.name == FILE_OF_FORMAT["onnx_int8"]:
                return _row_by_row(_onnx_forward(path, onnx_threads))
            return _onnx_forward(path, onnx_threads) if path.suffix == ".onnx" else _torch_forward(path)
    except FineTuneError:
        raise
    except Exception as error:  # Each runtime has error classes of its own.
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"{path} cannot be loaded: {cause}\n{COPY_AGAIN}") from error


def _onnx_forward(path: Path, threads: int | None) -> Forward:
    onnxruntime = import_onnxruntime(f"Running {path}")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # It would also print each error that it raises.
    options.intra_op_num_threads = threads or wanted_threads() or 0  # With 0 it takes all cores.
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    names = [slot.name for slot in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


def _row_by_row(forward: Forward) -> Forward:
    """An int8 file scales each layer's values by the largest in the call, so rows of one call would sway each other."""

    def call(*inputs: np.ndarray) -> np.ndarray:
        return np.concatenate([forward(*(each[at : at + 1] for each in inputs)) for at in range(len(inputs[0]))])

    return call


def _torch_forward(path: Path) -> Forward:
    import torch

    from lightning_finetune.export.routes.runtime import load_forward

    forward = _transformers_forward(path) if path.is_dir() else load_forward(str(path))

    def call(*inputs: np.ndarray) -> np.ndarray:
        # The optimizing executor would compile again for each new length.
        with torch.no_grad(), torch.jit.optimized_execution(False):
            output = forward(*map(torch.from_numpy, inputs))
        return (output if isinstance(output, torch.Tensor) else output[0]).numpy()

    return call


def _transformers_forward(folder: Path) -> Callable[..., Any]:
    from lightning_finetune.data.text.hub import load_pretrained
    from lightning_finetune.models.classifiers import auto_class, has_token_head

    kind = auto_class(has_token_head(load_pretrained("AutoConfig", str(folder))))
    network = load_pretrained(kind, str(folder), use_kernels=False)
    names = ("input_ids", "attention_mask", "token_type_ids")
    return lambda *inputs: network(**dict(zip(names, inputs, strict=False))).logits
