"""What a check is: a small class that overrides the few hooks it needs, and warns once."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node
from torch.optim import Optimizer

from lightning_finetune.audit.loop import Loop
from lightning_finetune.autograd.graphs import nodes_behind
from lightning_finetune.autograd.memory import memory_of
from lightning_finetune.autograd.parameters import plain_name
from lightning_finetune.autograd.watching import Call, Watcher, unwatched
from lightning_finetune.errors import FineTuneError, FineTuneWarning
from lightning_finetune.introspect.sites import Site


class Check:
    """The first three hooks run in watched steps only. The others run in every step, and must not wait for the device.

    A check changes no value, and draws no random number.
    """

    stages: tuple[str, ...] = ("training",)
    """The watched steps that it sees: of "training", "validation", "test" and "predict"."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.model = loop, loop.model
        self.has_warned = False

    def watching(self, batch: Any) -> AbstractContextManager[Any]:
        return nullcontext()

    def before_call(self, call: Call) -> None: ...

    def after_call(self, call: Call, result: Any) -> None: ...

    def before_backward(self, loss: Tensor) -> None: ...

    def after_backward(self) -> None: ...

    def before_update(self, optimizer: Optimizer) -> None: ...

    def after_update(self, optimizer: Optimizer) -> None: ...

    def after_batch(self) -> None: ...

    def after_epoch(self) -> None: ...

    def after_training(self) -> None: ...

    def explain(self, error: Exception) -> FineTuneError | None:
        """An error that names the cause, to raise in place of one of torch's."""
        return None

    def warn(self, message: str) -> None:
        is_first, self.has_warned = not self.has_warned, True
        if is_first and self.loop.rank == 0:
            warnings.warn(message, FineTuneWarning, stacklevel=2)

    def names_of(self, weights: Sequence[Tensor]) -> list[str]:
        names = {id(weight): plain_name(name, self.loop.prefix) for name, weight in self.model.named_parameters()}
        return [names.get(id(weight), f"a tensor of shape {list(weight.shape)}") for weight in weights]

    def site_of(self, error: Exception) -> Site:
        return Watcher(self.model, self.loop.prefix).site(error)


class LossCheck(Check):
    """A check of calls that are wrong only if they go into the loss, and not if they are only logged."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._suspects: dict[Node, str] = {}

    def suspect(self, result: Tensor, message: str) -> None:
        if result.grad_fn is not None:
            self._suspects[result.grad_fn] = message

    def before_backward(self, loss: Tensor) -> None:
        nodes = nodes_behind(loss) if self._suspects else set()
        for node, message in self._suspects.items():
            if node in nodes:
                self.warn(message)

    def after_batch(self) -> None:
        self._suspects.clear()


def are_plain(*values: Any) -> bool:
    """Whether all are dense tensors with elements, which any function takes."""
    with unwatched():  # so that a subclass which only adds attributes gives a plain tensor
        return all(isinstance(value, Tensor) and value.numel() and memory_of(value.detach()) for value in values)
