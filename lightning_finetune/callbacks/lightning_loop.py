"""A Trainer's run, as the checks of `audit/` see it."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_finetune.audit.loop import Schedule, averaged_weights
from lightning_finetune.audit.session import Session
from lightning_finetune.callbacks.distributed import first_of_ranks
from lightning_finetune.callbacks.packages import is_a
from lightning_finetune.callbacks.target import name_prefix
from lightning_finetune.errors import GradientError


class LightningLoop:
    is_lightning, is_compiled = True, False

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.model: nn.Module = trainer.lightning_module
        self.prefix = name_prefix(self.model)
        self.rank, self.world_size = trainer.global_rank, trainer.world_size

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._trainer.optimizers

    @property
    def step(self) -> int:
        return self._trainer.global_step

    @property
    def epoch(self) -> int:
        return self._trainer.current_epoch

    @property
    def is_manual(self) -> bool:
        return not self.model.automatic_optimization

    def schedule_of(self, optimizer: Optimizer) -> Schedule | None:
        for config in self._trainer.lr_scheduler_configs:
            if config.scheduler.optimizer is optimizer:
                return Schedule(config.scheduler, config.interval, config.monitor if config.reduce_on_plateau else None)
        return None

    def how_to_allow(self, ignore: str) -> str:
        return f"allow it: GradientCollector({ignore})"

    def replicated_weights(self) -> list[Tensor]:
        strategy, wrapper = self._trainer.strategy, self._trainer.strategy.model
        # Post-local SGD lets the replicas drift on purpose. Lightning has no public way to ask.
        if getattr(strategy, "_model_averaging_period", None) is not None:
            return []
        if isinstance(wrapper, DistributedDataParallel):
            return averaged_weights(wrapper)
        return list(self.model.parameters()) if is_a(strategy, "ModelParallelStrategy") else []


def checked_training_step(session: Session, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
    with session.training_batch(batch):
        output = step(batch, *args)
        # The backward pass gets another tensor, which Lightning computes where nothing watches.
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not session.loop.is_manual and isinstance(loss, Tensor):
            session.cuts.note_loss(loss)
    return output


def checked_evaluation_step(session: Session, stage: str, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
    with session.explaining(), session.evaluation_batch(stage, batch):
        return step(batch, *args)


def end_training(trainer: Trainer, session: Session) -> None:
    """Judge what is still open. Every process must call this."""
    session.tell("after_training")
    if fault := first_of_ranks(trainer, session.reporter.weigh(session.cuts.last_fault())):
        raise GradientError(fault)
