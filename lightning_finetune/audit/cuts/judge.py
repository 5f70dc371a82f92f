"""Deciding at each optimizer step whether a gradient that did not arrive is a fault."""

from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_finetune.audit.cuts.evidence import Evidence
from lightning_finetune.audit.cuts.suspects import Suspects
from lightning_finetune.audit.findings import NOT_IN_OPTIMIZER, Fault, Reporter
from lightning_finetune.audit.living import living
from lightning_finetune.audit.loop import Loop
from lightning_finetune.autograd.parameters import matching_names, optimized_parameters, parameters_by_name, some_of
from lightning_finetune.autograd.penalty import MADE_BY_PENALTY
from lightning_finetune.autograd.watching import Call

# The second is the first that can use something left over from another.
_FIRST_BATCHES = 2
# A gradient that is missing only now and then may take several steps to be missing again.
_BATCHES_TO_FIND_CAUSE = 10


class CutJudge:
    """Notes which gradients arrive in every step, and asks a watched step why the others did not."""

    def __init__(self, loop: Loop, ignore: Collection[str], reporter: Reporter) -> None:
        self._loop, self._ignore, self._reporter = loop, ignore, reporter
        self._evidence = Evidence(loop, reporter)
        self._suspects = Suspects(loop, self._evidence)
        self._batches_to_watch, self._steps_with_no_loss = _FIRST_BATCHES, 0
        self._stepped = self.has_seen_backward = False
        self._with_gradient: set[int] = set()
        self._only_penalized: set[int] = set()
        self._unused: set[int] = set()
        self._left_out: set[int] = set()
        self._at_start: list[Tensor] = []
        self._held: set[int] = set()  # by optimizers that the loop has not told of

    def forget_step(self) -> None:
        """New work begins, so what led up to the last update tells nothing more."""
        if self._stepped:
            self._evidence.forget()
            self._stepped = self.has_seen_backward = False
            self._with_gradient = set()

    def wants_to_watch(self) -> bool:
        """Asked once before each training batch."""
        self._evidence.stock = None
        is_due = self._batches_to_watch > 0
        self._batches_to_watch -= is_due
        # A penalty's gradient hides whether a suspect has got one from the data.
        return is_due or bool(self._only_penalized and self._suspects.waiting)

    def take_stock(self, updated: Optimizer | None = None) -> None:
        self._evidence.take_stock(None if updated is None else _held_by([updated]))

    def watching(
        self, batch: Any, run: Callable[[Call], Any], *, training: bool, is_idle: bool
    ) -> AbstractContextManager[None]:
        if not self._at_start or not (self._loop.is_lightning or self._loop.step or self.has_seen_backward):
            self._at_start = list(self._loop.model.parameters())
        return self._evidence.watching(batch, run, training=training, is_idle=is_idle)

    def note_model(self, model: nn.Module) -> None:
        """One that has turned up late, and not one that has grown."""
        self._at_start += model.parameters()

    def note_loss(self, loss: Tensor) -> None:
        self._evidence.note_loss(loss, self._unoptimized)
        if not loss.requires_grad:
            self._reporter.report(self._evidence.fault_of_bare_loss())

    def before_backward(self, loss: Tensor) -> None:
        self.has_seen_backward = True
        self.note_loss(loss)

    def after_backward(self, borrowed: Collection[int]) -> None:
        """Note what arrived now, before a penalty gives a gradient to weights that the loss does not reach."""
        held = map(optimized_parameters, self._loop.optimizers)
        weights = chain(*held) if self._loop.optimizers else self._loop.model.parameters()
        self._with_gradient = {id(weight) for weight in weights if weight.grad is not None}.difference(borrowed)

    def fault(self, optimizer: Optimizer) -> Fault | None:
        """What is wrong, if this optimizer is about to step a parameter that is cut off from the loss."""
        self._stepped = True
        stepping = self._note_step(optimizer)
        if not self._evidence.has_loss:
            if unexplained_ids := stepping - self._with_gradient - self._unused:
                self._steps_with_no_loss += 1
                if self._steps_with_no_loss > _BATCHES_TO_FIND_CAUSE:  # watching shows no backward pass
                    self._unused |= unexplained_ids
                else:
                    self._batches_to_watch = _BATCHES_TO_FIND_CAUSE
            return self._suspects.verdict(stepping, self._with_gradient - self._only_penalized)
        self._steps_with_no_loss = 0
        parameters, ignored = self._evidence.parameters(), self.ignored()
        self._only_penalized = {id(parameters[name]) for name in self._evidence.only_penalized() & parameters.keys()}
        learning = self._with_gradient - self._only_penalized
        judged = stepping - ignored
        names = [name for name, weight in parameters.items() if id(weight) in judged]
        missing = [name for name in names if id(parameters[name]) not in learning]
        self._unused |= stepping - learning
        self._suspects.add(missing, learning)
        unexplained = [name for name in missing if name in self._evidence.cuts or name not in self._suspects.waiting]
        for fault in (self._suspects.verdict(stepping, learning), self._evidence.other_fault(unexplained, names)):
            if fault and fault.is_proven and not (self._reporter.only_warns or fault.check in self._reporter.skip):
                return fault
            self._reporter.report(fault)
        return self._left_out_fault(optimizer, ignored)

    def immediate_fault(self) -> Fault | None:
        """The same right after a backward pass, for a caller that waits for no optimizer and no later step."""
        missing = [
            name for name, each in self._evidence.parameters().items() if each.requires_grad and each.grad is None
        ]
        return self._evidence.immediate_fault(missing, self.ignored())

    def after_update(self) -> None:
        self._suspects.after_update()

    def last_fault(self) -> Fault | None:
        """The same for what is still open when training ends."""
        return self._suspects.last_verdict()

    def ignored(self) -> set[int]:
        model = self._loop.model.get_submodule(self._loop.prefix)
        parameters = parameters_by_name(model) if self._ignore else {}
        names = (name for pattern in self._ignore for name in matching_names(model, pattern, "ignore"))
        return {id(parameters[name]) for name in names}

    def _note_step(self, optimizer: Optimizer) -> set[int]:
        """The ids of the optimizer's trainable parameters."""
        weights = [weight for weight in optimized_parameters(optimizer) if weight.requires_grad]
        if self._loop.is_manual:
            by_hand = (weight for weight in weights if weight.grad is not None and weight.grad not in MADE_BY_PENALTY)
            self._with_gradient.update(map(id, by_hand))
        return set(map(id, weights))

    def _unoptimized(self, ids: set[int]) -> set[int]:
        """Those that belong to tensors which no optimizer holds."""
        ids = ids - _held_by(self._loop.optimizers) - self._held
        if ids and self._loop.is_manual:  # another optimizer may have yet to step
            self._held |= ids & _held_by(living(Optimizer))
        return ids - self._held

    def _left_out_fault(self, optimizer: Optimizer, ignored: set[int]) -> Fault | None:
        """Leaving a parameter out may be a choice, but not if it did not exist at the time, or nothing else learns."""
        parameters = self._evidence.parameters()
        with_gradient = {id(weight) for weight in parameters.values() if weight.grad is not None}
        left_out = self._unoptimized(with_gradient - ignored - self._left_out - _held_by([optimizer]))
        self._left_out |= left_out
        names = [name for name, weight in parameters.items() if id(weight) in left_out]
        if not names:
            return None
        known = set(map(id, self._at_start))
        if late := [name for name in names if id(parameters[name]) not in known]:
            message = (
                f"{some_of(late)} came to exist after the optimizer was made, so nothing updates it.\n"
                "Create it in __init__, or use a lazy layer such as nn.LazyLinear."
            )
            return Fault(NOT_IN_OPTIMIZER, message)
        trainable = {id(weight) for weight in parameters.values() if weight.requires_grad}
        if not any(id(each) in trainable or each.grad is not None for each in optimized_parameters(optimizer)):
            message = (
                f"The optimizer, {type(optimizer).__name__}, holds no trainable weight of the model, so its steps "
                f"change nothing, and {some_of(names)} never learns.\n"
                "Make the optimizer from model.parameters(), after the last change to the model's layers."
            )
            return Fault(NOT_IN_OPTIMIZER, message)
        later = "use Unfreeze to start training them later, " if self._loop.is_lightning else ""
        message = (
            f"No optimizer holds {some_of(names)}, so the gradients are computed but never applied.\n"
            f"Give them to the optimizer, {later}or freeze them."
        )
        return Fault(NOT_IN_OPTIMIZER, message, is_proven=False)


def _held_by(optimizers: Iterable[Optimizer]) -> set[int]:
    """A wrapper of an optimizer may have no groups."""
    return {id(weight) for each in optimizers if hasattr(each, "param_groups") for weight in optimized_parameters(each)}
