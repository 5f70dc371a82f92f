"""Puts a run's module, callbacks and Trainer together from its settings."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn

from lightning_finetune.app import ranks
from lightning_finetune.app.checkpoints import AtomicCheckpointIO, BestWeights, LastCheckpoint
from lightning_finetune.app.classifier import Classifier
from lightning_finetune.app.components import factory
from lightning_finetune.app.hardware import Hardware
from lightning_finetune.app.output import OutputFolder, writing
from lightning_finetune.app.progress import History, Progress, SeedEachBatch
from lightning_finetune.app.settings import FILE_OF_FORMAT, Settings
from lightning_finetune.autograd.penalty import Penalty
from lightning_finetune.callbacks.clone_inference_tensors import CloneInferenceTensors
from lightning_finetune.callbacks.export import Export
from lightning_finetune.callbacks.gradient_collector import GradientCollector
from lightning_finetune.callbacks.regularize import Regularize
from lightning_finetune.callbacks.unfreeze import Unfreeze
from lightning_finetune.data.task import TaskData
from lightning_finetune.errors import ConfigError, ExportError, FineTuneError
from lightning_finetune.extras import import_extra
from lightning_finetune.unpadding import is_unpadded

# With no length given, a small file is gone through several times, since a few steps teach a model nothing.
_ENOUGH_STEPS = 100
_MOST_EPOCHS = 10


class RunExport(Export):
    """Keeps a failure for the end, so that the run still scores and reports the trained weights."""

    error: FineTuneError | None = None

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        try:
            with writing(self.path):
                super().on_fit_end(trainer, pl_module)
        except ExportError as error:
            self.error = error


@dataclass
class Training:
    trainer: Trainer
    module: Classifier
    history: History
    best: BestWeights
    collector: GradientCollector
    cloner: CloneInferenceTensors
    exports: dict[str, RunExport]


def assemble(
    settings: Settings,
    hardware: Hardware,
    data: TaskData,
    model: nn.Module,
    folder: OutputFolder,
    record: dict[str, Any],
) -> Training:
    options = dict(settings["trainer"])
    plan = data.plan_training(options["accumulate_grad_batches"], group_by_length=not is_unpadded(model))
    if options["max_epochs"] is None:
        enough = min(math.ceil(_ENOUGH_STEPS / plan.steps_per_epoch), _MOST_EPOCHS)
        options["max_epochs"] = enough if options["max_steps"] == -1 else -1
    steps = min(limit for limit in (options["max_epochs"] * plan.steps_per_epoch, options["max_steps"]) if limit > 0)

    collector, cloner = GradientCollector(), CloneInferenceTensors()
    history, best = History(plan, collector), BestWeights(folder, data.score_names[0])
    exports = {name: _export(data, folder, name) for name in settings["export"]["formats"]}
    callbacks = [SeedEachBatch(settings["seed"]), cloner, collector, *_chosen_callbacks(settings), history, best]
    if options.pop("enable_progress_bar", True) and ranks.is_first():
        callbacks.append(Progress(history, steps))
    if settings["overwrite"]:
        # As late as can be, so that a run that fails to start costs nothing.
        callbacks.append(LambdaCallback(on_train_start=lambda *_: ranks.on_first(folder.clear)))
    callbacks += [LastCheckpoint(folder, settings["checkpoint"]["every_n_steps"], record), *exports.values()]

    options = {
        "num_sanity_val_steps": 0,
        "log_every_n_steps": min(10, len(plan)),
        "enable_model_summary": False,
        **options,
        **_placement(hardware),
        "precision": record["settings"]["precision"],
        "logger": _logger(settings["logger"], folder),
        "callbacks": callbacks,
        "default_root_dir": folder.root,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "use_distributed_sampler": False,
    }
    try:
        trainer = Trainer(**options)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise ConfigError(f"Lightning's Trainer refuses the trainer.* settings: {error}") from error
    module = Classifier(model, data, **_optimization(settings["optimizer"], steps))
    return Training(trainer, module, history, best, collector, cloner, exports)


def _optimization(settings: Settings, steps: int) -> dict[str, Any]:
    warmup_steps = round(settings["warmup"] * steps)

    def rate_factor(step: int) -> float:
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        return max(0, steps - step) / max(1, steps - warmup_steps)

    factor = settings["head_lr_factor"]
    return {
        "optimizer": partial(torch.optim.AdamW, lr=settings["lr"], weight_decay=settings["weight_decay"], fused=True),
        "scheduler": partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=rate_factor),
        "learning_rates": None if factor == 1 else {"head.*": settings["lr"] * factor},
    }


def _chosen_callbacks(settings: Settings) -> list[Callback]:
    callbacks: list[Callback] = []
    if epochs := {entry["pattern"]: entry["epoch"] for entry in settings["unfreeze"].values()}:
        callbacks.append(Unfreeze(epochs))
    if entries := settings["regularize"].values():
        callbacks.append(Regularize({e["pattern"]: Penalty(l1=e.get("l1", 0), l2=e.get("l2", 0)) for e in entries}))
    return callbacks + [factory(f"callbacks.{name}", section)() for name, section in settings["callbacks"].items()]


def _export(data: TaskData, folder: OutputFolder, format_name: str) -> RunExport:
    """Traced on two middling rows, and checked on real ones too: the shortest, the longest, and a mix."""
    rows = data.splits["train"]
    if data.lengths is not None:
        rows = rows[np.argsort(data.lengths[rows], kind="stable")]

    def inputs_at(*quantiles: float) -> tuple[torch.Tensor, ...]:
        return data.inputs(rows[[round(quantile * (len(rows) - 1)) for quantile in quantiles]])

    checks = [inputs_at(0), inputs_at(1), inputs_at(0.6, 0.1, 0.9, 0.3, 0.75)]
    return RunExport(folder.model / FILE_OF_FORMAT[format_name], inputs_at(0.4, 0.2), check_inputs=checks)


def _placement(hardware: Hardware) -> dict[str, Any]:
    strategies: dict[str, Callable[[], Any]] = {
        "auto": lambda: "auto",
        "ddp": DDPStrategy,
        "fsdp2": partial(
            ModelParallelStrategy,
            data_parallel_size=len(hardware.devices) * hardware.nodes,
            tensor_parallel_size=1,
            save_distributed_checkpoint=False,
        ),
    }
    # Naming the environment keeps Lightning from taking a cluster's variables for ours.
    environment = TorchElasticEnvironment() if hardware.is_distributed else LightningEnvironment()
    return {
        "accelerator": hardware.accelerator,
        "devices": hardware.devices if hardware.accelerator == "cuda" else len(hardware.devices),
        "num_nodes": hardware.nodes,
        "strategy": strategies[hardware.strategy](),
        "plugins": [environment, AtomicCheckpointIO()],
    }


def _logger(section: Settings, folder: OutputFolder) -> Any:
    return (
        section["_target_"] is not None
        and factory("logger", {"save_dir": str(folder.root), "name": "logs", **section})()
    )


def require_extras(settings: Settings) -> None:
    """What only the end of the run needs must be there before it trains."""
    import_extra("sklearn", "text", "Scoring a model")
    if "onnx" in settings["export"]["formats"]:
        for module in ("onnx", "onnxscript", "onnxruntime"):
            import_extra(module, "onnx", "export.formats=[onnx]")
    if str(settings["logger"]["_target_"]).endswith("TensorBoardLogger"):
        import_extra("tensorboard", "tensorboard", "logger=tensorboard")
