"""Chooses the inputs on which a file is compared with its model: other sizes, padding and values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product

import torch
from torch import Tensor

from lightning_finetune.export.axes import Allowed, Axis, AxisSearch, all_dimensions
from lightning_finetune.export.deriving import FLOAT_CHANGES, Deriver
from lightning_finetune.export.inputs import Dimension, Padding, Role, is_integer
from lightning_finetune.export.missing_values import VALUE_OF, looked_for, places_to_miss
from lightning_finetune.export.reference import Probe, Reference
from lightning_finetune.export.signature import Inputs
from lightning_finetune.export.sizes import BUDGET, SizeProbes
from lightning_finetune.export.work import UNLIMITED, Work
from lightning_finetune.torchscript.python_reads import Limit

NO_BOUND = 2**31 - 1
Changes = Mapping[str, Callable[[Tensor], Tensor]]


def _with_a_nan(tensor: Tensor) -> Tensor:
    return tensor.flatten().index_fill(0, torch.tensor(tensor.numel() // 2), torch.nan).view(tensor.shape)


_INTEGER_CHANGES: Changes = {"halved": lambda x: x // 2, "plus one": lambda x: x + 1, "doubled": lambda x: x * 2}
_RARE_FLOATS: Changes = {"all zero": torch.zeros_like, "with a NaN": _with_a_nan}
_RARE_INTEGERS: Changes = {"all zero": torch.zeros_like, "all one": torch.ones_like}


class Probes:
    """The probes of one export, with what they vary and what they do not."""

    def __init__(
        self,
        reference: Reference,
        given: Sequence[Probe] = (),
        allowed: Allowed | None = None,
        budget: Work = BUDGET,
    ) -> None:
        self._reference, self._given = reference, given
        self._names, self._deriver = reference.signature.names, Deriver(reference)
        dimensions = all_dimensions(reference.example.inputs)
        self.allowed = dict.fromkeys(dimensions) if allowed is None else allowed
        self.axes = AxisSearch(self._deriver, self.allowed).find(given)
        varying = {dimension for axis in self.axes for dimension in axis.dimensions}
        self.fixed = {each: reference.example.size(each) for each in dimensions if each not in varying}
        # A padded input with no size of 1 makes the most general trace.
        typical = self._deriver.derive("a typical input", {}, budget=UNLIMITED) or self._unpadded() or reference.example
        self.typical = self._deriver.enliven(typical)
        self.bounds: dict[Axis, tuple[int, int]] = {}
        """The lowest and the highest size, for axes beyond which the file has to raise an error."""
        self._others: list[Probe] = []
        self._taken: dict[str, dict[str, bool]] = {}
        self.untried: set[Limit] = set()
        """The limits that were too large to try."""
        self.sizes = SizeProbes(self._deriver, self.axes, self.typical, budget)
        self.sizes.vary()
        self._vary_padding()
        self._vary_values(FLOAT_CHANGES, _INTEGER_CHANGES)
        self._leave_values_out()

    @property
    def all(self) -> list[Probe]:
        found = dict.fromkeys([self.typical, self._reference.example, *self.sizes.all, *self._others, *self._given])
        return [probe for probe in found if self._is_within_bounds(probe)]

    @property
    def out_of_bounds(self) -> list[Probe]:
        return [probe for probe in self.sizes.all if not self._is_within_bounds(probe)]

    @property
    def bounds_of_dimensions(self) -> dict[Dimension, tuple[int, int]]:
        return {dimension: bounds for axis, bounds in self.bounds.items() for dimension in axis.dimensions}

    def describe_bounds(self, axis: Axis) -> str:
        lowest, highest = self.bounds[axis]
        if highest == NO_BOUND:
            return f"from {lowest} on"
        return f"up to {highest}" if lowest == 0 else f"from {lowest} to {highest}"

    def sizes_given(self, axis: Axis) -> list[int]:
        return [axis.size_in(probe) for probe in (self._reference.example, *self._given)]

    @property
    def varied(self) -> list[str]:
        lines = []
        for axis in self.axes:
            sizes = sorted({axis.size_in(probe) for probe in self.all})
            lines.append(f"{self.describe(axis)}: {', '.join(map(str, sizes))}")
        for aspect, taken in self._taken.items():
            if accepted := [words for words in taken if taken[words]]:
                lines.append(f"{aspect}: {', '.join(accepted)}")
        return [*lines, f"check_inputs: {len(self._given)}"] if self._given else lines

    @property
    def not_varied(self) -> list[str]:
        lines = [
            f"{self.name_of(dimension)}: the model took no size but {size}"
            if dimension in self.allowed
            else f"{self.name_of(dimension)}: the file takes no size but {size}"
            for dimension, size in self.fixed.items()
        ]
        lines += [f"{self.describe(axis)}: the file takes sizes {self.describe_bounds(axis)}" for axis in self.bounds]
        if "padding" not in self._taken:
            lines.append("padding: no input looks like token ids, a mask or lengths")
        for aspect, taken in self._taken.items():
            if rejected := [words for words in taken if not taken[words]]:
                lines.append(f"{aspect}: {', '.join(rejected)} (the model rejects this)")
        limits = sorted({limit.number for limit in self.untried})
        return lines + [f"sizes above {limit}, a number that the model's code uses with its sizes" for limit in limits]

    def name_of(self, dimension: Dimension) -> str:
        return f"{self._names[dimension[0]]} dim {dimension[1]}"

    def describe(self, axis: Axis) -> str:
        return f"{axis.name.replace('_', ' ')} ({', '.join(map(self.name_of, axis.dimensions))})"

    def cross(self, limits: Iterable[Limit]) -> None:
        """Add probes at and just above the numbers with which the model compares its sizes."""
        for limit in sorted(limits, key=lambda limit: (limit.number, limit.size or 0, limit.is_divisor)):
            if not self.sizes.cross(limit):
                self.untried.add(limit)

    def add_rare_values(self) -> None:
        """Add the values for which models that branch on values often look."""
        self._vary_values(_RARE_FLOATS, _RARE_INTEGERS)

    def with_other_values(self) -> Inputs:
        """Inputs like the typical ones, but larger in value if the model takes that."""
        larger = (probe for probe in self._others if probe.label.endswith("10 times"))
        return next(larger, next(iter(self._others), self.typical)).inputs

    def _unpadded(self) -> Probe | None:
        return self._deriver.derive("a typical input", self._deriver.typical, budget=UNLIMITED)

    def _is_within_bounds(self, probe: Probe) -> bool:
        return all(lowest <= axis.size_in(probe) <= highest for axis, (lowest, highest) in self.bounds.items())

    def _add(self, aspect: str, words: str, probe: Probe | None) -> None:
        self._taken.setdefault(aspect, {})[words] = probe is not None
        if probe is not None:
            self._others.append(probe)

    def _vary_padding(self) -> None:
        if self._deriver.maker.pads(self._deriver.typical):
            for style in Padding:
                self._add("padding", style.value, self._deriver.derive(style.value, {}, style))

    def _data(self) -> dict[int, Tensor]:
        roles = self._deriver.maker.roles
        return {at: each for at, each in enumerate(self.typical.inputs) if roles[at] is Role.DATA and each.numel()}

    def _vary_values(self, of_floats: Changes, of_integers: Changes) -> None:
        for position, tensor in self._data().items():
            aspect = f"values of {self._names[position]}"
            for words, change in (of_integers if is_integer(tensor) else of_floats).items():
                inputs = _with(self.typical.inputs, position, change(tensor).to(tensor.dtype))
                self._add(aspect, words, self._reference.derived(f"{aspect} {words}", inputs))

    def _leave_values_out(self) -> None:
        floats = [position for position, tensor in self._data().items() if tensor.is_floating_point()]
        for kind, position in product(looked_for(self._reference, self.typical) if floats else (), floats):
            aspect = f"values of {self._names[position]}"
            most_rows = max([self.typical, *self.sizes.all], key=lambda probe: probe.inputs[position].shape[:1]).inputs
            for where, places in places_to_miss(most_rows[position]).items():
                inputs = _with(most_rows, position, most_rows[position].masked_fill(places, VALUE_OF[kind]))
                words = f"with {kind} {where}"
                self._add(aspect, words, self._reference.with_missing_values(f"{aspect} {words}", inputs))


def _with(inputs: Inputs, position: int, tensor: Tensor) -> Inputs:
    return (*inputs[:position], tensor, *inputs[position + 1 :])
