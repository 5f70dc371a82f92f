"""Loaders whose workers decode the next batches while the model is busy with this one."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from lightning_finetune.data.batches import EvaluationLoader, Share, TrainingLoader, batches_begun, share_of
from lightning_finetune.data.image.decoding import workers

# All that is held in memory beside the batch in use.
_BATCHES_AHEAD = 2


def decoded_ahead(
    groups: Iterable[np.ndarray], pixels: Callable[[int], np.ndarray]
) -> Generator[np.ndarray, None, None]:
    """The pixels of each group of rows."""
    with workers() as pool:
        begun = ([pool.submit(pixels, row) for row in rows.tolist()] for rows in groups)
        pending = deque(islice(begun, _BATCHES_AHEAD))
        while pending:
            pending.extend(islice(begun, 1))
            yield np.stack([each.result() for each in pending.popleft()])


@dataclass
class TrainingPictures(TrainingLoader):
    # From an epoch and a row.
    pixels: Callable[[int, int], np.ndarray]
    join: Callable[[Share, np.ndarray], Any]

    def __iter__(self) -> Iterator[Any]:
        trainer = self.trainer
        while (first := batches_begun(trainer)) < len(self.plan):
            epoch, indexes = trainer.current_epoch, range(first, len(self.plan))
            share = partial(self.plan.share, epoch, rank=trainer.global_rank, world_size=trainer.world_size)
            with closing(
                decoded_ahead((each.rows for each in map(share, indexes)), partial(self.pixels, epoch))
            ) as ahead:
                for index in indexes:
                    # The Trainer has the say, as when it has restored its position after making this iterator.
                    if (trainer.current_epoch, batches_begun(trainer)) != (epoch, index):
                        break
                    yield self.join(share(index), next(ahead))


@dataclass
class EvaluationPictures(EvaluationLoader):
    pixels: Callable[[int], np.ndarray]
    join: Callable[[Share, np.ndarray], Any]

    def __iter__(self) -> Iterator[Any]:
        batches = np.split(self.rows, range(self.batch_size, len(self.rows), self.batch_size))[: len(self)]
        shares = [
            share_of(rows, np.ones(len(rows)), self.trainer.global_rank, self.trainer.world_size) for rows in batches
        ]
        yield from map(self.join, shares, decoded_ahead((share.rows for share in shares), self.pixels))
