"""A scheduler that is made, and then never stepped."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.audit.checks.row_log import RowLog, chance_of_a_repeat, counts_of, has_second_pass
from lightning_finetune.audit.living import living

# The update at which to search for the scheduler. One for plateaus leaves no mark in its optimizer.
_EARLY_SEARCH, _LATE_SEARCH = 3, 10
_UPDATES_OF_A_CYCLE = 20
_MOST_CHANCE = 0.1


class ScheduleNotStepped(Check):
    """A schedule may count epochs. So it speaks only when the training rows have come twice, which is two of them."""

    name = "schedule-not-stepped"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._optimizer: Optimizer | None = None
        self._updates = 0
        self._schedulers: list[Any] = []
        self._is_dropped = False
        self._rates: list[Any] = []
        self._rows: RowLog | None = RowLog()

    def before_batch(self, batch: Any, stage: str) -> None:
        if self._rows is not None and stage == "training":
            self._rows.add(batch, self._updates)

    def after_update(self, optimizer: Optimizer) -> None:
        self._optimizer = self._optimizer or optimizer
        if self._rows is None or optimizer is not self._optimizer:
            return
        self._updates += 1
        self._rates = self._rates or _rates(optimizer)
        is_marked = "initial_lr" in optimizer.param_groups[0]
        search = _EARLY_SEARCH if is_marked or self.loop.is_lightning else _LATE_SEARCH
        if self._updates == search and self._rests():
            self._search(optimizer, is_marked)
        counts_steps = any(isinstance(each, OneCycleLR | CyclicLR) for each in self._schedulers)
        if not self._rests() or (self._updates >= search and not (self._schedulers or self._is_dropped)):
            self._rows = None
        elif counts_steps and self._updates == _UPDATES_OF_A_CYCLE:
            self._report()

    def after_training(self) -> None:
        if self._rows is not None and (self._schedulers or self._is_dropped) and self._rests():
            counts = counts_of(self._rows.read())
            if has_second_pass(counts) and chance_of_a_repeat(counts) < _MOST_CHANCE:
                self._report()

    def _search(self, optimizer: Optimizer, is_marked: bool) -> None:
        if schedule := self.loop.schedule_of(optimizer):
            if self.loop.is_manual and isinstance(schedule.scheduler, LRScheduler):  # else Lightning steps it
                self._schedulers = [schedule.scheduler]
        elif is_marked or not self.loop.is_lightning:
            self._schedulers = [each for each in living(LRScheduler) if getattr(each, "optimizer", None) is optimizer]
            self._is_dropped = self.loop.is_lightning and not self._schedulers

    def _rests(self) -> bool:
        if self._optimizer is None or _rates(self._optimizer) != self._rates:
            return False
        return all(getattr(scheduler, "last_epoch", 1) <= 0 for scheduler in self._schedulers)

    def _report(self) -> None:
        self._rows = None
        name = f"The scheduler {type(self._schedulers[0]).__name__}" if self._schedulers else "A scheduler"
        fix = "Call scheduler.step() after each step or each epoch, whichever it counts."
        if not self.loop.is_manual:
            fix = "Return it from configure_optimizers, beside the optimizer."
        self.warn(
            f"{name} has not been stepped in {self._updates} steps of its optimizer, so the learning rate has never "
            f"changed.\n{fix}"
        )


def _rates(optimizer: Optimizer) -> list[Any]:
    """Those that are numbers, since reading a tensor may wait for the device."""
    return [group.get("lr") for group in optimizer.param_groups if isinstance(group.get("lr"), float)]
