"""When in a Trainer's run the gradients are audited."""

import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_finetune.audit.checks import Checks
from lightning_finetune.audit.cuts.evidence import GradientAudit
from lightning_finetune.autograd.groups import optimized_parameters
from lightning_finetune.autograd.parameters import matching_names, parameters_by_name, some_of
from lightning_finetune.autograd.penalty import MADE_BY_PENALTY
from lightning_finetune.autograd.watching import Call
from lightning_finetune.callbacks.distributed import first_of_ranks
from lightning_finetune.callbacks.suspects import Suspects, Verdict
from lightning_finetune.callbacks.target import name_prefix, target_model
from lightning_finetune.errors import FineTuneWarning, GradientError
from lightning_finetune.introspect.nested import tensors_in

# A gradient that is missing only now and then may take several steps to be missing again.
_STEPS_TO_FIND_CAUSE = 10


class StepAudit:
    """Watches the first two steps, the first of each epoch, and those after a gradient goes missing.

    The second step is the first that can use something left over from another. The `checks` see the same steps.

    Attributes:
        only_warns: Whether a fault is a warning in place of an error.
    """

    def __init__(
        self, trainer: Trainer, checks: Checks | None = None, ignore: Collection[str] = (), *, only_warns: bool = False
    ) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._checks = checks or Checks(trainer, [])
        self._ignore, self.only_warns = ignore, only_warns
        self._audit = GradientAudit(self._module, name_prefix(self._module), self.report)
        self._suspects = Suspects(trainer, self._audit)
        self._steps_to_watch = 2
        self._epoch = -1
        self._watched = self._stepped = self._in_backward = False
        self.has_seen_backward = False
        self._evaluated: set[str] = set()
        self._with_gradient: set[int] = set()
        self._only_penalized: set[int] = set()
        self._unused: set[int] = set()
        self._said: set[str] = set()
        self._at_start: list[Tensor] = []
        self._optimizers: list[Optimizer] = []

    def training_step(self, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        self._note_start()
        if self._stepped:
            self._audit.forget()
            self._watched = self._stepped = self.has_seen_backward = False
            self._with_gradient = set()
        # A penalty's gradient hides whether a suspect has got one from the data.
        if self._epoch != self._trainer.current_epoch or (self._only_penalized and self._suspects.are_young()):
            self._epoch = self._trainer.current_epoch
            self._steps_to_watch = max(self._steps_to_watch, 1)
        if not self._steps_to_watch:
            return step(batch, *args)
        self._steps_to_watch -= 1
        self._watched = True
        with self._checks.watching(batch, "training"), self._audit.watching(batch, self._run):
            output = step(batch, *args)
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if self._module.automatic_optimization and isinstance(loss, Tensor):
                self._audit.note_loss(loss, self._optimized())
        return output

    def evaluation_step(self, stage: str, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        """The first call is the one that fills caches."""
        if stage in self._evaluated:
            return step(batch, *args)
        self._evaluated.add(stage)
        self._note_start()
        with self._checks.watching(batch, stage), self._audit.watching(batch, self._checks.run, training=False):
            return step(batch, *args)

    def before_backward(self, loss: Tensor) -> None:
        self._in_backward = self.has_seen_backward = True
        self._audit.note_loss(loss, self._optimized())
        self._checks.before_backward(loss)

    def after_backward(self, borrowed: Collection[int] = ()) -> None:
        """Note what arrived now, before a penalty gives a gradient to weights that the loss does not reach."""
        self._in_backward = False
        weights = (weight for optimizer in self._all_optimizers() for weight in optimized_parameters(optimizer))
        self._with_gradient = {id(weight) for weight in weights if weight.grad is not None}.difference(borrowed)
        self._checks.after_backward()

    def fault(self, optimizer: Optimizer) -> str | None:
        """The message of the error, if this optimizer is about to step a parameter that is cut off from the loss."""
        self._stepped = True
        stepping = self._note_step(optimizer)
        if not self._watched:
            if stepping - self._with_gradient - self._unused:
                self._steps_to_watch = _STEPS_TO_FIND_CAUSE
            self._suspects.note_step(stepping, self._with_gradient - self._only_penalized)
            return self._judge(self._suspects.verdict())
        parameters, ignored = self._audit.parameters(), self.ignored()
        self._only_penalized = {id(parameters[name]) for name in self._audit.only_penalized() & parameters.keys()}
        learning = self._with_gradient - self._only_penalized
        judged = stepping - ignored
        names = [name for name, weight in parameters.items() if id(weight) in judged]
        missing = [name for name in names if id(parameters[name]) not in learning]
        self._unused |= stepping - learning
        self._suspects.add(self._audit.cut_off(missing), missing, learning)
        self._suspects.note_step(stepping, learning)
        if message := self._judge(self._suspects.verdict()):
            return message
        message = self._audit.other_fault(missing, names) or self._left_out_fault(ignored)
        return self._judge(Verdict(message, is_certain=True) if message else None)

    def end(self) -> None:
        """Judge what is still open when training ends. Every process must call this."""
        if message := first_of_ranks(self._trainer, self._judge(self._suspects.last_verdict())):
            raise GradientError(message)

    def report(self, message: str) -> None:
        """A fault that this process cannot go on with, unless it is to warn only."""
        if self._judge(Verdict(message, is_certain=True)):
            raise GradientError(message)

    def ignored(self) -> set[int]:
        model = target_model(self._module)
        parameters = parameters_by_name(model) if self._ignore else {}
        names = (name for pattern in self._ignore for name in matching_names(model, pattern, "GradientCollector"))
        return {id(parameters[name]) for name in names}

    def _run(self, call: Call) -> Any:
        """In manual optimization, a watched step also shows the backward passes that go around Lightning."""
        if self._in_backward or self._module.automatic_optimization or not _is_backward(call):
            return self._checks.run(call)
        self.only_warns |= call.name == "backward"
        for loss in tensors_in(call.args[:1]):
            self.before_backward(loss)
        result = call.run()
        self.after_backward()
        return result

    def _note_step(self, optimizer: Optimizer) -> set[int]:
        """The ids of the optimizer's trainable parameters."""
        weights = [weight for weight in optimized_parameters(optimizer) if weight.requires_grad]
        if not self._module.automatic_optimization:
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

    def _note_start(self) -> None:
        if not self._at_start:
            self._at_start = list(self._module.parameters())
            self._optimizers = [value for value in vars(self._module).values() if isinstance(value, Optimizer)]

    def _all_optimizers(self) -> list[Optimizer]:
        return [*self._trainer.optimizers, *self._optimizers]

    def _optimized(self) -> set[int]:
        return {id(weight) for optimizer in self._all_optimizers() for weight in optimized_parameters(optimizer)}

    def _left_out_fault(self, ignored: set[int]) -> str | None:
        """Leaving a parameter out of the optimizer may be a choice, but not if it did not exist at the time."""
        covered, known = self._optimized() | ignored, set(map(id, self._at_start))
        parameters = self._audit.parameters()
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


def _is_backward(call: Call) -> bool:
    """With `create_graph`, gradients are a part of the loss."""
    if call.function is torch.autograd.grad:
        return not call.kwargs.get("create_graph")
    return call.name == "backward"
