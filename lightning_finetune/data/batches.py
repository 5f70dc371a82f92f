"""Which rows make up each batch, and the loaders that hand them to Lightning.

A batch depends on the seed and the position, never on the number of devices. It is a slice of flat arrays, which needs
no worker processes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from lightning.pytorch import Trainer

# Rows are sorted by length within this many steps: enough to cut most padding, and the order stays random.
_STEPS_PER_WINDOW = 50


@dataclass(frozen=True)
class Share:
    """One process's rows of a batch, and the weight of each in the loss."""

    rows: np.ndarray
    weights: np.ndarray


def share_of(rows: np.ndarray, weights: np.ndarray, rank: int, world_size: int) -> Share:
    """A process with no row gets a weightless one, since all must take part in every collective call."""
    if rank >= len(rows):
        return Share(rows[:1], np.zeros(1, dtype=np.float32))
    return Share(rows[rank::world_size], weights[rank::world_size].astype(np.float32))


@dataclass
class TrainingPlan:
    """The batches of every epoch. An optimizer step takes `accumulation` of them."""

    rows: np.ndarray
    row_weights: np.ndarray
    batch_size: int
    accumulation: int
    seed: int
    lengths: np.ndarray | None = None
    _order_of_epoch: dict[int, np.ndarray] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return -(-len(self.rows) // self.batch_size)

    def batch(self, epoch: int, index: int) -> np.ndarray:
        return self._order(epoch)[index * self.batch_size : (index + 1) * self.batch_size]

    def share(self, epoch: int, index: int, rank: int, world_size: int) -> Share:
        """Weighted so that the mean over processes and accumulated batches is the weighted mean over the step."""
        step_size = self.batch_size * self.accumulation
        start = index // self.accumulation * step_size
        step_weight = self.row_weights[self._order(epoch)[start : start + step_size]].sum()
        rows = self.batch(epoch, index)
        return share_of(rows, self.row_weights[rows] * (world_size * self.accumulation / step_weight), rank, world_size)

    def _order(self, epoch: int) -> np.ndarray:
        if epoch not in self._order_of_epoch:
            random = np.random.default_rng([self.seed, epoch])
            order = random.permutation(self.rows)
            if self.lengths is not None:
                order = _grouped_by_length(order, self.lengths, self.batch_size * self.accumulation, random)
            self._order_of_epoch = {epoch: order}
        return self._order_of_epoch[epoch]


def _grouped_by_length(
    order: np.ndarray, lengths: np.ndarray, step_size: int, random: np.random.Generator
) -> np.ndarray:
    in_whole_steps = len(order) - len(order) % step_size
    whole, rest = order[:in_whole_steps], order[in_whole_steps:]
    window = np.arange(in_whole_steps) // (step_size * _STEPS_PER_WINDOW)
    steps = whole[np.lexsort((lengths[whole], window))].reshape(-1, step_size)
    return np.concatenate([random.permutation(steps).ravel(), rest])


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
