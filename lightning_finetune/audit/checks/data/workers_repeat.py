"""Workers of a DataLoader that each start from a copy of one generator, or of one stream."""

import inspect
import multiprocessing
import random
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.audit.checks.loaders import RunningLoader, running_loaders
from lightning_finetune.audit.checks.row_log import RowLog, tensors_by_path

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_ROUNDS = 16
_LEAST_CHANGES = 4  # two sound workers may toss a few coins alike
_SECONDS = 60
_MOST_ITEMS = 100
_DEPTH = 6


class WorkersRepeat(Check):
    """Where workers may share a generator, two workers of our own read the same rows, which leaves the user's alone."""

    name = "workers-repeat"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._batches = 0
        self._at_start: dict[int, int] = {}
        self._stream_workers = 0
        self._rows = RowLog()

    def before_batch(self, batch: Any, stage: str) -> None:
        is_open = self._at_start or self._stream_workers or not self._batches
        if stage == "training" and is_open and len(self._rows) == self._batches:  # a batch may take several calls
            self._rows.add(batch)

    def after_batch(self) -> None:
        self._batches += 1
        if self._batches == 1 and len(multiprocessing.active_children()) > 1:
            self._at_start = {key: loader.batches_given for key, loader in running_loaders().items()}
        elif self._at_start:
            # That of the training is the one which has moved on.
            at_start, self._at_start = self._at_start, {}
            for key, loader in running_loaders().items():
                if loader.workers > 1 and loader.batches_given > at_start.get(key, loader.batches_given):
                    self._examine(loader)
        elif self._stream_workers and self._batches >= 2 * self._stream_workers:
            self._judge_stream()

    def _examine(self, loader: RunningLoader) -> None:
        if isinstance(loader.dataset, IterableDataset):
            self._stream_workers = loader.workers  # reading a stream might use it up
        elif _repeat_each_other(loader):
            self.warn(
                f"The {loader.workers} workers of the DataLoader draw the same random numbers, so the augmentation of "
                f"{type(loader.dataset).__name__} repeats itself.\nDraw from torch, random or numpy.random, which are "
                "seeded for each worker, or seed your generator with get_worker_info().seed in worker_init_fn."
            )

    def _judge_stream(self) -> None:
        workers, self._stream_workers = self._stream_workers, 0
        batches = self._rows.read()
        if batches and batches == [batches[0]] * workers + [batches[-1]] * workers and batches[0] != batches[-1]:
            self.warn(
                f"The {workers} workers of the DataLoader give the same batches, so each is trained on {workers} times "
                "in a row.\nGive each worker its own share or its own random seed, by get_worker_info()."
            )


def _repeat_each_other(loader: RunningLoader) -> bool:
    try:
        if not (_holds_a_generator((loader.dataset, loader.collate_fn), _DEPTH, set()) or _share_a_seed(loader)):
            return False
        keys = {"batch_sampler": [[0, 0]] * 2 * _ROUNDS} if loader.makes_batches else {"sampler": [0] * 2 * _ROUNDS}
        rounds = []
        for ours, theirs in _from_two_workers(loader, loader.collate_fn, **keys):
            if (seen := _contents(ours)) != _contents(theirs):
                return False
            rounds.append(seen)
    except Exception:  # the user's code, which need not have a row 0
        return False
    return sum(before != after for before, after in pairwise(rounds)) >= _LEAST_CHANGES


def _share_a_seed(loader: RunningLoader) -> bool:
    """Whether `worker_init_fn` undoes torch's seeding. This reads no row."""
    if loader.worker_init_fn is None:
        return False
    ((ours, theirs),) = _from_two_workers(loader, _draw, batch_sampler=[[], []])
    return bool(set(ours) & set(theirs))


def _draw(rows: Any) -> list[float]:
    return [random.random(), np.random.random(), torch.rand((), dtype=torch.float64).item()]


def _from_two_workers(loader: RunningLoader, collate_fn: Any, **keys: Any) -> Iterator[tuple[Any, Any]]:
    settings: dict[str, Any] = {"num_workers": 2, "worker_init_fn": loader.worker_init_fn, "timeout": _SECONDS}
    settings["multiprocessing_context"] = loader.start_method
    size = 1 if "batch_sampler" in keys else None
    batches = iter(
        DataLoader(loader.dataset, size, collate_fn=collate_fn, generator=torch.Generator(), **settings, **keys)
    )
    return zip(batches, batches, strict=True)


def _contents(batch: Any) -> list[bytes]:
    return [tensor.reshape(-1).view(torch.uint8).numpy().tobytes() for tensor in tensors_by_path([batch]).values()]


def _holds_a_generator(value: Any, depth: int, seen: set[int]) -> bool:
    if isinstance(value, _GENERATORS):
        return True
    if not depth or id(value) in seen or inspect.ismodule(value) or inspect.isclass(value):
        return False
    seen.add(id(value))
    return any(_holds_a_generator(part, depth - 1, seen) for part in _parts(value)[:_MOST_ITEMS])


def _parts(value: Any) -> list[Any]:
    """What it keeps, and the variables that its code can reach."""
    if inspect.isfunction(value):
        variables = inspect.getclosurevars(value)
        return [*variables.nonlocals.values(), *variables.globals.values()]
    if inspect.ismethod(value):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, list | tuple):
        return list(value[:_MOST_ITEMS])
    return [*getattr(value, "__dict__", {}).values(), *filter(inspect.isfunction, vars(type(value)).values())]
