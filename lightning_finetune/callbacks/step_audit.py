"""When in a Trainer's run the gradients are audited."""

import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_finetune.autograd.audit import GradientAudit
from lightning_finetune.autograd.groups import optimized_parameters
from lightning_finetune.autograd.parameters import some_of
from lightning_finetune.callbacks.target import name_prefix
from lightning_finetune.errors import FineTuneWarning, GradientError

# A gradient that is missing only now and then may take several steps to be missing again.
_STEPS_TO_FIND_CAUSE = 10


class StepAudit:
    """Watches the first two steps, the first of each epoch, and those after a gradient goes missing.

    The second step is the first that can use something left over from another.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._audit = GradientAudit(trainer.lightning_module, name_prefix(trainer.lightning_module))
        self._steps_to_watch = 2
        self._epoch = -1
        self._watched = False
        self._stepped = False
        self._evaluated = False
        self._with_gradient: set[int] = set()
        self._unused: set[int] = set()
        self._warned = False
        self._at_start: list[Tensor] = []

    def training_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._note_start()
        if self._stepped:
            self._audit.forget()
            self._watched = self._stepped = False
        if self._epoch != self._trainer.current_epoch:
            self._epoch = self._trainer.current_epoch
            self._steps_to_watch = max(self._steps_to_watch, 1)
        if not self._steps_to_watch:
            return step(*args, **kwargs)
        self._steps_to_watch -= 1
        self._watched = True
        with self._audit.watching():
            output = step(*args, **kwargs)
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if self._trainer.lightning_module.automatic_optimization and isinstance(loss, Tensor):
                self.before_backward(loss)
        return output

    def evaluation_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The first call is the one that fills caches."""
        if self._evaluated:
            return step(*args, **kwargs)
        self._evaluated = True
        self._note_start()
        with self._audit.watching(training=False):
            return step(*args, **kwargs)

    def before_backward(self, loss: Tensor) -> None:
        self._audit.note_loss(loss, self._optimized())

    def after_backward(self, borrowed: Collection[int] = ()) -> None:
        """Note what arrived now, before a penalty gives a gradient to weights that the loss does not reach."""
        self._with_gradient = {
            id(parameter)
            for optimizer in self._trainer.optimizers
            for parameter in optimized_parameters(optimizer)
            if parameter.grad is not None and id(parameter) not in borrowed
        }

    def fault(self, optimizer: Optimizer) -> str | None:
        """The message of the error, if this optimizer is about to step a parameter that is cut off from the loss."""
        self._stepped = True
        trainable = {id(parameter) for parameter in optimized_parameters(optimizer) if parameter.requires_grad}
        missing = trainable - self._with_gradient
        if not self._watched:
            if missing - self._unused:
                self._steps_to_watch = _STEPS_TO_FIND_CAUSE
            return None
        names = {name: id(weight) for name, weight in self._audit.parameters().items() if id(weight) in trainable}
        try:
            self._audit.check([name for name, key in names.items() if key in missing], names)
        except GradientError as error:
            return str(error)
        self._unused |= missing
        return self._left_out_fault()

    def _note_start(self) -> None:
        self._at_start = self._at_start or list(self._trainer.lightning_module.parameters())

    def _optimized(self) -> set[int]:
        return {id(weight) for optimizer in self._trainer.optimizers for weight in optimized_parameters(optimizer)}

    def _left_out_fault(self) -> str | None:
        """Leaving a parameter out of the optimizer may be a choice, but not if it did not exist at the time."""
        optimized, known = self._optimized(), set(map(id, self._at_start))
        parameters = self._audit.parameters()
        names = [name for name, weight in parameters.items() if weight.grad is not None and id(weight) not in optimized]
        if late := [name for name in names if id(parameters[name]) not in known]:
            return (
                f"{some_of(late)} came to exist after the optimizer was made, so nothing updates it.\n"
                "Create it in __init__ or setup, or use a lazy layer such as nn.LazyLinear."
            )
        if names and not self._warned:
            self._warned = True
            warnings.warn(
                f"No optimizer holds {some_of(names)}, so the gradients are computed but never applied.\n"
                "Give them to the optimizer, use Unfreeze to start training them later, or freeze them.",
                FineTuneWarning,
                stacklevel=2,
            )
        return None
