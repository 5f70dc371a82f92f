"""Chooses the inputs on which a file is compared with its model: other sizes, padding and values."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from lightning_finetune.export.inputs import Dimension, InputMaker, Padding, Role, is_integer
from lightning_finetune.export.reference import Probe, Reference

# Sizes above this, or inputs with more elements than this and than the example, would cost too much to check.
_LARGEST_SIZE = 4100
_MOST_ELEMENTS = 2**19
_LARGE_BATCH, _LARGE_LENGTH = 70, 300
_MOST_GROUPINGS = 16
_SECONDS_TO_STOP_GROWING = 1.0

_FLOAT_CHANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "a hundredth": lambda x: x / 100,
    "10 times": lambda x: x * 10,
    "100 times": lambda x: x * 100,
    "negated": lambda x: -x,
    "all positive": lambda x: x.abs() + 1,
    "all negative": lambda x: -x.abs() - 1,
}
_INTEGER_CHANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "halved": lambda x: x // 2,
    "plus one": lambda x: x + 1,
    "doubled": lambda x: x * 2,
}


@dataclass(frozen=True)
class Axis:
    """Dimensions of the inputs that have one size, which the model lets vary."""

    name: str
    dimensions: tuple[Dimension, ...]


class Probes:
    """The probes of one export, with what they vary and what they do not."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._names = reference.signature.names
        self._example = reference.example.inputs
        self._most_elements = max(_MOST_ELEMENTS, sum(tensor.numel() for tensor in self._example))
        self._maker = InputMaker(self._example)
        self._sizes: dict[Dimension, int] = {}
        self._tried: dict[Axis, set[int]] = {}
        self._varied: list[str] = []
        self.not_varied: list[str] = []
        self.axes: list[Axis] = []
        self._limits_out_of_reach: list[int] = []
        self._is_stretched = False

        self._find_axes()
        # A small padded input with no size of 1 makes the most general trace.
        self.typical = self._derive("a typical input", self._sizes) or reference.example
        self.all = list(dict.fromkeys([self.typical, reference.example]))
        self._vary_sizes()
        self._vary_padding()
        self._vary_values()

    @property
    def varied(self) -> list[str]:
        sizes = [f"{self._describe(axis)}: {', '.join(map(str, sorted(self._tried[axis])))}" for axis in self.axes]
        return [*sizes, *self._varied]

    def cross(self, limits: Iterable[int]) -> None:
        """Add probes at and just above the numbers with which the model compares its sizes."""
        for limit in sorted(limit for limit in limits if limit > 1 and self.axes):
            within_reach = [axis for axis in self.axes if self._is_affordable(axis, limit + 1)]
            for axis, size in itertools.product(within_reach, (limit, limit + 1)):
                if size not in self._tried[axis]:
                    self._reference.forget()  # A short input may have switched the model for good, as it does BigBird.
                    self._add_size(axis, size)
            if len(within_reach) < len(self.axes) and limit not in self._limits_out_of_reach:
                self._limits_out_of_reach.append(limit)
                self.not_varied.append(f"sizes above {limit}, a number that the model's code uses with its sizes")

    def untried_limit(self) -> int | None:
        """The lowest limit that was too large to try, and that no size of the user's own inputs exceeds."""
        longest = max((size for probe in self.all for tensor in probe.inputs for size in tensor.shape), default=0)
        return min((limit for limit in self._limits_out_of_reach if limit >= longest), default=None)

    def stretch(self) -> list[Probe]:
        """Add and return, once, the largest probes within reach: for each axis, and for all axes together.

        They cross the limits that no single number shows: on a size after pooling, on two sizes, or in a config.
        """
        if self._is_stretched:
            return []
        self._is_stretched = True
        groups = dict.fromkeys([*((axis,) for axis in self.axes), tuple(self.axes)])
        largest = [probe for axes in groups if axes and (probe := self._grown(axes))]
        self.all += largest
        return largest

    def _grown(self, axes: tuple[Axis, ...]) -> Probe | None:
        """Double the axes until the model rejects the input, or it becomes too large or too slow."""
        sizes, largest = {dimension: self._sizes[dimension] for axis in axes for dimension in axis.dimensions}, None
        while max(sizes.values()) < _LARGEST_SIZE:
            sizes = {dimension: min(2 * size, _LARGEST_SIZE) for dimension, size in sizes.items()}
            started = time.perf_counter()
            if self._elements(sizes) > self._most_elements or not (probe := self._derive("a large input", sizes)):
                break
            largest = probe
            if time.perf_counter() - started > _SECONDS_TO_STOP_GROWING:
                break
        if largest is not None:
            for axis in axes:
                position, dim = axis.dimensions[0]
                self._tried[axis].add(largest.inputs[position].size(dim))
        return largest

    def _elements(self, sizes: Mapping[Dimension, int]) -> int:
        return sum(
            math.prod(sizes.get((position, dim), size) for dim, size in enumerate(tensor.shape))
            for position, tensor in enumerate(self.typical.inputs)
        )

    def _size(self, dimension: Dimension) -> int:
        return self._example[dimension[0]].size(dimension[1])

    def _describe(self, axis: Axis) -> str:
        places = ", ".join(f"{self._names[position]} dim {dim}" for position, dim in axis.dimensions)
        return f"{axis.name.replace('_', ' ')} ({places})"

    def _derive(self, label: str, sizes: Mapping[Dimension, int], padding: Padding = Padding.RIGHT) -> Probe | None:
        attempts = [(padding, False), (padding, True)]
        if sizes:  # Another size is worth having even if the model takes no padding.
            attempts.append((Padding.NONE, True))
        for style, cautious in attempts:
            inputs = self._maker.make({**self._sizes, **sizes}, style, cautious=cautious)
            if probe := self._reference.derived(label, inputs):
                return probe
        return None

    def _find_axes(self) -> None:
        dimensions = [(position, dim) for position, tensor in enumerate(self._example) for dim in range(tensor.dim())]
        dimensions.sort(key=lambda dimension: dimension[1])
        fixed: list[Dimension] = []
        for dimension in dimensions:
            if dimension in self._sizes:
                continue
            alike = [d for d in dimensions if d not in self._sizes and self._size(d) == self._size(dimension)]
            if not any(map(self._try_axis, _groupings(dimension, alike))):
                fixed.append(dimension)
        self.not_varied += [
            f"{self._names[position]} dim {dim}: the model took no size but {self._size((position, dim))}"
            for position, dim in fixed
            if (position, dim) not in self._sizes
        ]

    def _try_axis(self, group: tuple[Dimension, ...]) -> bool:
        size, is_batch = self._size(group[0]), not self.axes and group[0][1] == 0
        small = 3 if is_batch else 24 if size > 24 else 5
        candidates = [*([small] if is_batch or size > 24 or size <= 1 else []), size + 1, 2 * size, size - 1]
        for other in dict.fromkeys(each for each in candidates if each > 1 and each != size):
            if self._derive("", dict.fromkeys(group, other)):
                self._sizes.update(dict.fromkeys(group, other))
                for part in [group] if is_batch else self._independent_parts(group, size):
                    lengths = sum(axis.name != "batch" for axis in self.axes)
                    axis = Axis("batch" if is_batch else f"length_{lengths + 1}" if lengths else "length", part)
                    self.axes.append(axis)
                    self._tried[axis] = {size, other}
                return True
        return False

    def _independent_parts(self, group: tuple[Dimension, ...], size: int) -> list[tuple[Dimension, ...]]:
        """Split two sequences that merely have one length in the example. A mask goes with the data before it."""
        parts: list[tuple[Dimension, ...]] = []
        for dimension in group:
            if parts and (self._maker.roles[dimension[0]] is not Role.DATA or parts[-1][-1][0] == dimension[0]):
                parts[-1] += (dimension,)
            else:
                parts.append((dimension,))
        if len(parts) > 1 and all(self._maker.roles[part[0][0]] is Role.DATA for part in parts):
            other = size if size > 1 else 2
            if all(self._derive("", dict.fromkeys(part, other)) for part in parts):
                return parts
        return [group]

    def _is_affordable(self, axis: Axis, size: int) -> bool:
        growth = size / self._sizes[axis.dimensions[0]]
        elements = growth * sum(tensor.numel() for tensor in self.typical.inputs)
        return growth <= 2 or (size <= _LARGEST_SIZE and elements <= self._most_elements)

    def _add_size(self, axis: Axis, size: int) -> bool:
        if size in self._tried[axis]:
            return True
        if not self._is_affordable(axis, size):
            return False
        label, sizes, probe = f"{axis.name.replace('_', ' ')} {size}", dict.fromkeys(axis.dimensions, size), None
        if size > _LARGE_BATCH:  # Keep the cost down, if the model takes small sizes elsewhere.
            probe = self._derive(label, dict.fromkeys(self._sizes, 2) | sizes)
        if probe := probe or self._derive(label, sizes):
            self.all.append(probe)
            self._tried[axis].add(size)
        return probe is not None

    def _vary_sizes(self) -> None:
        for axis in self.axes:
            usual = self._sizes[axis.dimensions[0]]
            for size in (1, 2, 4, usual + 2, 2 * usual + 3):
                self._add_size(axis, size)
            large = _LARGE_BATCH if axis.name == "batch" else _LARGE_LENGTH
            large = max(large, self._size(axis.dimensions[0]) + 1) if axis.name != "batch" else large
            # The model may have a limit of its own, such as its number of positions.
            for size in (large, 256, 128, 64, 32):
                if size <= large and self._add_size(axis, size):
                    break
        if len(self.axes) > 1:
            for size in (1, 4):
                everywhere = {dimension: size for axis in self.axes for dimension in axis.dimensions}
                self._add(self._derive(f"every size {size}", everywhere))

    def _add(self, probe: Probe | None) -> bool:
        if probe is not None:
            self.all.append(probe)
        return probe is not None

    def _vary_padding(self) -> None:
        if not self._maker.pads(self._sizes):
            self.not_varied.append("padding: no input looks like token ids, a mask or lengths")
            return
        taken = {style.value: self._add(self._derive(style.value, {}, style)) for style in Padding}
        self._note("padding", taken)

    def _vary_values(self) -> None:
        for position, tensor in enumerate(self.typical.inputs):
            if self._maker.roles[position] is not Role.DATA or tensor.numel() == 0:
                continue
            name, taken = self._names[position], {}
            for words, change in (_INTEGER_CHANGES if is_integer(tensor) else _FLOAT_CHANGES).items():
                inputs = list(self.typical.inputs)
                inputs[position] = change(tensor).to(tensor.dtype)
                taken[words] = self._add(self._reference.derived(f"values of {name} {words}", tuple(inputs)))
            self._note(f"values of {name}", taken)

    def _note(self, aspect: str, taken: Mapping[str, bool]) -> None:
        if accepted := [words for words in taken if taken[words]]:
            self._varied.append(f"{aspect}: {', '.join(accepted)}")
        if rejected := [words for words in taken if not taken[words]]:
            self.not_varied.append(f"{aspect}: {', '.join(rejected)} (the model rejects this)")


def _groupings(dimension: Dimension, alike: list[Dimension]) -> Iterator[tuple[Dimension, ...]]:
    """The sets of equally large dimensions that may have to change together, the likeliest first."""
    aligned = tuple(other for other in alike if other[1] == dimension[1])
    others = [other for other in alike if other != dimension]
    subsets = (subset for count in range(len(others) + 1) for subset in itertools.combinations(others, count))
    rest = [tuple(sorted((dimension, *subset))) for subset in itertools.islice(subsets, _MOST_GROUPINGS)]
    yield from dict.fromkeys([aligned, *rest, tuple(sorted(alike))])
