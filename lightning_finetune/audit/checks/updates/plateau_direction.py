"""A plateau scheduler that takes progress for a plateau, because its mode is the wrong one."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from itertools import pairwise
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.autograd.watching import unwatched

_LEAST_VALUES = 4
_MOST_VALUES = 12
_LEAST_RISE = 0.01
_LEAST_FALL = 0.15  # a score such as F1 may sink a little from the start
_LOSSES = frozenset({"loss", "error", "mse", "rmse", "mae", "perplexity", "wer", "cer"})
_SCORES = frozenset({"acc", "accuracy", "f1", "auc", "auroc", "iou", "miou", "precision", "recall", "bleu"})
_STAGES = frozenset({"val", "valid", "validation", "dev", "eval", "test", "train", "epoch", "score", "macro", "mean"})
_ROW_COUNTS = np.arange(1, 20_001)
_ROUNDING = 3e-7  # of a mean in float32
_LOCK = threading.Lock()
_listeners: list[Callable[[ReduceLROnPlateau, Any], None]] = []
_patch = ExitStack()


class PlateauDirection(Check):
    """A loss that rises from the start is overfitting. So it must also be clear what kind of number is watched."""

    name = "plateau-direction"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._values: WeakKeyDictionary[ReduceLROnPlateau, list[float]] = WeakKeyDictionary()

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Sessions may end in any order, so they share one patch."""
        with _LOCK:
            if not _listeners:
                _patch.enter_context(_telling_listeners())
            _listeners.append(self._note)
        try:
            yield
        finally:
            with _LOCK:
                _listeners.remove(self._note)
                if not _listeners:
                    _patch.close()

    def _note(self, scheduler: ReduceLROnPlateau, metrics: Any) -> None:
        values = self._values.setdefault(scheduler, [])
        is_from_the_start = scheduler.last_epoch == len(values) + 1  # late in a run, any number may drift
        if len(values) == _MOST_VALUES or not is_from_the_start:
            return
        values.append(float(metrics.detach() if isinstance(metrics, Tensor) else metrics))
        schedule = self.loop.schedule_of(scheduler.optimizer)
        monitor = schedule.monitor if schedule and not self.loop.is_manual else None
        if min(values) >= 0 and (what := _misread(values, scheduler.mode, monitor or "")):
            self.warn(
                f'ReduceLROnPlateau has mode="{scheduler.mode}", but it watches {what}. So it lowers the rate while '
                f'the model improves.\nPass mode="{"max" if scheduler.mode == "min" else "min"}".'
            )


def _telling_listeners() -> AbstractContextManager[Any]:
    """The scheduler keeps no value but the best, and has no hook. One on the instance would go into its state."""
    step = ReduceLROnPlateau.step

    @wraps(step)
    def observed(scheduler: ReduceLROnPlateau, metrics: Any, *args: Any, **kwargs: Any) -> None:
        step(scheduler, metrics, *args, **kwargs)
        with unwatched():
            for listener in list(_listeners):
                listener(scheduler, metrics)

    return mock.patch.object(ReduceLROnPlateau, "step", observed)


def _misread(values: list[float], mode: str, name: str) -> str | None:
    """What is watched, if it improves in the other direction."""
    words = set(re.split("[^a-z0-9]+", name.lower()))
    if words & _LOSSES or words & _SCORES:
        is_loss = bool(words & _LOSSES)
        is_plain = words - _LOSSES - _SCORES <= _STAGES  # no "neg", and no "gap"
        return f"'{name}'" if is_plain and is_loss == (mode == "max") else None
    if len(values) < _LEAST_VALUES:
        return None
    course = f"which has gone from {values[0]:.3g} to {values[-1]:.3g}"
    if mode == "min" and _moves_steadily(values, _LEAST_RISE) and _are_shares_of_rows(values):
        return f"what looks like an accuracy, {course}"
    if mode == "max" and _moves_steadily([-each for each in values], _LEAST_FALL) and not _are_shares_of_rows(values):
        return f"what looks like a loss, {course}"
    return None


def _moves_steadily(values: list[float], least: float) -> bool:
    """Upwards, and by at least that share."""
    way = sum(abs(after - before) for before, after in pairwise(values))
    return min(values[1:]) > values[0] and values[-1] - values[0] > max(least * abs(values[0]), way / 2)


def _are_shares_of_rows(values: list[float]) -> bool:
    """Whether all are whole multiples of one over some number of rows, perhaps in percent. No loss is."""
    shares = np.array(values) / (100 if max(values) > 1 else 1)
    rows = np.outer(_ROW_COUNTS, shares)
    fits = np.abs(rows - rows.round()) <= _ROUNDING * rows
    return bool(shares.max() <= 1 and fits.all(1).any())
