"""Parameters that are cut off from the loss, kept until it is clear whether that is a fault."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_finetune.audit.cuts.evidence import GradientAudit
from lightning_finetune.audit.cuts.messages import explain, parts_apart_from
from lightning_finetune.audit.cuts.tracer import CACHE, Cut
from lightning_finetune.autograd import teachers
from lightning_finetune.autograd.parameters import plain_name
from lightning_finetune.autograd.turns import Turns, count_their_turns, goes_on, turns_in
from lightning_finetune.introspect.sites import frames, methods_of, project_lines

# A teacher is updated after the step, and in the first one it may equal its student.
_STEPS_FOR_A_COPY = 3
_STEPS_FOR_A_TURN = 20
_STEPS_FOR_A_SCHEDULE = 500
_EPOCHS_FOR_A_SCHEDULE = 2
_STEPS_IN_LONG_EPOCHS = 5000


class Verdict(NamedTuple):
    message: str
    is_certain: bool


@dataclass
class _Suspect:
    weight: Tensor
    cut: Cut
    part: str
    epoch: int
    turns: Turns
    had_learned: bool
    has_updater: bool
    sample: Tensor | None
    """Its values when it was found, if it may be a teacher."""
    steps: int = 0

    @property
    def may_take_long(self) -> bool:
        return self.has_updater or self.turns == Turns.SCHEDULED

    def is_due(self, epoch: int) -> bool:
        if self.may_take_long:
            has_had_epochs = epoch - self.epoch >= _EPOCHS_FOR_A_SCHEDULE
            return self.steps >= (_STEPS_FOR_A_SCHEDULE if has_had_epochs else _STEPS_IN_LONG_EPOCHS)
        if self.turns == Turns.POSSIBLE:
            return self.steps >= _STEPS_FOR_A_TURN
        return self.sample is None or self.steps >= _STEPS_FOR_A_COPY

    def has_changed(self) -> bool:
        return self.sample is not None and not torch.equal(self.sample.cpu(), teachers.sample(self.weight).cpu())


class Suspects:
    """A suspect is cleared by a gradient in a later step, or by following its student.

    One that has no way to either is a fault at once.
    """

    def __init__(self, trainer: Trainer, audit: GradientAudit) -> None:
        self._trainer = trainer
        self._audit = audit
        self._waiting: dict[str, _Suspect] = {}
        self._settled: set[str] = set()
        self._learned: set[int] = set()
        self._penalized: set[str] = set()
        self._idle: list[str] = []
        self._take_turns = False

    def are_young(self) -> bool:
        return any(suspect.steps < _STEPS_FOR_A_TURN for suspect in self._waiting.values())

    def add(self, names: list[str], idle: list[str], learning: Collection[int]) -> None:
        """`names` are cut off, `idle` all that have no gradient, and `learning` the ids of those that have one."""
        parameters = self._audit.parameters()
        new = [name for name in names if name not in self._waiting and name not in self._settled]
        if self._take_turns:
            new = [name for name in new if id(parameters[name]) not in self._learned]
        if not new:
            return
        self._idle = idle
        self._penalized |= self._audit.only_penalized()
        learners = [name for name, weight in parameters.items() if id(weight) in learning]
        resting = parameters.keys() - {*names, *learners}
        for part, members in parts_apart_from(new, learners).items():
            students = [*learners, *(name for name in resting if not self._is_teacher_of(name, part))]
            self._add_part(part, {name: parameters[name] for name in members}, [parameters[name] for name in students])

    def note_step(self, stepping: Collection[int], learning: Collection[int]) -> None:
        """Both hold ids: of the parameters in an optimizer's step, and of those with a gradient from the data."""
        self._learned.update(learning)
        for name, suspect in list(self._waiting.items()):
            if id(suspect.weight) in learning:
                self._take_turns = True
                del self._waiting[name]
            elif not suspect.weight.requires_grad and self._trainer.lightning_module.automatic_optimization:
                del self._waiting[name]
            elif id(suspect.weight) in stepping:
                suspect.steps += 1

    def verdict(self) -> Verdict | None:
        epoch = self._trainer.current_epoch
        due = self._settle([name for name, suspect in self._waiting.items() if suspect.is_due(epoch)])
        certain = {name: suspect for name, suspect in due.items() if not suspect.may_take_long}
        return self._verdict_on(certain or due, is_certain=bool(certain))

    def last_verdict(self) -> Verdict | None:
        """When training ends. A part that ends the run within its pause is no fault."""
        left = self._settle(list(self._waiting))
        accused = {name: suspect for name, suspect in left.items() if not self._was_pausing(suspect)}
        certain = {name: suspect for name, suspect in accused.items() if _never_would_have_learned(suspect)}
        return self._verdict_on(certain or accused, is_certain=bool(certain))

    def _was_pausing(self, suspect: _Suspect) -> bool:
        return suspect.had_learned and (self._take_turns or suspect.steps < _STEPS_FOR_A_COPY)

    def _is_teacher_of(self, name: str, part: str) -> bool:
        """A student that is cut off has a twin and an updater too, and must not pass for its teacher's teacher."""
        is_named_so = teachers.is_named_like_one(name) and not teachers.is_named_like_one(part)
        return is_named_so or name in self._audit.followers

    def _add_part(self, part: str, weights: dict[str, Tensor], others: list[Tensor]) -> None:
        members = list(weights.values())
        is_twin = teachers.has_twins(members, others)
        has_updater = is_twin and teachers.has_updater(part, self._possible_updaters(part))
        # A penalty moves a weight too, so only a weight with no gradient at all proves anything by changing.
        is_left_alone = all(weight.grad is None for weight in members)
        is_copy = is_twin and is_left_alone and teachers.looks_like_a_copy(part, members, others)
        turns = self._turns([self._audit.cuts[name] for name in weights])
        for name, weight in weights.items():
            cut = replace(self._audit.cuts[name], sources=[])  # the sources would keep the step's graph alive
            sample = teachers.sample(weight) if has_updater or is_copy else None
            epoch, had_learned = self._trainer.current_epoch, id(weight) in self._learned
            self._waiting[name] = _Suspect(weight, cut, part, epoch, turns, had_learned, has_updater, sample)

    def _possible_updaters(self, part: str) -> list[object]:
        """The modules that hold the part, and the callbacks."""
        names = {module: plain_name(name, self._audit.prefix) for name, module in self._audit.model.named_modules()}
        holders = [module for module, name in names.items() if not name or part.startswith(f"{name}.")]
        return [*holders, *self._trainer.callbacks]  # type: ignore[attr-defined]

    def _turns(self, cuts: list[Cut]) -> Turns:
        if cuts[0].kind == CACHE:
            return Turns.NONE
        module = self._trainer.lightning_module
        at_cuts = {line.code for cut in cuts for line in cut.stack}
        if count_their_turns({type(part) for part in module.modules()}, at_cuts):
            return Turns.SCHEDULED
        around_cuts = at_cuts & set(methods_of(type(module)))
        running = [] if module.automatic_optimization else project_lines(frames())
        turns = turns_in({*self._audit.loss_code, *around_cuts, *(line.code for line in running)}, type(module))
        return max(turns, Turns.POSSIBLE) if goes_on(running) else turns

    def _settle(self, names: list[str]) -> dict[str, _Suspect]:
        """End the wait for these, and return those that are no teachers."""
        self._settled.update(names)
        suspects = {name: self._waiting.pop(name) for name in names}
        followers = {suspect.part for suspect in suspects.values() if suspect.has_changed()}
        return {name: suspect for name, suspect in suspects.items() if suspect.part not in followers}

    def _verdict_on(self, suspects: dict[str, _Suspect], *, is_certain: bool) -> Verdict | None:
        if not suspects:
            return None
        cause, fix = explain([suspect.cut for suspect in suspects.values()])
        never_learned = {name for name, weight in self._audit.parameters().items() if id(weight) not in self._learned}
        spared = (never_learned - self._waiting.keys()).intersection(self._idle)
        message = self._audit.message(list(suspects), cause, fix, spared)
        steps = max(suspect.steps for suspect in suspects.values())
        if steps > 1 or not is_certain:
            message += (
                f"\nNothing has changed it in {steps} step{'s' if steps > 1 else ''}. "
                "If it is meant to wait that long, name it in GradientCollector(ignore=[...])."
            )
        # The term that gives them a gradient may be all that they are meant to learn from.
        return Verdict(message, is_certain and not self._penalized.issuperset(suspects))


def _never_would_have_learned(suspect: _Suspect) -> bool:
    """Whether the run was long enough to tell, as far as the project's code shows."""
    if suspect.had_learned or suspect.has_updater:
        return False
    needs_time = suspect.turns == Turns.SCHEDULED or suspect.sample is not None
    return suspect.steps >= _STEPS_FOR_A_COPY or not needs_time
