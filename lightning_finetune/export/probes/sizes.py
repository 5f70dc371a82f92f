"""Probes at other sizes, within a budget of work."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress

from lightning_finetune.export.model.reference import Cost, Probe, TooCostly
from lightning_finetune.export.probes.axes import Axis
from lightning_finetune.export.probes.inputs import ProbeMaker, Sizes, shapes_at
from lightning_finetune.export.tracing.reads import Limit

# What a probe may cost: about half a second of a core, and a tensor of 128 MB. One that crosses a limit may cost more.
BUDGET = Cost(2e10, 2**25)
_LIMIT_FACTOR, _STRETCH_FACTOR = 10, 3
_LARGE_BATCHES, _LARGE_LENGTHS = (70, 33, 17), (300, 256, 128, 64, 32)
_LARGEST_OFFSET = 2
_MOST_ELEMENTS, FARTHEST_STRETCH = 2**22, 4100
# Odd factors, so that sizes after any stride are sometimes even and sometimes not.
_STEP_DOWN, _SWEEP = 0.56, (0.71, 0.87, 1.13, 1.29, 1.43, 1.71, 2.57, 3.31, 4.19)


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
                self._try(f"every size {size}", self._together(dict.fromkeys(self.axes, size)))
        lengths = [axis for axis in self.axes if not axis.is_batch]
        if len(lengths) > 1:
            for factor in (0.5, 1.5):
                sizes = {axis: max(1, int(self._usual(axis) * factor)) for axis in lengths}
                self._try(f"every length times {factor}", self._together(sizes) | self._lean)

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
        return shapes_at(self._typical.inputs, self._along(axis, size))

    def stretch(self) -> None:
        """Add sizes in between, and the largest within reach: for each axis, and for all axes together.

        They cross the limits that no single number shows: on a size after pooling, on two sizes, or in a config.
        """
        for axis in self.axes:
            for factor in () if axis.is_batch else _SWEEP:
                self._add_any(axis, [round(self._usual(axis) * factor)])
        for axes in dict.fromkeys([*((axis,) for axis in self.axes), tuple(self.axes)]):
            factor = 4
            while axes and self._try("a large input", self._grown(axes, factor), _STRETCH_FACTOR):
                if all(self._usual(axis) * factor >= self._farthest(axis) for axis in axes):
                    break
                factor *= 2

    def _farthest(self, axis: Axis) -> int:
        return max(FARTHEST_STRETCH, 32 * self._usual(axis))

    def _grown(self, axes: Sequence[Axis], factor: int) -> Sizes:
        return self._lean | self._together(
            {axis: min(self._usual(axis) * factor, self._farthest(axis)) for axis in axes}
        )

    def _usual(self, axis: Axis) -> int:
        return axis.size_in(self._typical)

    def _fewest_rows(self) -> dict[tuple[int, int], int]:
        """The batch for probes of other axes. One row is enough where it is costly."""
        batches = [axis for axis in self.axes if axis.is_batch]
        for rows in (2,) if self._cost.times(10).fits(BUDGET) else (1, 2):
            sizes = self._together(dict.fromkeys(batches, rows))
            if batches and self._maker.accepts(sizes):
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

    def _together(self, sizes: dict[Axis, int]) -> dict[tuple[int, int], int]:
        return {dimension: size for axis, size in sizes.items() for dimension in axis.dimensions}

    def _along(self, axis: Axis, size: int) -> Sizes:
        return axis.at(size) if axis.is_batch else self._lean | axis.at(size)

    def _add_any(self, axis: Axis, sizes: Iterable[int], factor: float | None = 1) -> bool:
        """Add the first of the sizes that the model takes. It may cost `factor` budgets, or with None anything."""
        return any(self._try(_label(axis, size), self._along(axis, size), factor) for size in sizes)

    def _try(self, label: str, sizes: Sizes, factor: float | None = 1) -> bool:
        with suppress(TooCostly):
            return self._probe(label, sizes, factor) is not None
        return False

    def _probe(self, label: str, sizes: Sizes, factor: float | None) -> Probe | None:
        changed = {dimension: size for dimension, size in sizes.items() if size != self._typical.size(dimension)}
        key: frozenset[object] = frozenset(changed.items())
        if min(sizes.values(), default=1) < 1:
            return None
        if key not in self._by_sizes:
            self._by_sizes[key] = self._maker.derive(label, sizes, budget=self._allowance(sizes, factor))
        return self._by_sizes[key]

    def _allowance(self, sizes: Sizes, factor: float | None) -> Cost | None:
        """The budget to measure a probe against, if it needs one. Raises if the probe is plainly beyond it."""
        elements, usual = self._maker.elements(sizes), max(1, self._maker.elements({}))
        if factor is None or elements <= usual:
            return None
        budget = Cost(self._budget.operations * factor, self._budget.largest_tensor * min(factor, 2))
        measured = [probe for probe in (self._typical, *self.all) if probe.cost is not None]
        nearest = max(measured, key=lambda probe: _elements(probe) * (_elements(probe) <= elements), default=None)
        expected = Cost(0, 0)
        if nearest is not None and nearest.cost is not None:
            expected = nearest.cost.times(elements / max(1, _elements(nearest)))
        if elements > max(_MOST_ELEMENTS, 4 * usual) or not expected.fits(budget):
            raise TooCostly
        return budget


def _elements(probe: Probe) -> int:
    return sum(tensor.numel() for tensor in probe.inputs)


def _label(axis: Axis, size: int) -> str:
    return f"{axis.name.replace('_', ' ')} {size}"
