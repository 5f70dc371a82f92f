"""Gradients that are clipped while they still carry the scale of an fp16 loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor
from torch.amp import GradScaler
from torch.utils.weak import WeakIdKeyDictionary

from lightning_finetune.audit.checks.check import Check, are_plain
from lightning_finetune.audit.checks.updates.loss_scaler import unscaling_scaler
from lightning_finetune.autograd.watching import Call, Watcher, function_name, unwatched
from lightning_finetune.introspect.nested import tensors_in
from lightning_finetune.introspect.sites import Site, frames, module_of

_CLAMPS = frozenset({"clamp_", "clip_"})
_USED_BY_TORCH = frozenset({"_foreach_mul_", "mul_", "_foreach_clamp_max_"})
_PASSES_TO_WATCH = 8
_LEAST_LIMIT = 0.01  # in the unit of the unscaled gradients: above it, the limit may have been scaled too


class _Clip(NamedTuple):
    limit: float
    site: Site


class _Calls(Watcher):
    def __init__(self, check: Check) -> None:
        super().__init__(check.model, check.loop.prefix)
        self._check = check

    def handle(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Call(function, function_name(function), args, kwargs, self.site)
        with unwatched():
            self._check.before_call(call)
        return call.run()


class ClipBeforeUnscale(Check):
    name = "clip-before-unscale"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._clipped = WeakIdKeyDictionary()  # the storage of a gradient -> its clip
        self._passes = 0
        self._has_unscaled = False

    @contextmanager
    def while_scaled(self, scaler: GradScaler) -> Iterator[None]:
        self._passes += 1
        if self._passes > _PASSES_TO_WATCH:
            yield
            return
        with _Calls(self):
            yield
        gradients = (weight.grad for weight in self.model.parameters() if are_plain(weight.grad))
        clips = (self._clipped.get(each.untyped_storage()) for each in gradients if each is not None)
        if self._clipped and not self._has_unscaled and (clip := next(filter(None, clips), None)):
            self._judge(clip, scaler.get_scale())

    def before_call(self, call: Call) -> None:
        if scaler := unscaling_scaler(call):
            self._has_unscaled = True
            clips = (self._clipped.pop(storage, None) for storage in _storages(call))
            if clip := next(filter(None, clips), None):
                self._judge(clip, scaler.get_scale())
        elif (call.name in _CLAMPS or call.name in _USED_BY_TORCH) and (limit := _limit(call)):
            self._clipped.update(dict.fromkeys(_storages(call), _Clip(limit, call.site())))

    def before_backward(self, loss: Tensor) -> None:
        self._clipped.clear()
        self._has_unscaled = False

    def _judge(self, clip: _Clip, scale: float) -> None:
        if scale > 1 and clip.limit < _LEAST_LIMIT * scale:
            fix = "Call scaler.unscale_(optimizer) before clipping."
            if self.loop.is_lightning:
                fix = "Clip in on_before_optimizer_step, which comes after the unscaling."
            self.stop(
                f"The gradients are clipped to {clip.limit:g}{clip.site.at} before the loss scaler unscales them, so "
                f"the real limit is {scale:g} times as low.\n{fix}",
                clip.site,
            )


def _storages(call: Call) -> list[Any]:
    return [tensor.untyped_storage() for tensor in tensors_in(call.args[:1]) if are_plain(tensor)]


def _limit(call: Call) -> float | None:
    """The limit, if the call clips: by hand, or for one of torch's functions, whose argument it then is."""
    limit = call.argument(2, "max") if call.name in _CLAMPS else None
    for frame, _ in frames():
        if module_of(frame) == "torch.nn.utils.clip_grad":
            limit = frame.f_locals.get("max_norm", frame.f_locals.get("clip_value"))
            break
    return float(limit) if isinstance(limit, int | float) else None
