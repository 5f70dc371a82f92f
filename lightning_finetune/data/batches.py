"""Which rows make up each batch, and the loaders that hand them to Lightning.

A batch depends on the seed and the position, never on the number of devices. It is a slice of flat arrays, which needs
no worker processes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from lightning.pytorch import Trainer

from lightning_finetune.data.windows import Windows, ranges

# Rows are sorted by length within this many steps: enough to cut most padding, and the order stays random.
_STEPS_PER_WINDOW = 50
# All windows of a passage are in memory at once, so this is how far a batch can go past its size.
_MOST_WINDOWS_OF_A_PASSAGE = 16


@dataclass(frozen=True)
class Share:
    """One process's rows of a batch, and the weight of each in the loss."""

    rows: np.ndarray
    weights: np.ndarray
    # Where some are windows of one text: the matrix that gives each of those the mean of their outputs.
    pooling: np.ndarray | None = None

    def filled_up(self, multiple: int) -> "Share":
        """With weightless copies of a row, so that the number of rows is one of few."""
        count, more = len(self.rows), -len(self.rows) % multiple
        pooling = None if self.pooling is None else np.pad(self.pooling, (0, more))
        return Share(self.rows[np.arange(count + more).clip(max=count - 1)], np.pad(self.weights, (0, more)), pooling)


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


class PassagePlan(TrainingPlan):
    """For rows in windows. A batch counts windows, so that its memory does not grow with the texts.

    A passage is a row's windows, or some of a very long row's. It has one loss, on their pooled outputs, and is never
    parted between batches or processes. Where every row is one window, the batches are those of a TrainingPlan.
    """

    def __init__(self, windows: Windows, *settings: Any) -> None:
        super().__init__(*settings)
        self._windows, self._step_size = windows, self.batch_size * self.accumulation
        counts = windows.counts[self.rows]
        parts = -(-counts // min(_MOST_WINDOWS_OF_A_PASSAGE, self._step_size))
        # From here on, each array has an item for each passage.
        self._rows, part = np.repeat(self.rows, parts), ranges(np.zeros_like(parts), parts)
        first, end = (np.repeat(counts, parts) * at // np.repeat(parts, parts) for at in (part, part + 1))
        self._starts, self._counts, self._opens_row = windows.starts[self._rows] + first, end - first, part == 0
        self._shares = np.add.reduceat(windows.shares[windows.of(self.rows)], np.cumsum(self._counts) - self._counts)
        self._weights = self.row_weights[self._rows] * self._shares
        sizes = np.maximum(self._counts, -(-windows.lengths[self._starts] // windows.usual_length))
        self._sizes = np.minimum(sizes, self._step_size)
        self._size = int(self._sizes.sum())
        self._batches_of_epoch: dict[int, list[np.ndarray]] = {}

    def __len__(self) -> int:
        return -(-self._size // self.batch_size)

    def batch(self, epoch: int, index: int) -> np.ndarray:
        passages = self._batches(epoch)[index]
        return self._rows[passages[self._opens_row[passages]]]

    def share(self, epoch: int, index: int, rank: int, world_size: int) -> Share:
        batches, start = self._batches(epoch), index - index % self.accumulation
        step = np.concatenate(batches[start : start + self.accumulation])
        passages = batches[index][rank::world_size]
        if len(passages) == 0:
            return Share(self._starts[step[:1]], np.zeros(1, dtype=np.float32))
        counts = self._counts[passages]
        examples, owners = ranges(self._starts[passages], counts), np.repeat(passages, counts)
        within = self._windows.shares[examples] / self._shares[owners]
        # A step of long texts has fewer rows than most, and each of them must not count the more for that.
        fullness = self._shares[step].sum() / self._sizes[step].sum() * self._size / len(self.rows)
        factor = world_size * self.accumulation * fullness / self._weights[step].sum()
        pooling = ((owners[:, None] == owners) * within).astype(np.float32) if counts.max() > 1 else None
        return Share(examples, (within * self._weights[owners] * factor).astype(np.float32), pooling)

    def _batches(self, epoch: int) -> list[np.ndarray]:
        """The passages are laid end to end, and each is in the batch where it ends. So no step is empty."""
        if epoch not in self._batches_of_epoch:
            random = np.random.default_rng([self.seed, epoch])
            order, places = random.permutation(len(self._sizes)), np.arange(len(self))
            if self.lengths is not None:
                steps, step_of = self._size // self._step_size, self._last_places(order) // self._step_size
                whole, rest = order[step_of < steps], order[step_of >= steps]
                keys = self.lengths[self._starts[whole]], step_of[: len(whole)] // _STEPS_PER_WINDOW
                order = np.concatenate([whole[np.lexsort(keys)], rest])
                shuffled = random.permutation(places[: steps * self.accumulation].reshape(-1, self.accumulation))
                places[: shuffled.size] = shuffled.ravel()
            bounds = np.searchsorted(self._last_places(order), np.arange(len(self) + 1) * self.batch_size)
            self._batches_of_epoch = {epoch: [order[bounds[at] : bounds[at + 1]] for at in places]}
        return self._batches_of_epoch[epoch]

    def _last_places(self, order: np.ndarray) -> np.ndarray:
        return np.cumsum(self._sizes[order]) - 1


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
