"""Parameters that are cut off from the loss, kept until their next steps show whether that is meant."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_finetune.audit.cuts.evidence import Evidence
from lightning_finetune.audit.cuts.messages import explain, parts_apart_from
from lightning_finetune.audit.cuts.tracer import CACHE, Cut
from lightning_finetune.audit.findings import Fault
from lightning_finetune.audit.loop import Loop
from lightning_finetune.autograd.norms import sample_of

_STEPS_TO_WAIT = 20
_STEPS_OF_A_PAUSE = 2  # at the end of a run, in a part that has learned before


@dataclass
class _Suspect:
    weight: Tensor
    cut: Cut
    part: str
    sample: Tensor | None
    """Some of its values, if its part has the shapes of another, and so may be a teacher."""
    steps: int = 0

    def has_moved(self) -> bool:
        return self.sample is not None and not torch.equal(self.sample.cpu(), sample_of(self.weight).cpu())


class Suspects:
    """A suspect is cleared by a gradient in a later step, or by following its student with no optimizer's help."""

    def __init__(self, loop: Loop, evidence: Evidence) -> None:
        self._loop, self._evidence = loop, evidence
        self.waiting: dict[str, _Suspect] = {}
        self._settled: set[str] = set()
        self._learned: set[int] = set()
        self._penalized: set[str] = set()
        self._idle: list[str] = []
        self._take_turns = False

    def add(self, idle: list[str], learning: Collection[int]) -> None:
        """`idle` names the parameters that got no gradient, and `learning` holds the ids of those that got one."""
        parameters = self._evidence.parameters()
        new = [name for name in self._evidence.cut_off(idle) if name not in self.waiting and name not in self._settled]
        if self._take_turns:
            new = [name for name in new if id(parameters[name]) not in self._learned]
        if not new:
            return
        self._idle = idle
        self._penalized |= self._evidence.only_penalized()
        learners = [name for name, weight in parameters.items() if id(weight) in learning]
        for part, members in parts_apart_from(new, learners).items():
            others = Counter(weight.shape for name, weight in parameters.items() if name not in members)
            is_twin = Counter(parameters[name].shape for name in members) <= others
            for name in members:
                cut = replace(self._evidence.cuts[name], sources=[])  # the sources would keep the step's graph alive
                self.waiting[name] = _Suspect(
                    parameters[name], cut, part, sample_of(parameters[name]) if is_twin else None
                )

    def verdict(self, stepping: Collection[int], learning: Collection[int]) -> Fault | None:
        """Before an update. Both hold ids: of the parameters in it, and of those with a gradient from the data."""
        self._learned.update(learning)
        self._clear_teachers()
        for name, suspect in list(self.waiting.items()):
            if id(suspect.weight) in learning:
                self._take_turns = True
                del self.waiting[name]
            elif not suspect.weight.requires_grad and not self._loop.is_manual:
                del self.waiting[name]
            elif id(suspect.weight) in stepping:
                suspect.steps += 1
        # No turn comes for a weight whose place a cache has taken.
        due = [name for name, each in self.waiting.items() if each.steps >= _STEPS_TO_WAIT or each.cut.kind == CACHE]
        return self._accuse(due, is_proven=True)

    def after_update(self) -> None:
        """A penalty lets the optimizer move a suspect, which proves nothing."""
        for suspect in self.waiting.values():
            if suspect.sample is not None and suspect.weight.grad is not None:
                suspect.sample = sample_of(suspect.weight)

    def last_verdict(self) -> Fault | None:
        """When training ends. A part that has learned before may have ended it within a pause."""
        self._clear_teachers()
        if never_learned := [name for name, each in self.waiting.items() if id(each.weight) not in self._learned]:
            return self._accuse(never_learned, is_proven=True)
        stopped = [name for name, each in self.waiting.items() if each.steps > _STEPS_OF_A_PAUSE]
        return None if self._take_turns else self._accuse(stopped, is_proven=False)

    def _clear_teachers(self) -> None:
        teachers = {suspect.part for suspect in self.waiting.values() if suspect.has_moved()}
        self._settle([name for name, suspect in self.waiting.items() if suspect.part in teachers])

    def _settle(self, names: list[str]) -> list[_Suspect]:
        self._settled.update(names)
        return [self.waiting.pop(name) for name in names]

    def _accuse(self, names: list[str], *, is_proven: bool) -> Fault | None:
        if not names:
            return None
        suspects = self._settle(names)
        parameters = self._evidence.parameters()
        never_learned = {name for name, weight in parameters.items() if id(weight) not in self._learned}
        spared = (never_learned - self.waiting.keys()).intersection(self._idle)
        steps = max(suspect.steps for suspect in suspects)
        fault = self._evidence.no_gradient(names, explain([suspect.cut for suspect in suspects]), spared, steps)
        # The term that gives them a gradient may be all that they are meant to learn from.
        return fault._replace(is_proven=is_proven and not self._penalized.issuperset(names))
