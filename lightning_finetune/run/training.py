"""Puts a run's module, callbacks and Trainer together from its settings."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, ProgressBar
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn

from lightning_finetune.autograd.parameters import matching_names
from lightning_finetune.autograd.penalty import Penalty
from lightning_finetune.callbacks.clone_inference_tensors import CloneInferenceTensors
from lightning_finetune.callbacks.gradient_collector import GradientCollector
from lightning_finetune.callbacks.regularize import Regularize
from lightning_finetune.callbacks.target import target_model
from lightning_finetune.callbacks.unfreeze import Unfreeze
from lightning_finetune.config_keys import ConfigSection
from lightning_finetune.data.task import TaskData
from lightning_finetune.errors import ConfigError
from lightning_finetune.run.checkpoints.saving import AtomicCheckpointIO, BestWeights, LastCheckpoint
from lightning_finetune.run.formats import exports_of
from lightning_finetune.run.formats.traced import RunExport
from lightning_finetune.run.instantiate import build
from lightning_finetune.run.loggers import logger_of
from lightning_finetune.run.machine import ranks
from lightning_finetune.run.machine.devices import Hardware
from lightning_finetune.run.output import OutputFolder
from lightning_finetune.run.progress import History, Progress, StopEarly, require_monitors
from lightning_finetune.run.settings import OptimizerSettings, Settings
from lightning_finetune.run.task_module import TaskModule
from lightning_finetune.unpadding import is_unpadded
from lightning_finetune.unpadding.compilation import warn_of_eager_training
from lightning_finetune.unpadding.installation import compiled_for_training

# With no length given, a small file is gone through several times, since a few steps teach a model nothing.
_MOST_EPOCHS = 10
_HEAD = "head.*"
# With these, a run is a short trial or relies on validation rows. So it has no folds, unless it began without them.
_NOT_FOR_FOLDS = (
    "max_steps",
    "max_time",
    "val_check_interval",
    "check_val_every_n_epoch",
    "limit_train_batches",
    "limit_val_batches",
)


@dataclass(frozen=True)
class Training:
    trainer: Trainer
    module: TaskModule
    data: TaskData
    folder: OutputFolder
    precision: str
    # As planned.
    epochs: int
    history: History
    best: BestWeights
    stopper: StopEarly
    collector: GradientCollector
    cloner: CloneInferenceTensors
    exports: dict[str, RunExport]


def assemble(
    settings: Settings,
    hardware: Hardware,
    precision: str,
    data: TaskData,
    model: nn.Module,
    folder: OutputFolder,
    record: dict[str, Any],
) -> Training:
    options = dict(settings.trainer)
    plan = data.plan_training(options["accumulate_grad_batches"], group_by_length=not is_unpadded(model))
    batches = _batches_per_epoch(options, len(plan))
    options["max_epochs"], steps = _length(options, batches, data.steps_that_suffice())
    _require_patterns(settings, model)
    if len(data.splits["validation"]) == 0:
        options["limit_val_batches"] = 0

    collector, cloner = _collector(), CloneInferenceTensors()
    history = History(plan, collector)
    best = BestWeights(folder, chooses=_validation_chooses(options, data))
    exports = exports_of(settings.formats, model, data, folder)
    validations = _count_validations(options, batches, steps)
    stopper = StopEarly(settings.stopping, data.learning_task, history, steps)
    stopper.require_validations(validations)
    chosen = _chosen_callbacks(settings, folder, validated=data.score_names if validations else ())
    callbacks = [SeedEachBatch(settings.seed), cloner, collector, *chosen, history, best, stopper]
    if settings.compile:
        callbacks.append(CompileTraining())
    has_own_bar = any(isinstance(callback, ProgressBar) for callback in chosen)
    if options.pop("enable_progress_bar", True) and not has_own_bar and ranks.is_first():
        callbacks.append(Progress(history, steps))
    # Earlier results go only when the weights are about to change, so a run that fails to start costs nothing.
    clear = partial(folder.clear, keep_checkpoints=settings.resume)
    callbacks.append(LambdaCallback(on_train_start=lambda *_: ranks.on_first(clear)))
    callbacks.append(LambdaCallback(on_train_start=best.keep_the_start))
    callbacks += [LastCheckpoint(folder, settings.checkpoint, record), *exports.values()]

    options = {
        "num_sanity_val_steps": 0,
        "log_every_n_steps": min(10, batches),
        "enable_model_summary": False,
        **options,
        **_placement(hardware),
        "precision": precision,
        "logger": ranks.on_all(lambda: logger_of(settings.logger, folder.root, dry_run=settings.dry_run)) or False,
        "callbacks": callbacks,
        "default_root_dir": folder.root,
        "enable_progress_bar": has_own_bar,
        "use_distributed_sampler": False,
    }
    try:
        trainer = Trainer(**options)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise ConfigError(f"Lightning's Trainer refuses the trainer.* settings: {error}") from error
    module = TaskModule(model, data, **_optimization(settings.optimizer, steps))
    epochs = math.ceil(steps / math.ceil(batches / options["accumulate_grad_batches"]))
    return Training(
        trainer, module, data, folder, precision, epochs, history, best, stopper, collector, cloner, exports
    )


def assemble_fold(
    settings: Settings,
    hardware: Hardware,
    whole: Training,
    data: TaskData,
    model: nn.Module,
    observer: Callback,
    title: str,
) -> tuple[Trainer, TaskModule]:
    """It trains as far as the whole run has, validates before and after its epochs, and writes nothing.

    The user's own callbacks are left out, since they would write their files, or stop the run, once more.
    """
    accumulation = settings.trainer["accumulate_grad_batches"]
    plan = data.plan_training(accumulation, group_by_length=not is_unpadded(model))
    steps, planned = (whole.epochs * math.ceil(len(each) / accumulation) for each in (plan, whole.data.plan))
    collector, taken = _collector(), math.ceil(steps * whole.trainer.global_step / planned)
    history = History(plan, collector)
    callbacks = [
        SeedEachBatch(settings.seed),
        CloneInferenceTensors(),
        collector,
        *_recipe(settings),
        history,
        observer,
    ]
    if settings.trainer.get("enable_progress_bar", True) and ranks.is_first():
        callbacks.append(Progress(history, steps, title))
    options = {
        **{key: value for key, value in settings.trainer.items() if key not in _NOT_FOR_FOLDS},
        **_placement(hardware),
        **dict.fromkeys(["enable_model_summary", "enable_progress_bar", "enable_checkpointing", "logger"], False),
        "max_epochs": whole.epochs,
        "max_steps": taken if taken < steps else -1,
        "check_val_every_n_epoch": whole.epochs,
        "num_sanity_val_steps": -1,
        "precision": whole.precision,
        "callbacks": callbacks,
        "default_root_dir": whole.folder.root,
        "use_distributed_sampler": False,
    }
    return Trainer(**options), TaskModule(model, data, **_optimization(settings.optimizer, steps))


def _collector() -> GradientCollector:
    """The split has kept copies of rows apart, and knows them better than their encoding shows."""
    return GradientCollector(skip=["validation-leak"])


def allows_folds(settings: Settings) -> bool:
    is_limited = any(settings.trainer.get(key) not in (None, -1) for key in _NOT_FOR_FOLDS)
    is_monitored = any(isinstance(each, Mapping) and each.get("monitor") for each in settings.callbacks.values())
    return not (is_limited or is_monitored) and settings.stopping.patience is None


def _validation_chooses(options: ConfigSection, data: TaskData) -> bool:
    return data.has_rows_to_choose_on() and not data.folds and options.get("limit_val_batches") != 0


def _count_validations(options: ConfigSection, batches: int, steps: int) -> int:
    """At most."""
    if options.get("limit_val_batches") == 0:
        return 0
    every = options.get("val_check_interval") or 1.0
    if not isinstance(every, int | float):  # It is a time.
        return steps
    batches_apart = every if isinstance(every, int) else max(1, int(every * batches))
    epochs = steps / math.ceil(batches / options["accumulate_grad_batches"])
    return math.ceil(epochs * batches / batches_apart)


def _batches_per_epoch(options: ConfigSection, batches: int) -> int:
    limit, interval = options.get("limit_train_batches"), options.get("val_check_interval")
    if isinstance(limit, int | float):
        batches = min(batches, limit if isinstance(limit, int) else int(batches * limit))
    if batches < 1:
        raise ConfigError(f"trainer.limit_train_batches={limit} leaves no batch to train on. Raise it.")
    if type(interval) is int and interval > batches and options.get("check_val_every_n_epoch", 1) is not None:
        raise ConfigError(f"trainer.val_check_interval is {interval}, but an epoch has only {batches} batches.")
    return batches


def _length(options: ConfigSection, batches: int, enough_steps: int) -> tuple[int, int]:
    """The Trainer's max_epochs, and the optimizer steps of the whole run."""
    per_epoch, epochs = math.ceil(batches / options["accumulate_grad_batches"]), options["max_epochs"]
    if epochs is None:
        epochs = min(math.ceil(enough_steps / per_epoch), _MOST_EPOCHS) if options["max_steps"] == -1 else -1
    return epochs, min(limit for limit in (epochs * per_epoch, options["max_steps"]) if limit > 0)


def _require_patterns(settings: Settings, model: nn.Module) -> None:
    """The callbacks check these too, but a dry run never starts them."""
    for section, entries in (("regularize", settings.regularize), ("unfreeze", settings.unfreeze)):
        for name, entry in entries.items():
            matching_names(model, entry.pattern, f"{section}.{name}.pattern")
    if settings.optimizer.head_lr_factor != 1:
        matching_names(model, _HEAD, "optimizer.head_lr_factor")


def _optimization(settings: OptimizerSettings, steps: int) -> dict[str, Any]:
    warmup_steps = round(settings.warmup * steps)

    def rate_factor(step: int) -> float:
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        return max(0, steps - step) / max(1, steps - warmup_steps)

    factor = settings.head_lr_factor
    return {
        "optimizer": partial(torch.optim.AdamW, lr=settings.lr, weight_decay=settings.weight_decay, fused=True),
        "scheduler": partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=rate_factor),
        "learning_rates": None if factor == 1 else {_HEAD: settings.lr * factor},
    }


def _recipe(settings: Settings) -> list[Callback]:
    callbacks: list[Callback] = []
    if epochs := {entry.pattern: entry.epoch for entry in settings.unfreeze.values()}:
        callbacks.append(Unfreeze(epochs))
    if entries := settings.regularize.values():
        callbacks.append(Regularize({entry.pattern: Penalty(l1=entry.l1, l2=entry.l2) for entry in entries}))
    return callbacks


def _chosen_callbacks(settings: Settings, folder: OutputFolder, validated: Sequence[str]) -> list[Callback]:
    named = {name: build(f"callbacks.{name}", section) for name, section in settings.callbacks.items()}
    require_monitors(named, validated)
    for name, callback in named.items():
        if isinstance(callback, ModelCheckpoint):
            _keep_apart(name, callback, folder.last_checkpoint.parent.resolve())
    return [*_recipe(settings), *named.values()]


def _keep_apart(name: str, callback: ModelCheckpoint, ours: Path) -> None:
    """In the run's own folder of checkpoints, it could replace or delete last.ckpt and best.ckpt."""
    if callback.dirpath is None:
        callback.dirpath = str(ours / name)
    if Path(callback.dirpath) == ours:
        raise ConfigError(f"callbacks.{name}.dirpath is the run's own {ours}. Leave it out, or name another folder.")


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


class SeedEachBatch(Callback):
    """Makes dropout a function of the position in the run, so that a checkpoint needs no random state."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        position = [self._seed, trainer.current_epoch, batch_idx, trainer.global_rank]
        seed = int(np.random.SeedSequence(position).generate_state(1)[0])
        if pl_module.device.type == "cpu":
            # torch.manual_seed would also queue a call for every kind of device, at a cost that small steps feel.
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)


class CompileTraining(Callback):
    """The model is compiled only while it trains, so validation, checkpoints and the export see the plain one."""

    def __init__(self) -> None:
        self._compiled = ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(trainer.strategy, ModelParallelStrategy):
            warn_of_eager_training("fsdp2 gathers each layer's weights in Python")
            return
        self._compiled.enter_context(compiled_for_training(target_model(pl_module), replay=_replays(trainer)))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if _replays(trainer):
            # This frees the outputs of all earlier calls, so it must not come between two calls of a step.
            torch.compiler.cudagraph_mark_step_begin()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._compiled.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._compiled.close()


def _replays(trainer: Trainer) -> bool:
    return trainer.strategy.root_device.type == "cuda" and trainer.accumulate_grad_batches == 1
