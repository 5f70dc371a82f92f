"""Fine-tune a pretrained model with Lightning, and get a verified file for C++ and Java.

Names resolve on first use, so that importing the package does not load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from lightning_finetune.errors import ConfigError, DataError, ExportError, FineTuneError, FineTuneWarning, GradientError

if TYPE_CHECKING:
    from lightning_finetune.audit.collection import collect_gradients
    from lightning_finetune.audit.watch import watch
    from lightning_finetune.autograd.inference_tensors import clone_inference_tensors
    from lightning_finetune.autograd.parameters import gather_parameters
    from lightning_finetune.autograd.penalty import Penalty
    from lightning_finetune.callbacks.clone_inference_tensors import CloneInferenceTensors
    from lightning_finetune.callbacks.export import Export
    from lightning_finetune.callbacks.gradient_collector import GradientCollector
    from lightning_finetune.callbacks.regularize import Regularize
    from lightning_finetune.callbacks.unfreeze import Unfreeze
    from lightning_finetune.export.exporter import export_model
    from lightning_finetune.models.preprocessing import Preprocess
    from lightning_finetune.models.saved import load_model
    from lightning_finetune.module.finetune_module import FineTuneModule
    from lightning_finetune.prediction.predictor import Predictor
    from lightning_finetune.torchscript.loading import load_torchscript
    from lightning_finetune.unpadding import unpad

_HOME_OF_NAME = {
    "CloneInferenceTensors": "callbacks.clone_inference_tensors",
    "Export": "callbacks.export",
    "FineTuneModule": "module.finetune_module",
    "GradientCollector": "callbacks.gradient_collector",
    "Penalty": "autograd.penalty",
    "Predictor": "prediction.predictor",
    "Preprocess": "models.preprocessing",
    "Regularize": "callbacks.regularize",
    "Unfreeze": "callbacks.unfreeze",
    "clone_inference_tensors": "autograd.inference_tensors",
    "collect_gradients": "audit.collection",
    "export_model": "export.exporter",
    "gather_parameters": "autograd.parameters",
    "load_model": "models.saved",
    "load_torchscript": "torchscript.loading",
    "unpad": "unpadding",
    "watch": "audit.watch",
}

__all__ = [
    "CloneInferenceTensors",
    "ConfigError",
    "DataError",
    "Export",
    "ExportError",
    "FineTuneError",
    "FineTuneModule",
    "FineTuneWarning",
    "GradientCollector",
    "GradientError",
    "Penalty",
    "Predictor",
    "Preprocess",
    "Regularize",
    "Unfreeze",
    "clone_inference_tensors",
    "collect_gradients",
    "export_model",
    "gather_parameters",
    "load_model",
    "load_torchscript",
    "unpad",
    "watch",
]


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOME_OF_NAME[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
