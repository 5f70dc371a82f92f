"""A plateau scheduler that takes progress for a plateau, because its mode is the wrong one."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.autograd.watching import unwatched

_LEAST_VALUES = 4
_MOST_VALUES = 8
_LEAST_CHANGE = 0.05
_ROW_COUNTS = np.arange(1, 20_001)
_ROUNDING = 3e-7  # of a mean in float32


class PlateauDirection(Check):
    """A loss that rises from the start is overfitting. So it must also be clear what kind of number is watched."""

    name = "plateau-direction"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._values: WeakKeyDictionary[ReduceLROnPlateau, list[float]] = WeakKeyDictionary()

    @contextmanager
    def observing(self) -> Iterator[None]:
        """The scheduler keeps no value but the best, and has no hook. One on the instance would go into its state."""
        step = ReduceLROnPlateau.step

        @wraps(step)
        def observed(scheduler: ReduceLROnPlateau, metrics: Any, *args: Any, **kwargs: Any) -> None:
            step(scheduler, metrics, *args, **kwargs)
            with unwatched():
                self._note(scheduler, float(metrics))

        ReduceLROnPlateau.step = observed  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            ReduceLROnPlateau.step = step  # type: ignore[method-assign]

    def _note(self, scheduler: ReduceLROnPlateau, value: float) -> None:
        values = self._values.setdefault(scheduler, [])
        is_from_the_start = scheduler.last_epoch == len(values) + 1  # late in a run, any number may drift
        if len(values) == _MOST_VALUES or not is_from_the_start:
            return
        values.append(value)
        rises = scheduler.mode == "min"
        if len(values) < _LEAST_VALUES or not _moves_steadily(values, 1 if rises else -1) or min(values) < 0:
            return
        if rises == _are_shares_of_rows(values):
            kind, right = ("an accuracy", "max") if rises else ("a loss", "min")
            self.warn(
                f'ReduceLROnPlateau has mode="{scheduler.mode}", but it watches what looks like {kind}, which has gone '
                f"from {values[0]:.3g} to {value:.3g}. So it lowers the rate while the model improves.\n"
                f'Pass mode="{right}".'
            )


def _moves_steadily(values: list[float], sign: int) -> bool:
    moves = [sign * (after - before) for before, after in pairwise(values)]
    never_returns = all(sign * (value - values[0]) > 0 for value in values[1:])
    return never_returns and sum(moves) > max(_LEAST_CHANGE * values[0], 0.6 * sum(map(abs, moves)))


def _are_shares_of_rows(values: list[float]) -> bool:
    """Whether all are whole multiples of one over some number of rows, perhaps in percent. No loss is."""
    shares = np.array(values) / (100 if max(values) > 1 else 1)
    rows = np.outer(_ROW_COUNTS, shares)
    fits = np.abs(rows - rows.round()) <= _ROUNDING * rows
    return bool(shares.max() <= 1 and fits.all(1).any())
