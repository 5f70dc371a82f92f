"""Finding where a NaN or an infinity began."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_finetune.autograd.norms import local_values
from lightning_finetune.autograd.parameters import plain_name, some_of
from lightning_finetune.autograd.snapshots import BufferSnapshot, RandomState, leaving_no_trace
from lightning_finetune.autograd.watching import Watcher, function_name
from lightning_finetune.introspect.nested import map_batch, tensors_in

# Bounds the memory where manual optimization steps rarely, or never through Lightning.
_MAX_BATCHES = 64


@dataclass
class _Batch:
    data: Any
    repeat: Callable[[], Any] | None
    random_state: RandomState
    losses: list[Tensor] = field(default_factory=list)


class StepRecord:
    """What the batches of one optimizer step left behind, kept until the step is known to be finite."""

    def __init__(self, model: nn.Module, prefix: str, device: torch.device) -> None:
        self._model, self._prefix, self._device = model, prefix, device
        self._batches: deque[_Batch] = deque(maxlen=_MAX_BATCHES)
        self.buffers = BufferSnapshot(model)

    def add_batch(self, data: Any, repeat: Callable[[], Any] | None) -> None:
        """`repeat` computes the batch's loss again, where that is safe."""
        self._batches.append(_Batch(data, repeat, RandomState(self._device)))

    def add_loss(self, loss: Tensor) -> None:
        self._batches[-1].losses.append(loss.detach())

    def has_loss(self) -> bool:
        return any(batch.losses for batch in self._batches)

    def loss_is_finite(self) -> bool:
        return self._broken_batch() is None

    def origin_before_backward(self) -> str | None:
        """Where the NaN began, if this process's data, weights or forward pass show it."""
        broken = self._broken_batch()
        for batch in [broken] if broken else self._batches:
            if origin := origin_in_batch(batch.data, count_infinity=False):
                return origin
        origin = origin_in_weights(self._parameters())
        if origin or broken is None:
            return origin
        return (
            self._origin_in_forward(broken)
            or origin_in_batch(broken.data, count_infinity=True)
            or origin_in_gradients({}, loss_is_finite=False)
        )

    def origin_in_backward(self) -> str:
        return origin_in_gradients(self._parameters(), loss_is_finite=self.has_loss() or None)

    def _parameters(self) -> dict[str, Tensor]:
        return {plain_name(name, self._prefix): weight for name, weight in self._model.named_parameters()}

    def _broken_batch(self) -> _Batch | None:
        return next((batch for batch in self._batches if not all(map(is_finite, batch.losses))), None)

    def _origin_in_forward(self, batch: _Batch) -> str | None:
        """Run the batch again up to its first NaN. What comes after that, such as metrics, does not run twice."""
        if batch.repeat is None:
            return None
        finder = _NanFinder(self._model, self._prefix)
        # This is only a search for a better message, so a step that cannot be repeated must not end the training.
        with leaving_no_trace(self._model), suppress(Exception, _Found), finder.watching():
            batch.random_state.restore()
            batch.repeat()
        return finder.origin


def is_finite(tensor: Tensor) -> bool:
    return is_lazy(tensor) or bool(local_values(tensor.detach()).isfinite().all())


def count_of(test: Callable[[Tensor], Tensor], tensor: Tensor) -> int:
    return 0 if is_lazy(tensor) else int(test(local_values(tensor.detach())).sum())


def origin_in_batch(batch: Any, *, count_infinity: bool) -> str | None:
    """An infinity in a batch may be a mask, so it is blamed only when nothing else is."""
    found = []

    def visit(path: str, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() and not is_finite(tensor):
            has_nan = bool(local_values(tensor).isnan().any())
            if has_nan or count_infinity:
                found.append(f"It began in the data: {path} holds {'NaN' if has_nan else 'an infinity'}.")
        return tensor

    map_batch(batch, visit)
    return found[0] if found else None


def origin_in_weights(parameters: Mapping[str, Tensor]) -> str | None:
    """Minus infinity is taken for a mask."""
    broken = [name for name, each in parameters.items() if count_of(lambda x: x.isnan() | (x.real == torch.inf), each)]
    return f"It began in the weights: {some_of(broken)} held NaN or an infinity before this step." if broken else None


def origin_in_gradients(parameters: Mapping[str, Tensor], *, loss_is_finite: bool | None) -> str:
    broken = [name for name, weight in parameters.items() if weight.grad is not None and not is_finite(weight.grad)]
    if loss_is_finite is None:
        return "It began in the forward or the backward pass. Call self.manual_backward(loss) to learn in which."
    if not loss_is_finite:
        return "It began in the forward pass: the loss is not finite."
    if not broken:
        return "Each gradient is finite, but they are so large that their norm overflows."
    return (
        f"It began in the backward pass, since the loss is finite. The last parameter that it reached is "
        f"'{broken[-1]}': look there and just after it for sqrt, log, a norm or a division at zero."
    )


class _Found(BaseException):
    """Not an Exception, so that the step's own handlers let it pass."""


class _NanFinder(Watcher):
    origin: str | None = None

    def handle(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = function_name(function).strip("_")
        given_finite = all(map(is_finite, tensors_in((args, kwargs))))
        result = function(*args, **kwargs)
        broken = [tensor for tensor in tensors_in(result) if not is_finite(tensor)]
        is_on_purpose = any(word in name for word in ("empty", "full", "fill", "tensor", "where"))
        if not broken or is_on_purpose:
            return result
        has_nan = any(local_values(tensor).isnan().any() for tensor in broken)
        if given_finite or (has_nan and self.origin is None):
            site = self.site()
            self.origin = (
                f"It began in {site.part if site.module else 'the step'}{site.at}, "
                f"where `{name}` gave {'NaN' if has_nan else 'an infinity'}."
            )
        is_loss = any(tensor.dim() == 0 and tensor.requires_grad for tensor in broken)
        if has_nan or is_loss:
            raise _Found
        return result
