"""An in-place change of a tensor that the backward pass needs. torch refuses it, but far from the line."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.autograd.graphs import nodes_behind
from lightning_finetune.autograd.memory import changes_of, memory_of, spoiled_tensors
from lightning_finetune.autograd.watching import Call, writes_first_argument
from lightning_finetune.errors import GradientError
from lightning_finetune.introspect.nested import tensors_in
from lightning_finetune.introspect.sites import Site

_REFUSAL = re.compile(r"modified by an inplace operation: \[\S+ (\[.*?\])\].*expected version (\d+)", re.DOTALL)
_OPERATORS = {"add_": "+=", "sub_": "-=", "mul_": "*=", "div_": "/=", "__setitem__": "x[...] ="}


class _Change(NamedTuple):
    count: int  # type: ignore[assignment]
    function: str
    site: Site


class InPlace(Check):
    name = "in-place"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._changes = WeakIdKeyDictionary()  # storage -> its changes in a watched step
        self._loss: Tensor | None = None

    def after_call(self, call: Call, result: Any) -> None:
        written = [tensor for tensor in _written_by(call) if memory_of(tensor) and not tensor.is_inference()]
        site = call.site() if written else Site("", None)
        for tensor in written:
            change = _Change(changes_of(tensor), call.name, site)
            self._changes.setdefault(tensor.untyped_storage(), []).append(change)

    def before_backward(self, loss: Tensor) -> None:
        self._loss = loss

    def after_backward(self) -> None:
        self._loss = None

    def after_batch(self) -> None:
        self._changes.clear()

    def explain(self, error: Exception) -> GradientError | None:
        refusal = _REFUSAL.search(str(error))
        if refusal is None:
            return None
        shape, expected = refusal[1], int(refusal[2])
        spoiled = spoiled_tensors(nodes_behind(self._loss)) if self._loss is not None else []
        tensor = next((tensor for tensor in spoiled if str(list(tensor.shape)) == shape and memory_of(tensor)), None)
        if tensor is None:
            return GradientError(_describe(shape, None))
        changes = [change for change in self._changes.get(tensor.untyped_storage(), []) if change.count > expected]
        change = changes[0] if changes else None
        self.culprit = change.site if change else None
        weights = [weight for weight in self.model.parameters() if memory_of(weight) == memory_of(tensor)]
        if not weights:
            return GradientError(_describe(shape, change))
        return GradientError(
            f"'{self.names_of(weights)[0]}' was changed in place{change.site.at if change else ''} between the forward "
            "pass and a backward pass that needs it, as an optimizer's step does.\n"
            "Run all backward passes before the change, or compute the second loss after it."
        )


def _written_by(call: Call) -> Iterator[Tensor]:
    if call.kwargs.get("inplace") or writes_first_argument(call.name):
        yield from tensors_in(call.args[:1])
    yield from tensors_in(call.kwargs.get("out"))


def _describe(shape: str, change: _Change | None) -> str:
    problem = f"A tensor of shape {shape} that the backward pass needs was changed in place"
    if change is None:
        return (
            f"{problem}.\nLook for +=, x[...] =, inplace=True or a method that ends in an underscore. "
            "torch.autograd.detect_anomaly() shows where the tensor was made."
        )
    where = f" in {change.site.part}" if change.site.module else ""
    how = _OPERATORS.get(change.function, change.function)
    if not writes_first_argument(change.function):
        fix = "Pass inplace=False"
    elif change.function in _OPERATORS and change.function != "__setitem__":
        fix = f"Write x = x {how[0]} y"
    else:
        fix = "Change a clone()"
    return f"{problem}, by `{how}`{where}{change.site.at}.\n{fix}, which leaves the old value for the backward pass."
