"""The sizes of the inputs: which of them vary, and which together, and probes along them within a budget of work."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning_finetune.errors import ExportError
from lightning_finetune.export.model.reference import Cost, Probe, Reference, TooCostly
from lightning_finetune.export.probes.inputs import Dimension, ProbeMaker, Role, Sizes, is_integer, shapes_at
from lightning_finetune.export.tracing.reads import Limit

Group = tuple[Dimension, ...]
Allowed = Mapping[Dimension, str | None]
"""The dimensions that may vary, each with the user's name for it."""

_MOST_GROUPINGS = 16
_TYPICAL_BATCH, _SHORTEST_TYPICAL, _TYPICAL_TOKENS = 3, 5, 24
_AN_EXAMPLE = 'such as dynamic_axes={"input_ids": [0, 1], "attention_mask": [0, 1]}'
# What a probe may cost: about half a second of a core, and a tensor of 128 MB. One that crosses a limit may cost more.
BUDGET = Cost(2e10, 2**25)
_LIMIT_FACTOR, _STRETCH_FACTOR = 10, 3
_LARGE_BATCHES, _LARGE_LENGTHS = (70, 33, 17), (300, 256, 128, 64, 32)
_LARGEST_OFFSET = 2
_MOST_ELEMENTS, FARTHEST_STRETCH = 2**22, 4100
# Odd factors, so that sizes after any stride are sometimes even and sometimes not.
_STEP_DOWN, _SWEEP = 0.56, (0.71, 0.87, 1.13, 1.29, 1.43, 1.71, 2.57, 3.31, 4.19)


@dataclass(frozen=True)
class Axis:
    """Dimensions of the inputs that have one size, which the model lets vary."""

    name: str
    dimensions: Group
    is_batch: bool = False
    is_only_given: bool = False
    """Whether it varies in the user's inputs, but in none that could be derived."""

    def size_in(self, probe: Probe) -> int:
        return probe.size(self.dimensions[0])


def checked_dynamic_axes(value: Any) -> dict[str, dict[int, str | None]] | None:
    """`dynamic_axes` in one form. As in `torch.onnx.export`, an input has a list of axes, or axes with names."""
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise ExportError(f"dynamic_axes must map the names of inputs to their axes, {_AN_EXAMPLE}.")
    checked = {}
    for name, axes in value.items():
        listed = [axes] if isinstance(axes, int) else axes
        if not isinstance(listed, Mapping | Sequence | set) or not all(type(axis) is int for axis in listed):
            raise ExportError(f"dynamic_axes[{name!r}] must list the numbers of axes, {_AN_EXAMPLE}, but is {axes!r}.")
        checked[name] = {axis: str(listed[axis]) if isinstance(listed, Mapping) else None for axis in listed}
    return checked


def allowed_dimensions(dynamic_axes: Mapping[str, Mapping[int, Any]], reference: Reference) -> Allowed:
    names, allowed = reference.signature.names, {}
    for name, axes in dynamic_axes.items():
        if name not in names and re.fullmatch(r"output(_\d+)?", str(name)):
            continue  # torch.onnx.export asks for these, which follow from the inputs.
        if name not in names:
            raise ExportError(f"dynamic_axes names {name!r}, but the file's inputs are {', '.join(names)}.")
        position = names.index(name)
        shape = list(reference.example.inputs[position].shape)
        for axis, label in axes.items():
            if not -len(shape) <= axis < len(shape):
                raise ExportError(f"dynamic_axes gives {name} the axis {axis}, but its example has the shape {shape}.")
            allowed[position, axis % len(shape)] = label
    return allowed


class AxisSearch:
    """Tries other sizes on the model. It leaves the typical size of each axis in the maker."""

    def __init__(self, maker: ProbeMaker, allowed: Allowed) -> None:
        self._maker, self._allowed = maker, allowed
        self._size = maker.reference.example.size
        self._axes: list[Axis] = []

    def find(self, given: Sequence[Probe]) -> list[Axis]:
        dimensions = sorted(self._allowed, key=lambda dimension: dimension[::-1])
        for dimension in dimensions:
            if dimension not in self._maker.typical:
                free = [each for each in dimensions if each not in self._maker.typical]
                alike = [each for each in free if self._size(each) == self._size(dimension)]
                any(map(self._try, _groupings(dimension, alike)))
        self._add_those_that_vary_in(given, [each for each in dimensions if each not in self._maker.typical])
        return self._axes

    def _leading(self, dimension: Dimension) -> tuple[int, ...]:
        return tuple(self._maker.example[dimension[0]].shape[:2])

    def _accepts(self, group: Group, size: int) -> Probe | None:
        return self._maker.accepts(dict.fromkeys(group, size))

    def _try(self, group: Group) -> bool:
        size, is_batch = self._size(group[0]), not self._axes and group[0][1] == 0
        small = self._small_size(group, is_batch=is_batch)
        # A model may take only multiples of its strides.
        candidates = dict.fromkeys([small, size + 1, 2 * size, size // 2, size - 1, size * 3 // 2])
        others = [each for each in candidates if each > 1 and each != size]
        other = next((each for each in others if self._accepts(group, each)), None)
        if other is None:
            return False
        # A file is likeliest to be right at the size at which it was captured, but never at 1.
        typical = other if other == small or size < 2 else size
        self._maker.typical.update(dict.fromkeys(group, typical))
        apart = other if typical == size else max(size, 2)
        for part in self._independent_parts(group, apart if apart != typical else typical + 1, is_batch=is_batch):
            self._add(part, is_batch=is_batch)
        return True

    def _small_size(self, group: Group, *, is_batch: bool) -> int:
        if is_batch:
            return _TYPICAL_BATCH
        size, inputs = self._size(group[0]), [self._maker.example[position] for position, _ in group]
        if size > _TYPICAL_TOKENS and all(tensor.dim() == 2 and is_integer(tensor) for tensor in inputs):
            return _TYPICAL_TOKENS
        return max(size, _SHORTEST_TYPICAL)

    def _independent_parts(self, group: Group, other: int, *, is_batch: bool) -> list[Group]:
        """Split inputs that merely have one size in the example. A mask goes with the data of its shape before it."""
        parts: list[Group] = []
        for dimension in group:
            is_data = self._maker.roles[dimension[0]] is Role.DATA
            if parts and (not is_data or parts[-1][-1][0] == dimension[0]):
                alike = [at for at, part in enumerate(parts) if self._leading(part[0]) == self._leading(dimension)]
                parts[alike[-1] if alike else -1] += (dimension,)
            else:
                parts.append((dimension,))
        if len(parts) == 1 or self._maker.roles[group[0][0]] is not Role.DATA:
            return [group]
        usual = self._maker.accepts({}) if is_batch else None
        alone = []
        for part in parts:
            probe = self._accepts(part, other)
            # Rows are paired, unless each count shows in the output, as those of texts and of images to compare.
            if probe is not None and (usual is None or _shapes(probe) != _shapes(usual)):
                alone.append(part)
        rest = tuple(dimension for part in parts if part not in alone for dimension in part)
        if is_batch and len(alone) < 2:
            return [group]
        return sorted(filter(None, [*alone, rest]))

    def _add(self, group: Group, *, is_batch: bool, is_only_given: bool = False) -> None:
        stem = "batch" if is_batch else "length"
        stem = next(filter(None, map(self._allowed.get, group)), stem)
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        name = next(name for name in names if all(axis.name != name for axis in self._axes))
        self._axes.append(Axis(name, group, is_batch, is_only_given))

    def _add_those_that_vary_in(self, given: Sequence[Probe], dimensions: list[Dimension]) -> None:
        groups: dict[tuple[int, ...], Group] = {}
        for dimension in dimensions:
            sizes = (self._size(dimension), *(probe.size(dimension) for probe in given))
            if len(set(sizes)) > 1:
                groups[sizes] = (*groups.get(sizes, ()), dimension)
        for group in groups.values():
            self._add(group, is_batch=False, is_only_given=True)


def _shapes(probe: Probe) -> list[Any]:
    return [tensor.shape for tensor in probe.expected]


def _groupings(dimension: Dimension, alike: list[Dimension]) -> Iterator[Group]:
    """The sets of equally large dimensions that may have to change together, the likeliest first."""
    aligned = tuple(other for other in alike if other[1] == dimension[1])
    others = [other for other in alike if other != dimension]
    subsets = (subset for count in range(len(others) + 1) for subset in itertools.combinations(others, count))
    rest = [tuple(sorted((dimension, *subset))) for subset in itertools.islice(subsets, _MOST_GROUPINGS)]
    yield from dict.fromkeys([aligned, *rest, tuple(sorted(alike))])


class SizeProbes:
    """Keeps the probes of each axis by size. In each, the other axes have their typical size, or a smaller batch."""

    def __init__(self, maker: ProbeMaker, axes: Sequence[Axis], typical: Probe, budget: Cost) -> None:
        self._maker, self._typical = maker, typical
        self.axes = [axis for axis in axes if not axis.is_only_given]
        self._cost = typical.cost or Cost(0, 0)
        self._budget = Cost(*map(max, budget, self._cost.times(2)))
        self._lean = self._fewest_rows()
        self._by_sizes: dict[frozenset[object], Probe | None] = {frozenset(): None}
        self.at_limits: list[Probe] = []

    @property
    def all(self) -> list[Probe]:
        return [probe for probe in self._by_sizes.values() if probe is not None]

    def vary(self) -> None:
        for axis in self.axes:
            self._vary_batch(axis) if axis.is_batch else self._vary_length(axis)
        if len(self.axes) > 1:
            for size in (1, 4):
                self._try(f"every size {size}", dict.fromkeys(self.axes, size))
        lengths = [axis for axis in self.axes if not axis.is_batch]
        if len(lengths) > 1:
            for factor in (0.5, 1.5):
                sizes = {axis: max(1, int(self._usual(axis) * factor)) for axis in lengths}
                self._try(f"every length times {factor}", sizes | self._lean)

    def cross(self, limit: Limit) -> bool:
        """Add probes at and just beyond a limit. False if that would be too much work."""
        direct = [axis for axis in self.axes if limit.size in (None, self._usual(axis))]
        reached = []
        for axis in direct or self.axes:
            sizes = self._around(limit, self._usual(axis), is_direct=bool(direct))
            reached.append(self.reach(axis, sizes))
        return not reached or (all(reached) if direct else any(reached))

    def reach(self, axis: Axis, sizes: Sequence[int]) -> bool:
        """Add probes at rising sizes around a limit. False if that would be too much work."""
        try:
            for size in sizes:
                if probe := self._probe(_label(axis, size), self._along(axis, size), _LIMIT_FACTOR):
                    self.at_limits.append(probe)
        except TooCostly:
            return False
        # One step more or less may change a mean by less than the tolerance.
        for size in sizes[-1:]:
            self._add_any(axis, [size * 3 // 2, size * 9 // 8], _LIMIT_FACTOR)
        return True

    def shapes_at(self, axis: Axis, size: int) -> list[list[int]]:
        """The inputs' shapes in the probe that `reach` would add."""
        return shapes_at(self._typical.inputs, _by_dimension(self._along(axis, size)))

    def stretch(self) -> None:
        """Add sizes in between, and the largest within reach: for each axis, and for all axes together.

        They cross the limits that no single number shows: on a size after pooling, on two sizes, or in a config.
        """
        for axis in self.axes:
            for factor in () if axis.is_batch else _SWEEP:
                self._add_any(axis, [round(self._usual(axis) * factor)])
        for axes in dict.fromkeys([*((axis,) for axis in self.axes), tuple(self.axes)]):
            farthest = {axis: max(FARTHEST_STRETCH, 32 * self._usual(axis)) for axis in axes}
            for factor in (2**power for power in itertools.count(2)):
                grown = {axis: min(self._usual(axis) * factor, farthest[axis]) for axis in axes}
                if not axes or not self._try("a large input", self._lean | grown, _STRETCH_FACTOR) or grown == farthest:
                    break

    def _usual(self, axis: Axis) -> int:
        return axis.size_in(self._typical)

    def _fewest_rows(self) -> dict[Axis, int]:
        """The batch for probes of other axes. One row is enough where it is costly."""
        batches = [axis for axis in self.axes if axis.is_batch]
        for rows in (2,) if self._cost.times(10).fits(BUDGET) else (1, 2):
            sizes = dict.fromkeys(batches, rows)
            if batches and self._maker.accepts(_by_dimension(sizes)):
                return sizes
        return {}

    def _vary_batch(self, axis: Axis) -> None:
        usual, given = self._usual(axis), axis.size_in(self._maker.reference.example)
        for size in (1, 2, usual + 1):
            self._add_any(axis, [size], factor=None)
        for size in (usual + 2, 2 * usual + 3, given // 2, 2 * given):
            self._add_any(axis, [size])
        self._add_any(axis, _LARGE_BATCHES)

    def _vary_length(self, axis: Axis) -> None:
        usual, given = self._usual(axis), axis.size_in(self._maker.reference.example)
        # An odd size first, and else a round one, which a model with strides or windows may need.
        self._add_any(axis, [given // 2 + 1, given // 2, given * 3 // 4, given - 1], factor=None)
        self._add_any(axis, [2 * given + 3, 2 * given, given * 3 // 2, given * 5 // 4, given + 1], factor=None)
        for sizes in ([usual + 1], [usual + 2], [2 * usual + 3], [3 * given], [given * 3 // 2]):
            self._add_any(axis, sizes)
        if given < _LARGE_LENGTHS[0] // 2:
            # The model may have a limit of its own, such as its number of positions.
            self._add_any(axis, [size for size in _LARGE_LENGTHS if size > given])
        self._descend(axis, usual // 2)
        for size in (1, 2, 4):
            self._add_any(axis, [size])

    def _descend(self, axis: Axis, size: int) -> None:
        """Go down by factors, as far as the model follows."""
        misses = 0
        while (size := int(size * _STEP_DOWN)) > 4 and misses < 2:
            rounded = 2 ** int(math.log2(size))
            misses = 0 if self._add_any(axis, [size, rounded]) else misses + 1

    def _around(self, limit: Limit, usual: int, *, is_direct: bool) -> list[int]:
        """The sizes of an axis that put the compared size at the limit and above it."""
        number = limit.number
        if limit.is_divisor and limit.size is not None and number > 0:
            number *= limit.size // number + 1
        if number < 1 or limit.size == 0:
            return []
        if is_direct:
            return [number, number + 1]
        if limit.size is not None and abs(limit.size - usual) <= _LARGEST_OFFSET:  # Such as a token more.
            return [number - limit.size + usual + step for step in (0, 1)]
        stride = usual / (limit.size or 1)
        return [math.ceil(stride * each) for each in (number, number + 0.5, number + 1, (number + 1) * 1.15)]

    def _along(self, axis: Axis, size: int) -> dict[Axis, int]:
        return {axis: size} if axis.is_batch else self._lean | {axis: size}

    def _add_any(self, axis: Axis, sizes: Iterable[int], factor: float | None = 1) -> bool:
        """Add the first of the sizes that the model takes. It may cost `factor` budgets, or with None anything."""
        return any(self._try(_label(axis, size), self._along(axis, size), factor) for size in sizes)

    def _try(self, label: str, sizes: dict[Axis, int], factor: float | None = 1) -> bool:
        with suppress(TooCostly):
            return self._probe(label, sizes, factor) is not None
        return False

    def _probe(self, label: str, of_axes: dict[Axis, int], factor: float | None) -> Probe | None:
        if min(of_axes.values(), default=1) < 1:
            return None
        key = frozenset((axis, size) for axis, size in of_axes.items() if size != self._usual(axis))
        if key not in self._by_sizes:
            sizes = _by_dimension(of_axes)
            self._by_sizes[key] = self._maker.derive(label, sizes, budget=self._allowance(sizes, factor))
        return self._by_sizes[key]

    def _allowance(self, sizes: Sizes, factor: float | None) -> Cost | None:
        """The budget to measure a probe against, if it needs one. Raises if the probe is plainly beyond it."""
        elements, usual = self._maker.elements(sizes), max(1, self._maker.elements({}))
        if factor is None or elements <= usual:
            return None
        budget = Cost(self._budget.operations * factor, self._budget.largest_tensor * min(factor, 2))
        measured = [(_elements(probe), probe.cost) for probe in (self._typical, *self.all) if probe.cost is not None]
        nearest, cost = max(measured, key=lambda each: each[0] * (each[0] <= elements), default=(1, Cost(0, 0)))
        expected = cost.times(elements / max(1, nearest))
        if elements > max(_MOST_ELEMENTS, 4 * usual) or not expected.fits(budget):
            raise TooCostly
        return budget


def _by_dimension(sizes: dict[Axis, int]) -> Sizes:
    return {dimension: size for axis, size in sizes.items() for dimension in axis.dimensions}


def _elements(probe: Probe) -> int:
    return sum(tensor.numel() for tensor in probe.inputs)


def _label(axis: Axis, size: int) -> str:
    return f"{axis.name.replace('_', ' ')} {size}"
