"""Checked gradients for hand-written loops."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from lightning_finetune.audit.cuts.evidence import Evidence
from lightning_finetune.audit.nonfinite import is_finite, origin_in_gradients, origin_in_weights
from lightning_finetune.autograd.norms import total_norm
from lightning_finetune.errors import ConfigError, FineTuneWarning, GradientError

_COLLECTING: ContextVar[frozenset[int]] = ContextVar("parameters whose gradients are collected", default=frozenset())


class GradientCollection:
    """What `collect_gradients` yields."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self.finite = True
        """Whether the gradients are free of NaN and infinity. Skip the optimizer step when they are not."""

    def backward(self, tensor: Tensor) -> None:
        """Add the gradients of `tensor`, summed if it is not a scalar. Raises if a parameter is cut off from it."""
        with torch.enable_grad():
            loss = tensor.sum() if tensor.dim() else tensor
        self._evidence.note_loss(loss)
        loss.backward()
        parameters = self._evidence.parameters()
        missing = [name for name, weight in parameters.items() if weight.requires_grad and weight.grad is None]
        self._evidence.check(missing)
        self.finite = is_finite(total_norm(self.gradients().values()))
        if not self.finite:
            origin = origin_in_weights(parameters) or origin_in_gradients(parameters, loss_is_finite=is_finite(loss))
            message = f"The gradient is NaN or infinite.\n{origin}\nCall zero() and leave out the optimizer step."
            warnings.warn(message, FineTuneWarning, stacklevel=2)
        self._evidence.next_step()

    def gradients(self) -> dict[str, Tensor]:
        """The gradient of each parameter that has one, by name. These are the `.grad` tensors, not copies."""
        return {name: weight.grad for name, weight in self._evidence.parameters().items() if weight.grad is not None}

    def zero(self) -> None:
        """Drop all gradients, NaN included. An optimizer step then changes nothing, even with momentum."""
        for parameter in self._evidence.parameters().values():
            parameter.grad = None
        self.finite = True


@contextmanager
def collect_gradients(model: nn.Module) -> Iterator[GradientCollection]:
    """Switch gradients on for the block, and check each backward pass. Call the model inside the block.

    The grad mode from before comes back whatever happens.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"collect_gradients takes the model, a torch.nn.Module, not a {type(model).__name__}.")
    parameters = frozenset(map(id, model.parameters()))
    if parameters & _COLLECTING.get():
        raise GradientError(
            "collect_gradients is already collecting for this model, and two blocks would mix their gradients.\n"
            "Use the object of the outer block."
        )
    evidence = Evidence(model)
    token = _COLLECTING.set(parameters | _COLLECTING.get())
    try:
        with torch.inference_mode(False), torch.enable_grad(), evidence.watching():
            yield GradientCollection(evidence)
    finally:
        _COLLECTING.reset(token)
