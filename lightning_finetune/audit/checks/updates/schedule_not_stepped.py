"""A scheduler that is made, and then never stepped."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.audit.checks.row_log import RowLog, chance_of_a_repeat, counts_of, has_second_pass
from lightning_finetune.audit.living import living

_LATE_SEARCH = 10  # the update at which to look for a scheduler that leaves no mark, as one for plateaus
_UPDATES_OF_A_CYCLE = 20
_MOST_CHANCE = 0.1


class ScheduleNotStepped(Check):
    """A schedule may count epochs. So it speaks only when the training rows have come twice, which is two of them."""

    name = "schedule-not-stepped"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._optimizer: Optimizer | None = None
        self._updates = 0
        self._resting: dict[LRScheduler, int] = {}  # with their `last_epoch`
        self._rates: list[Any] = []
        self._rows: RowLog | None = RowLog()

    def before_batch(self, batch: Any, stage: str) -> None:
        if self._rows is not None and stage == "training":
            self._rows.add(batch)

    def after_update(self, optimizer: Optimizer) -> None:
        self._optimizer = self._optimizer or optimizer
        if self._rows is None or optimizer is not self._optimizer:
            return
        self._updates += 1
        search = 1 if "initial_lr" in optimizer.param_groups[0] or self.loop.is_lightning else _LATE_SEARCH
        if self._updates < search and not self._resting:
            return
        if self._updates == search:
            self._rates = _rates(optimizer)
            self._resting = {each: each.last_epoch for each in self._schedulers(optimizer)}
        counts_steps = any(isinstance(each, OneCycleLR | CyclicLR) for each in self._resting)
        if not self._rests():
            self._rows = None
        elif counts_steps and self._updates == _UPDATES_OF_A_CYCLE:
            self._report()

    def after_training(self) -> None:
        if self._rows is not None and self._rests():
            counts = counts_of(self._rows.read())
            if has_second_pass(counts) and chance_of_a_repeat(counts) < _MOST_CHANCE:
                self._report()

    def _schedulers(self, optimizer: Optimizer) -> list[LRScheduler]:
        if not self.loop.is_manual:
            return []  # Lightning steps them
        if self.loop.is_lightning:
            schedule = self.loop.schedule_of(optimizer)
            return [schedule.scheduler] if schedule else []
        return [each for each in living(LRScheduler) if getattr(each, "optimizer", None) is optimizer]

    def _rests(self) -> bool:
        if not self._resting or self._optimizer is None or _rates(self._optimizer) != self._rates:
            return False
        return all(scheduler.last_epoch == start for scheduler, start in self._resting.items())

    def _report(self) -> None:
        self._rows = None
        name = type(next(iter(self._resting))).__name__
        self.warn(
            f"The scheduler {name} has not been stepped in {self._updates} steps of its optimizer, so the learning "
            "rate has never changed.\nCall scheduler.step() after each step or each epoch, whichever it counts."
        )


def _rates(optimizer: Optimizer) -> list[Any]:
    """Those that are numbers, since reading a tensor may wait for the device."""
    return [group.get("lr") for group in optimizer.param_groups if isinstance(group.get("lr"), float)]
