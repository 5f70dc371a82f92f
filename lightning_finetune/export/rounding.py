"""Tells rounding from a fault: an element of a file's answer may be off only as far as the model's own is uncertain."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from lightning_finetune.export.reference import TOLERANCE, Probe, Reference, gaps, peak

_LARGEST_ON_GIVEN, _LARGEST_ON_DERIVED = 10 * TOLERANCE, 100 * TOLERANCE
_SHARE_OF_PEAK = 0.01
_TIMES_THE_MODELS = 10
# In any one answer, some elements round well by luck.
_MOST_ROUNDINGS = 16


def is_rounding(
    outputs: Sequence[Tensor], probe: Probe, reference: Reference, peaks: Sequence[float], tolerance: float
) -> bool:
    """Whether the model's own rounding explains each element that is beyond the tolerance. The shapes must agree."""
    errors = {}
    for index, (got, wanted) in enumerate(zip(outputs, probe.expected, strict=True)):
        gap = torch.cat(list(gaps(got, wanted, peaks[index]))).view(wanted.shape)
        if not (gap > tolerance).any():
            continue
        if not (wanted.is_floating_point() or wanted.is_complex()):
            return False
        error = errors[index] = (got - wanted).abs().where(gap > tolerance, 0)
        # Our own inputs can blow an output up, and its small elements then carry the rounding of its large ones.
        is_slight = (gap <= _LARGEST_ON_DERIVED) | (error <= _SHARE_OF_PEAK * peak(wanted))
        if not (is_slight if probe.derived else gap <= max(tolerance, _LARGEST_ON_GIVEN)).all():
            return False
    for answer in _rounded_otherwise(probe, reference):
        for index, error in errors.items():
            error[error <= _TIMES_THE_MODELS * (answer[index] - probe.expected[index]).abs()] = 0
        if not any(error.any() for error in errors.values()):
            return True
    return False


def _rounded_otherwise(probe: Probe, reference: Reference) -> Iterator[list[Tensor]]:
    """The model's answers in double precision, and with the last bit of its inputs and weights changed."""
    random = torch.Generator().manual_seed(0)

    def nudged(tensor: Tensor) -> Tensor:
        step = torch.randint(-1, 2, tensor.shape, generator=random, dtype=tensor.dtype) * torch.finfo(tensor.dtype).eps
        return tensor.where(tensor == tensor.round(), tensor + tensor * step)  # A whole number may be a mask or an id.

    for attempt in range(_MOST_ROUNDINGS):
        model, answer = reference.copies.fresh(), []
        with suppress(Exception):  # An answer that cannot be had excuses nothing.
            for weight in model.parameters() if attempt else ():
                weight.data = nudged(weight.data) if weight.is_floating_point() else weight.data
            change = nudged if attempt else Tensor.double
            inputs = tuple(change(each) if each.is_floating_point() else each for each in probe.inputs)
            answer = reference.tensors(model if attempt else model.double(), inputs)
        if [each.shape for each in answer] == [each.shape for each in probe.expected]:
            yield answer
