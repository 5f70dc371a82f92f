"""Deciding at each optimizer step whether a gradient that did not arrive is a fault."""

import warnings
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_finetune.audit.cuts.evidence import Evidence
from lightning_finetune.audit.cuts.suspects import Suspects, Verdict
from lightning_finetune.audit.loop import Loop
from lightning_finetune.autograd.parameters import matching_names, optimized_parameters, parameters_by_name, some_of
from lightning_finetune.autograd.penalty import MADE_BY_PENALTY
from lightning_finetune.autograd.watching import Call
from lightning_finetune.errors import FineTuneWarning, GradientError

# The second is the first that can use something left over from another.
_FIRST_BATCHES = 2
# A gradient that is missing only now and then may take several steps to be missing again.
_BATCHES_TO_FIND_CAUSE = 10


class CutJudge:
    """Notes which gradients arrive in every step, and asks a watched step why the others did not.

    Attributes:
        only_warns: Whether a fault is a warning in place of an error.
    """

    def __init__(self, loop: Loop, ignore: Collection[str], *, only_warns: bool) -> None:
        self._loop, self._ignore, self.only_warns = loop, ignore, only_warns
        self._evidence = Evidence(loop.model, loop.prefix, self.report)
        self._suspects = Suspects(loop, self._evidence)
        self._batches_to_watch = _FIRST_BATCHES
        self._watched = self._stepped = self.has_seen_backward = False
        self._with_gradient: set[int] = set()
        self._only_penalized: set[int] = set()
        self._unused: set[int] = set()
        self._said: set[str] = set()
        self._at_start: list[Tensor] = []
        self._optimizers: list[Optimizer] = []  # those that the loop does not know of

    def begin_batch(self) -> bool:
        """Whether this training batch must be watched."""
        if self._stepped:
            self._evidence.forget()
            self._watched = self._stepped = self.has_seen_backward = False
            self._with_gradient = set()
        is_due = self._batches_to_watch > 0
        self._batches_to_watch -= is_due
        # A penalty's gradient hides whether a suspect has got one from the data.
        return is_due or bool(self._only_penalized and self._suspects.waiting)

    def watching(self, batch: Any, run: Callable[[Call], Any], *, training: bool) -> AbstractContextManager[None]:
        if not self._at_start:
            self._at_start = list(self._loop.model.parameters())
            self._optimizers = [value for value in vars(self._loop.model).values() if isinstance(value, Optimizer)]
        self._watched |= training
        return self._evidence.watching(batch, run, training=training)

    def note_loss(self, loss: Tensor) -> None:
        self._evidence.note_loss(loss, self._optimized())

    def before_backward(self, loss: Tensor) -> None:
        self.has_seen_backward = True
        self.note_loss(loss)

    def after_backward(self, borrowed: Collection[int]) -> None:
        """Note what arrived now, before a penalty gives a gradient to weights that the loss does not reach."""
        weights = (weight for optimizer in self._all_optimizers() for weight in optimized_parameters(optimizer))
        self._with_gradient = {id(weight) for weight in weights if weight.grad is not None}.difference(borrowed)

    def fault(self, optimizer: Optimizer) -> str | None:
        """The message of the error, if this optimizer is about to step a parameter that is cut off from the loss."""
        self._stepped = True
        stepping = self._note_step(optimizer)
        if not self._watched:
            if stepping - self._with_gradient - self._unused:
                self._batches_to_watch = _BATCHES_TO_FIND_CAUSE
            return self._judge(self._suspects.verdict(stepping, self._with_gradient - self._only_penalized))
        parameters, ignored = self._evidence.parameters(), self.ignored()
        self._only_penalized = {id(parameters[name]) for name in self._evidence.only_penalized() & parameters.keys()}
        learning = self._with_gradient - self._only_penalized
        judged = stepping - ignored
        names = [name for name, weight in parameters.items() if id(weight) in judged]
        missing = [name for name in names if id(parameters[name]) not in learning]
        self._unused |= stepping - learning
        self._suspects.add(missing, learning)
        if message := self._judge(self._suspects.verdict(stepping, learning)):
            return message
        message = self._evidence.other_fault(missing, names) or self._left_out_fault(ignored)
        return self._judge(Verdict(message, is_certain=True) if message else None)

    def after_update(self) -> None:
        self._suspects.after_update()

    def last_fault(self) -> str | None:
        """The same for what is still open when training ends."""
        return self._judge(self._suspects.last_verdict())

    def report(self, message: str) -> None:
        """A fault that this process cannot go on with, unless it is to warn only."""
        if self._judge(Verdict(message, is_certain=True)):
            raise GradientError(message)

    def ignored(self) -> set[int]:
        model = self._loop.model.get_submodule(self._loop.prefix)
        parameters = parameters_by_name(model) if self._ignore else {}
        names = (name for pattern in self._ignore for name in matching_names(model, pattern, "GradientCollector"))
        return {id(parameters[name]) for name in names}

    def _note_step(self, optimizer: Optimizer) -> set[int]:
        """The ids of the optimizer's trainable parameters."""
        weights = [weight for weight in optimized_parameters(optimizer) if weight.requires_grad]
        if self._loop.is_manual:
            if all(optimizer is not other for other in self._all_optimizers()):
                self._optimizers = [*self._optimizers[-7:], optimizer]  # a step may make a new one each time
            by_hand = (weight for weight in weights if weight.grad is not None and weight.grad not in MADE_BY_PENALTY)
            self._with_gradient.update(map(id, by_hand))
        return set(map(id, weights))

    def _judge(self, verdict: Verdict | None) -> str | None:
        """The message, if it is to stop the run."""
        if verdict is None:
            return None
        if verdict.is_certain and not self.only_warns:
            return verdict.message
        self._warn(verdict.message, topic=verdict.message)
        return None

    def _warn(self, message: str, topic: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warnings.warn(message, FineTuneWarning, stacklevel=2)

    def _all_optimizers(self) -> list[Optimizer]:
        return [*self._loop.optimizers, *self._optimizers]

    def _optimized(self) -> set[int]:
        return {id(weight) for optimizer in self._all_optimizers() for weight in optimized_parameters(optimizer)}

    def _left_out_fault(self, ignored: set[int]) -> str | None:
        """Leaving a parameter out of the optimizer may be a choice, but not if it did not exist at the time."""
        covered, known = self._optimized() | ignored, set(map(id, self._at_start))
        parameters = self._evidence.parameters()
        names = [name for name, weight in parameters.items() if weight.grad is not None and id(weight) not in covered]
        if late := [name for name in names if id(parameters[name]) not in known]:
            return (
                f"{some_of(late)} came to exist after the optimizer was made, so nothing updates it.\n"
                "Create it in __init__ or setup, or use a lazy layer such as nn.LazyLinear."
            )
        if names:
            message = (
                f"No optimizer holds {some_of(names)}, so the gradients are computed but never applied.\n"
                "Give them to the optimizer, use Unfreeze to start training them later, or freeze them."
            )
            self._warn(message, topic="left out")
        return None
