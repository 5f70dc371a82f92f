"""The formats that the Export callback writes from the model in memory: torchscript, onnx and pt2."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_finetune.callbacks.export import Export
from lightning_finetune.data.task import TaskData
from lightning_finetune.errors import ConfigError, ExportError
from lightning_finetune.export.model.copying import copy_model
from lightning_finetune.export.routes.to_onnx import require_onnx_size
from lightning_finetune.introspect.signatures import is_scripted, positional_names
from lightning_finetune.models.adapters import has_adapters, merge_adapters
from lightning_finetune.models.heads import as_served, calibrate_head, linear_head
from lightning_finetune.report.result import Failed, Verified
from lightning_finetune.run.formats.one_token import cut_to_one_token, layers_for_one_token
from lightning_finetune.run.task_module import TaskModule
from lightning_finetune.tasks.calibration import NO_CALIBRATION


class RunExport(Export):
    """Merges LoRA adapters, and keeps a failure for the end, so that the run still reports its weights."""

    error: ExportError | None = None
    output_scale = (1.0, 0.0)
    calibration = NO_CALIBRATION
    longest_row: tuple[torch.Tensor, ...] = ()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The example is known, so the trial needs no step. It comes before earlier results are cleared."""
        if trainer.ckpt_path is None:
            self._try_early(trainer, pl_module, batch=None)
        self._is_tried = True

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The job calls `write` later, when the scores are safe."""

    def write(self, trainer: Trainer, pl_module: TaskModule) -> None:
        """Every process must call it."""
        self.calibration = pl_module.calibration
        try:
            super().on_fit_end(trainer, pl_module)
        except ExportError as error:
            self.error = error

    def entry(self) -> Verified | Failed:
        if (report := self.report) is None:
            return Failed(str(self.error or "The run ended before this file was complete. Go on with resume=true."))
        return Verified(report.route, report.max_difference, list(report.varied), list(report.not_varied))

    def _prepared(self, model: nn.Module) -> nn.Module:
        if has_adapters(model):
            model = merge_adapters(copy_model(model))
        layers = layers_for_one_token(model, self.longest_row)
        if layers or (self.calibration != NO_CALIBRATION and linear_head(model) is not None):
            # Of the weights only the head's change, and it gets new tensors.
            model = copy_model(model, lambda part: part is not model and not _is_inference(part))
        if layers:
            cut_to_one_token(model, layers)
        return as_served(model, self.output_scale, calibrate_head(model, self.calibration))

    def _why_stopped(self) -> str:
        return "The run stopped before its first step. To train all the same, leave this format out of export.formats."


def _is_inference(part: Any) -> bool:
    return isinstance(part, torch.Tensor) and part.is_inference()


def require_pt2(model: nn.Module, data: TaskData) -> None:
    if any(map(is_scripted, model.modules())):
        raise ConfigError(
            "torch.export cannot read a TorchScript archive. Keep export.formats to torchscript and onnx."
        )


def require_onnx(model: nn.Module, data: TaskData) -> None:
    try:
        require_onnx_size(model)
    except ExportError as error:
        raise ConfigError(f"export.formats has onnx. {error}") from None


def export_to(path: Path, model: nn.Module, data: TaskData) -> RunExport:
    """Traced on two middling rows, and checked on real ones too: the shortest, the longest, and a mix."""
    example, *checks = (_by_name(model, each) for each in (_inputs_at(data, 0.4, 0.2), *check_inputs(data)))
    export = RunExport(path, example, check_inputs=checks, dynamic_axes=getattr(model, "dynamic_axes", None))
    export.output_scale, export.longest_row = data.learning_task.output_scale, _inputs_at(data, 1)
    return export


def _by_name(model: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Any:
    """So the file's inputs have the model's names, even where `as_served` wraps it."""
    names = positional_names(model)
    return dict(zip(names, inputs, strict=False)) if len(names) >= len(inputs) else inputs


def check_inputs(data: TaskData) -> list[tuple[torch.Tensor, ...]]:
    return [_inputs_at(data, 0), _inputs_at(data, 1), _inputs_at(data, 0.6, 0.1, 0.9, 0.3, 0.75)]


def _inputs_at(data: TaskData, *quantiles: float) -> tuple[torch.Tensor, ...]:
    """Of the training rows, from the shortest to the longest."""
    rows = data.row_layout.examples_of(data.splits["train"])
    if data.lengths is not None:
        rows = rows[np.argsort(data.lengths[rows], kind="stable")]
    if data.is_scored_unpadded:
        quantiles = quantiles[:1] * len(quantiles)
    return data.inputs(rows[[round(quantile * (len(rows) - 1)) for quantile in quantiles]])
