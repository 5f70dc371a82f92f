"""`compile=true`."""

from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_finetune.callbacks.target import target_model
from lightning_finetune.unpadding.compilation import warn_of_eager_training
from lightning_finetune.unpadding.installation import compiled_for_training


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
