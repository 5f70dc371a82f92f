"""The model's own answers, what they cost, and how far a file's answers are from them."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_finetune.errors import ExportError
from lightning_finetune.export.failures import failure_from
from lightning_finetune.export.model.calls import Arguments, FileSignature, Inputs, output_tensors
from lightning_finetune.export.model.copying import ModelCopies, OperatorWatch
from lightning_finetune.introspect.nested import tensors_in

# Work is counted in multiply-adds of a matrix product. Calling an operator and writing an element cost about this many.
_PER_OPERATOR, _PER_ELEMENT = 200_000, 20
_FIRST_MATRIX = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
TOLERANCE = 1e-4
# Single precision has about seven digits, so above this magnitude a difference counts in proportion.
_ABSOLUTE_UP_TO = 10.0
# And so it does for an output that is smaller than this throughout, which any other small output would match.
_ABSOLUTE_FROM = 0.01
_ELEMENTS_AT_A_TIME = 2**20


class Cost(NamedTuple):
    """Of one call. It is counted and not timed, so that a slow machine tries the same inputs."""

    operations: float
    largest_tensor: float

    def times(self, factor: float) -> "Cost":
        return Cost(self.operations * factor, self.largest_tensor * factor)

    def fits(self, budget: "Cost") -> bool:
        return self.operations <= budget.operations and self.largest_tensor <= budget.largest_tensor


UNLIMITED = Cost(float("inf"), float("inf"))


class TooCostly(BaseException):
    """No Exception, so that a model's `except` cannot hide it."""


class CostMeter(OperatorWatch):
    """Adds up the work, and stops the call before the operator that would exceed the budget, where it can tell."""

    def __init__(self, budget: Cost) -> None:
        super().__init__(lambda schema, args, _: self._add(*_products(schema.name.rpartition("::")[2], args)))
        self.cost, self._budget = Cost(0, 0), budget

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        elements = 0 if func.is_view else sum(tensor.numel() for tensor in tensors_in(result))
        per_element = _PER_ELEMENT
        if func._schema.name == "aten::convolution":
            per_element += args[1].numel() // max(1, len(args[1]))
        self._add(_PER_OPERATOR + elements * per_element, elements)
        return result

    def _add(self, operations: int, elements: int) -> None:
        self.cost = Cost(self.cost.operations + operations, max(self.cost.largest_tensor, elements))
        if not self.cost.fits(self._budget):
            raise TooCostly


def _products(name: str, args: Any) -> tuple[int, int]:
    """The multiply-adds and the result's elements of the operators whose work outgrows their arguments."""
    if name in _FIRST_MATRIX and not args[_FIRST_MATRIX[name]].is_nested:
        left, right = args[_FIRST_MATRIX[name] :][:2]
        return left.numel() * right.size(-1), left.shape[:-1].numel() * right.size(-1)
    if name.startswith("_scaled_dot_product") and not args[0].is_nested:
        # Other runtimes hold all scores at once.
        query, key = args[:2]
        scores = query.shape[:-1].numel() * key.size(-2)
        return scores * (2 * query.size(-1) + _PER_ELEMENT), scores
    if name == "mkldnn_rnn_layer":
        return args[0].shape[:-1].numel() * (args[1].numel() + args[2].numel()), 0
    return 0, 0


@dataclass(frozen=True, eq=False)
class Probe:
    """An input, and what the model returns for it."""

    label: str
    inputs: Inputs
    expected: list[Tensor]
    derived: bool
    cost: Cost | None = None
    has_missing_values: bool = False
    """Whether we have put NaN or infinity into it. Then only the finite part of the model's answer counts."""

    def size(self, dimension: tuple[int, int]) -> int:
        return self.inputs[dimension[0]].size(dimension[1])


def peak(tensor: Tensor) -> float:
    """The largest finite magnitude."""
    if tensor.numel() == 0 or not (tensor.is_floating_point() or tensor.is_complex()):
        return 0.0
    return float(tensor.abs().nan_to_num_(0.0, 0.0).max())


def difference(actual: Sequence[Tensor], expected: Sequence[Tensor], peaks: Sequence[float] = ()) -> tuple[float, str]:
    """The largest difference between two outputs, and the same in words. `peaks` has each tensor's usual magnitude."""
    if len(actual) != len(expected):
        return math.inf, f"returns {len(actual)} tensors instead of {len(expected)}"
    largest = 0.0
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return math.inf, f"returns {got.dtype} {list(got.shape)} instead of {wanted.dtype} {list(wanted.shape)}"
        if not torch.equal(got, wanted):
            pieces = gaps(got, wanted, peaks[index] if index < len(peaks) else 0.0)
            largest = max([largest, *(float(piece.max()) for piece in pieces)])
    return largest, f"is off by {largest:.2g}"


def gaps(got: Tensor, wanted: Tensor, usual_peak: float) -> Iterator[Tensor]:
    """The difference in each element, as the tolerance counts it, in flat pieces."""
    floor = min(1.0, max(usual_peak, peak(wanted)) / _ABSOLUTE_FROM) if 0 < usual_peak < _ABSOLUTE_FROM else 1.0
    wide = torch.promote_types(got.dtype, torch.float64)
    is_whole = not (wanted.is_floating_point() or wanted.is_complex())
    for ours, theirs in zip(*(each.flatten().split(_ELEMENTS_AT_A_TIME) for each in (got, wanted)), strict=True):
        scale = 1 if is_whole else (theirs.abs().double() / _ABSOLUTE_UP_TO).clamp(min=floor)
        found = ((ours.to(wide) - theirs.to(wide)).abs() / scale).nan_to_num(math.inf, math.inf)
        yield found.masked_fill((ours == theirs) | (ours.isnan() & theirs.isnan()), 0)


class _PackedWidthCheck(TorchFunctionMode):
    """torch does not check the width of an LSTM's packed input, and oneDNN then reads beyond the weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.lstm and isinstance(args[1], Tensor) and args[0].size(-1) != args[3][0].size(-1):
            raise RuntimeError(f"The LSTM takes {args[3][0].size(-1)} features, not {args[0].size(-1)}.")
        return func(*args, **(kwargs or {}))


class Reference:
    """Runs a fresh copy of the model on each input, since a call may change a model for good, as it does Swin."""

    def __init__(self, copies: ModelCopies, example: Arguments, label: str = "the example") -> None:
        self.copies, self.signature = copies, FileSignature.of(copies.untouched, example)
        self.slowest_call = 0.0
        self._has_lstm = any(isinstance(module, nn.LSTM) for module in copies.untouched.modules())
        self.example = self.given(label, self.signature.example_inputs())
        if not self.example.expected:
            raise ExportError("The model returns no tensor. Return a tensor, or a tuple, dict or dataclass of them.")

    def call(self, model: nn.Module, inputs: Inputs) -> Any:
        """The model's output, as it returns it."""
        started = time.perf_counter()
        with torch.no_grad(), _PackedWidthCheck() if self._has_lstm else nullcontext():
            output = self.signature.call(model, [tensor.clone() for tensor in inputs])
        self.slowest_call = max(self.slowest_call, time.perf_counter() - started)
        return output

    def tensors(self, model: nn.Module, inputs: Inputs) -> list[Tensor]:
        return [tensor.detach().clone() for tensor in output_tensors(self.call(model, inputs)).values()]

    def given(self, label: str, inputs: Inputs) -> Probe:
        """A probe from the user, which the model has to accept."""
        try:
            return Probe(label, inputs, self.copies.run(lambda model: self.tensors(model, inputs)), derived=False)
        except Exception as error:
            raise ExportError(
                f"The model itself fails on {label} ({self.signature.describe(inputs)}): {failure_from(error)}\n"
                "Give the arguments in forward's order, or by name in a mapping. The model runs on the CPU, in eval "
                "mode."
            ) from error

    def derived(
        self, label: str, inputs: Inputs, budget: Cost | None = None, *, has_missing_values: bool = False
    ) -> Probe | None:
        """A probe of ours, or None if the model rejects the input with an error, or with a NaN of its own making.

        Where we have put in missing values, any finite part of the answer will do.
        With a `budget` the work is measured, and more than that raises TooCostly.
        """

        def answered(model: nn.Module) -> Probe:
            with nullcontext() if budget is None else CostMeter(budget) as meter:
                expected = self.tensors(model, inputs)
            return Probe(label, inputs, expected, True, meter and meter.cost, has_missing_values)

        try:
            probe = self.copies.run(answered)
        except Exception:
            return None
        if has_missing_values:
            return probe if any(tensor.isfinite().any() for tensor in probe.expected) else None
        return None if _has_nan(probe.expected) and not _has_nan(self.example.expected) else probe


def answer(copies: ModelCopies, call: Arguments, label: str = "") -> list[Tensor]:
    """The model's output on a call. Raises ExportError if it fails."""
    return Reference(copies, call, label).example.expected


def _has_nan(tensors: Sequence[Tensor]) -> bool:
    return any(bool(tensor.isnan().any()) for tensor in tensors)
