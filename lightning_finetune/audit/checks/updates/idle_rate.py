"""Steps that change nothing, because the learning rate stays at 0 or has decayed to nothing."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

from lightning_finetune.audit.checks.check import Check

_NOTHING = 1e-6  # as a share of the highest rate
# A sound schedule may start at 0 and end there, but does not stay.
_IDLE_STEPS = 10
_IDLE_STEPS_AS_EPOCH = 3
_IDLE_SHARE = 0.1


@dataclass
class _Course:
    rate: float = float("inf")
    highest: float = 0.0
    has_been_useful: bool = False
    steps: int = 0
    steps_in_epoch: int = 0
    idle_steps: int = 0


class IdleRate(Check):
    name = "idle-rate"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._courses: WeakKeyDictionary[Optimizer, _Course] = WeakKeyDictionary()

    def before_update(self, optimizer: Optimizer) -> None:
        rate = highest_rate(optimizer)
        if rate is None:
            return
        if optimizer not in self._courses:
            start = highest_rate(optimizer, "initial_lr") or 0.0
            self._courses[optimizer] = _Course(highest=start, steps=self.loop.step)
        course = self._courses[optimizer]
        course.highest = max(course.highest, rate)
        is_useful = rate > _NOTHING * course.highest
        course.idle_steps = 0 if is_useful or rate > course.rate else course.idle_steps + 1
        course.has_been_useful |= is_useful
        course.rate = rate
        course.steps += 1
        course.steps_in_epoch += 1
        self._judge(optimizer, course, _IDLE_STEPS)

    def after_epoch(self) -> None:
        for optimizer, course in self._courses.items():
            self._judge(optimizer, course, max(course.steps_in_epoch, _IDLE_STEPS_AS_EPOCH))
            course.steps_in_epoch = 0

    def _judge(self, optimizer: Optimizer, course: _Course, least_steps: int) -> None:
        if self.has_reported or course.idle_steps < max(least_steps, _IDLE_SHARE * course.steps):
            return
        problem = f"has been {course.rate:.2g}"
        if course.has_been_useful:
            problem = f"has fallen from {course.highest:.2g} to {course.rate:.2g}, and has been next to nothing"
        self.warn(
            f"The learning rate of {type(optimizer).__name__} {problem} for {course.idle_steps} steps (step "
            f"{self.loop.step}), so these steps change nothing.\n{self._likely_cause(optimizer)}"
        )

    def _likely_cause(self, optimizer: Optimizer) -> str:
        schedule = self.loop.schedule_of(optimizer)
        if schedule is None:
            return "Give the optimizer a rate above 0. If a scheduler of your own sets it, check how often that steps."
        name = type(schedule.scheduler).__name__
        if self.loop.is_manual:
            return f"In manual optimization only your code steps the scheduler, {name}. Check how often it does."
        if schedule.monitor:
            return f"The scheduler, {name}, sees no progress in '{schedule.monitor}'. Check its mode, or stop early."
        if schedule.interval == "epoch":
            return (
                f'The scheduler, {name}, steps once per epoch (interval "epoch", the default). If it counts optimizer '
                'steps, return {"scheduler": scheduler, "interval": "step"} from configure_optimizers.'
            )
        return (
            f'The scheduler, {name}, steps with the optimizer (interval "step"). If it counts epochs, or too few '
            "steps, give it its lengths in steps: the whole run has trainer.estimated_stepping_batches."
        )


def highest_rate(optimizer: Optimizer, key: str = "lr") -> float | None:
    """None if the optimizer sets its own rate, or keeps it on an accelerator."""
    rates: list[Any] = [group.get(key) for group in optimizer.param_groups]
    if not rates or not all(isinstance(rate, int | float) or _is_on_host(rate) for rate in rates):
        return None
    return max(abs(float(rate)) for rate in rates)


def _is_on_host(rate: Any) -> bool:
    return isinstance(rate, Tensor) and rate.is_cpu and rate.numel() == 1
