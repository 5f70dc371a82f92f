"""The model's own answers, and how far a file's answers are from them."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_finetune.errors import ExportError
from lightning_finetune.export.copying import copy_model
from lightning_finetune.export.diagnosis import summarize
from lightning_finetune.export.signature import Inputs, Signature, output_tensors

TOLERANCE = 1e-4
# Single precision has about seven digits, so above this magnitude a difference counts in proportion.
_ABSOLUTE_UP_TO = 10.0


@dataclass(frozen=True, eq=False)
class Probe:
    """An input, and what the model returns for it."""

    label: str
    inputs: Inputs
    expected: list[Tensor]
    derived: bool


def difference(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> tuple[float, str]:
    """The largest difference between two outputs, and the same in words."""
    if len(actual) != len(expected):
        return math.inf, f"returns {len(actual)} tensors instead of {len(expected)}"
    largest = 0.0
    for got, wanted in zip(actual, expected, strict=True):
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return math.inf, f"returns {got.dtype} {list(got.shape)} instead of {wanted.dtype} {list(wanted.shape)}"
        if got.numel() == 0:
            continue
        wide = torch.promote_types(got.dtype, torch.float64)
        scale = (wanted.abs() / _ABSOLUTE_UP_TO).clamp(min=1) if wanted.is_floating_point() else 1
        gaps = ((got.to(wide) - wanted.to(wide)).abs() / scale).nan_to_num(math.inf, math.inf)
        same = (got == wanted) | (got.isnan() & wanted.isnan())
        largest = max(largest, float(gaps.masked_fill(same, 0).max()))
    return largest, f"is off by {largest:.2g}"


class Reference:
    """Runs a copy of the model that no route touches."""

    def __init__(self, model: nn.Module, signature: Signature, example: Inputs) -> None:
        self.signature = signature
        self.slowest_call = 0.0
        self._untouched = model
        self.forget()
        self.example = self.given("the example", example)
        if not self.example.expected:
            raise ExportError("The model returns no tensor. Return a tensor, or a tuple, dict or dataclass of them.")

    def forget(self) -> None:
        """Drop what earlier inputs have left in the copy."""
        self._model = copy_model(self._untouched)

    def output(self, inputs: Inputs) -> object:
        """The model's output, as it returns it."""
        started = time.perf_counter()
        with torch.no_grad():
            output = self.signature.call(self._model, [tensor.clone() for tensor in inputs])
        self.slowest_call = max(self.slowest_call, time.perf_counter() - started)
        return output

    def _tensors(self, inputs: Inputs) -> list[Tensor]:
        return [tensor.detach().clone() for tensor in output_tensors(self.output(inputs)).values()]

    def given(self, label: str, inputs: Inputs) -> Probe:
        """A probe from the user, which the model has to accept."""
        try:
            return Probe(label, inputs, self._tensors(inputs), derived=False)
        except Exception as error:
            raise ExportError(
                f"The model itself fails on {label} ({self.signature.describe(inputs)}): {summarize(error)}\n"
                "Give the tensors in the order of forward's arguments. The model runs on the CPU, in eval mode."
            ) from error

    def derived(self, label: str, inputs: Inputs) -> Probe | None:
        """A probe of ours, or None if the model rejects the input with an error, or with a NaN of its own making."""
        try:
            expected = self._tensors(inputs)
        except Exception:
            return None
        if _has_nan(expected) and not _has_nan(self.example.expected):
            return None
        return Probe(label, inputs, expected, derived=True)

    def require_repeatable(self, probe: Probe) -> None:
        gap, words = difference(self._tensors(probe.inputs), probe.expected)
        if gap > TOLERANCE:
            raise ExportError(
                f"Called twice on the same input in eval mode, the model {words}, so no file can be verified.\n"
                "Pass training=self.training to F.dropout, draw random numbers only while training, and keep no state "
                "between calls."
            )

    def rounding(self, probe: Probe) -> float:
        """How far rounding alone moves the model's answer: its distance from that in double precision."""
        try:
            inputs = [tensor.double() if tensor.is_floating_point() else tensor.clone() for tensor in probe.inputs]
            with torch.no_grad():
                exact = output_tensors(self.signature.call(copy_model(self._model).double(), inputs)).values()
            gap, _ = difference([a.to(b.dtype) for a, b in zip(exact, probe.expected, strict=True)], probe.expected)
        except Exception:
            return 0.0
        return gap if gap < 10 * TOLERANCE else 0.0


def _has_nan(tensors: Sequence[Tensor]) -> bool:
    return any(bool(tensor.isnan().any()) for tensor in tensors)
