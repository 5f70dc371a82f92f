"""The loaders that Lightning iterates over. They slice flat arrays, which needs no worker processes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from lightning.pytorch import Trainer

from lightning_finetune.data.plan import Share, TrainingPlan, share_of


def batches_begun(trainer: Trainer) -> int:
    """How many batches of this epoch Lightning has begun. No public property has it right after a resume."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


@dataclass
class TrainingLoader:
    """Asks the Trainer where it stands before each batch, so a resumed run goes on with the right rows."""

    plan: TrainingPlan
    make_batch: Callable[[Share], Any]
    trainer: Trainer

    def __len__(self) -> int:
        return len(self.plan)

    def __iter__(self) -> Iterator[Any]:
        trainer = self.trainer
        while (index := batches_begun(trainer)) < len(self.plan):
            yield self.make_batch(
                self.plan.share(trainer.current_epoch, index, trainer.global_rank, trainer.world_size)
            )

    # Lightning takes these two as the sign that a loader can resume within an epoch.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


@dataclass
class EvaluationLoader:
    """Every row once over all processes. DistributedSampler would repeat some to even out the shares."""

    rows: np.ndarray
    batch_size: int
    make_batch: Callable[[Share], Any]
    trainer: Trainer

    def __len__(self) -> int:
        return -(-len(self.rows) // self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self.rows), self.batch_size):
            rows = self.rows[start : start + self.batch_size]
            yield self.make_batch(share_of(rows, np.ones(len(rows)), self.trainer.global_rank, self.trainer.world_size))
