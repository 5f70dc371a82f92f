"""Checked gradients for hand-written loops."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from lightning_finetune.audit.checks.updates.non_finite import NonFinite
from lightning_finetune.audit.findings import Fault, OnFault
from lightning_finetune.audit.loop import PlainLoop
from lightning_finetune.audit.nonfinite import is_finite, origin_in_gradients, origin_in_weights
from lightning_finetune.audit.session import Options
from lightning_finetune.audit.watch import Watch
from lightning_finetune.autograd.norms import total_norm
from lightning_finetune.autograd.parameters import plain_name
from lightning_finetune.errors import ConfigError, GradientError

_COLLECTING: ContextVar[frozenset[int]] = ContextVar("parameters whose gradients are collected", default=frozenset())


class GradientCollection:
    """What `collect_gradients` yields."""

    def __init__(self, session: Watch) -> None:
        self._session = session
        self.findings = session.findings
        self.finite = True
        """Whether the gradients are free of NaN and infinity. Skip the optimizer step when they are not."""

    def backward(self, tensor: Tensor) -> None:
        """Add the gradients of `tensor`, summed if it is not a scalar. Raises if a parameter is cut off from it."""
        with torch.enable_grad():
            loss = tensor.sum() if tensor.dim() else tensor
        loss.backward()
        reporter, parameters = self._session.reporter, self._parameters()
        reporter.report(self._session.cuts.immediate_fault())
        self.finite = is_finite(total_norm(self.gradients().values()))
        if not self.finite:
            origin = origin_in_weights(parameters) or origin_in_gradients(parameters, loss_is_finite=is_finite(loss))
            message = f"The gradient is NaN or infinite.\n{origin}\nCall zero() and leave out the optimizer step."
            reporter.report(Fault(NonFinite.name, message, is_proven=False))

    def gradients(self) -> dict[str, Tensor]:
        """The gradient of each parameter that has one, by name. These are the `.grad` tensors, not copies."""
        return {name: weight.grad for name, weight in self._parameters().items() if weight.grad is not None}

    def zero(self) -> None:
        """Drop all gradients, NaN included. An optimizer step then changes nothing, even with momentum."""
        for parameter in self._parameters().values():
            parameter.grad = None
        self.finite = True

    def _parameters(self) -> dict[str, Tensor]:
        return {plain_name(name): weight for name, weight in self._session.loop.model.named_parameters()}


@contextmanager
def collect_gradients(
    model: nn.Module, *, ignore: Iterable[str] = (), skip: Iterable[str] = (), on_fault: OnFault = "raise"
) -> Iterator[GradientCollection]:
    """Switch gradients on for the block, and check each backward pass. Call the model inside the block.

    The grad mode from before comes back whatever happens. The other arguments are those of `watch`.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"collect_gradients takes the model, a torch.nn.Module, not a {type(model).__name__}.")
    parameters = frozenset(map(id, model.parameters()))
    if parameters & _COLLECTING.get():
        raise GradientError(
            "collect_gradients is already collecting for this model, and two blocks would mix their gradients.\n"
            "Use the object of the outer block."
        )
    session = Watch(PlainLoop(model), Options.of(ignore, skip, on_fault), watches_every_step=True)
    token = _COLLECTING.set(parameters | _COLLECTING.get())
    try:
        with torch.inference_mode(False), torch.enable_grad(), session.following():
            yield GradientCollection(session)
    finally:
        _COLLECTING.reset(token)
