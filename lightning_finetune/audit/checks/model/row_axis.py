"""Following the axis that holds a batch's rows through the calls of a step, by shapes and strides alone."""

from itertools import combinations
from math import prod
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_finetune.audit.checks.check import are_plain
from lightning_finetune.autograd.watching import RNN_FUNCTIONS, Call
from lightning_finetune.introspect.nested import tensors_in

RESHAPES = frozenset({"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten"})
# These may put the axes in any order.
_OPAQUE = frozenset({"einsum", "tensordot", "forward"})


class Place(NamedTuple):
    """Where the rows are. An axis may hold more than them: then its index moves on to the next row every `step`."""

    axis: int
    step: int = 1


class RowAxis:
    """A tensor of which it is not sure has no place, and neither has what is computed from that alone."""

    def __init__(self, inputs: list[Tensor], axis: int) -> None:
        self.rows = inputs[0].shape[axis]
        self._places = WeakIdKeyDictionary()
        for tensor in inputs:
            self._set(tensor, Place(axis))

    def place_of(self, value: Any) -> Place | None:
        place, shape = self._places.get(value, (None, None)) if isinstance(value, Tensor) else (None, None)
        return place if place and shape == value.shape else None  # squeeze_ and its like change a shape in place

    def follow(self, call: Call, result: Any) -> None:
        outputs = [tensor for tensor in tensors_in(result) if are_plain(tensor)]
        if call.name in RNN_FUNCTIONS:
            sequence, axis = call.args[0], batch_axis_of_rnn(call)
            if axis is None or self.place_of(sequence) == Place(axis):
                for state in outputs[1:]:
                    self._set(state, Place(1) if state.shape[1] == self.rows else None)
            outputs = outputs[:1]
        sources = [tensor for tensor in tensors_in((call.args, call.kwargs)) if self.place_of(tensor)]
        if call.name in RESHAPES:
            sources = [tensor for tensor in sources if tensor is call.argument(0, "input")]
        for output in outputs if sources else ():
            self._set(output, self._place_in(output, call.name, sources[0]))

    def stride(self, tensor: Tensor) -> int:
        """How many elements lie between one row and the next, in the order in which a reshape reads them."""
        (axis, step), _ = self._places[tensor]
        return int(step * prod(tensor.shape[axis + 1 :]))

    def _set(self, tensor: Tensor, place: Place | None) -> None:
        if place is not None:
            self._places[tensor] = place, tensor.shape

    def _place_in(self, output: Tensor, function: str, source: Tensor) -> Place | None:
        if function in RESHAPES:
            return self._place_after_reshape(output, self.stride(source))
        (axis, step), _ = self._places[source]
        length = source.shape[axis]
        candidates = {index for index, size in enumerate(output.shape) if size == length}
        if output.untyped_storage().data_ptr() == source.untyped_storage().data_ptr():
            candidates = {index for index in candidates if output.stride(index) == source.stride(axis)}
        elif function in _OPAQUE:
            candidates = candidates if source.shape.count(length) == 1 else set()
        elif output.dim() == source.dim():
            candidates &= {axis}
        else:
            candidates = _counterparts(source.shape, output.shape, axis)
        return Place(candidates.pop(), step) if len(candidates) == 1 and -1 not in candidates else None

    def _place_after_reshape(self, output: Tensor, stride: int) -> Place | None:
        for axis, size in enumerate(output.shape):
            behind = prod(output.shape[axis + 1 :])
            if stride % behind == 0 and behind * size % (stride * self.rows) == 0:
                return Place(axis, stride // behind)
        return None


def batch_axis_of_rnn(call: Call) -> int | None:
    """None for packed sequences."""
    return int(not call.args[-1]) if isinstance(call.args[3], bool) else None


def _counterparts(before: tuple[int, ...], after: tuple[int, ...], axis: int) -> set[int]:
    """What the axis becomes, by each way in which adding or dropping axes gives the new shape. -1 if it is dropped."""
    short, long = sorted((before, after), key=len)
    ways = [kept for kept in combinations(range(len(long)), len(short)) if tuple(long[i] for i in kept) == short]
    if len(before) < len(after):
        return {kept[axis] for kept in ways}
    return {kept.index(axis) if axis in kept else -1 for kept in ways}
