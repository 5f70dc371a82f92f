"""Finds the dimensions of the inputs that the model lets vary, and those that have to vary together."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_finetune.errors import ExportError
from lightning_finetune.export.model.calls import Inputs
from lightning_finetune.export.model.reference import Probe
from lightning_finetune.export.probes.inputs import Dimension, ProbeMaker, Role, is_integer

Group = tuple[Dimension, ...]
Allowed = Mapping[Dimension, str | None]
"""The dimensions that may vary, each with the user's name for it."""

_MOST_GROUPINGS = 16
_TYPICAL_BATCH, _SHORTEST_TYPICAL, _TYPICAL_TOKENS = 3, 5, 24
_AN_EXAMPLE = 'such as dynamic_axes={"input_ids": [0, 1], "attention_mask": [0, 1]}'


@dataclass(frozen=True)
class Axis:
    """Dimensions of the inputs that have one size, which the model lets vary."""

    name: str
    dimensions: Group
    is_batch: bool = False
    is_only_given: bool = False
    """Whether it varies in the user's inputs, but in none that could be derived."""

    def at(self, size: int) -> dict[Dimension, int]:
        return dict.fromkeys(self.dimensions, size)

    def size_in(self, probe: Probe) -> int:
        return probe.size(self.dimensions[0])


def all_dimensions(inputs: Inputs) -> list[Dimension]:
    return [(position, dim) for position, tensor in enumerate(inputs) for dim in range(tensor.dim())]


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


def allowed_dimensions(dynamic_axes: Mapping[str, Mapping[int, Any]], names: Sequence[str], example: Inputs) -> Allowed:
    allowed = {}
    for name, axes in dynamic_axes.items():
        if name not in names and re.fullmatch(r"output(_\d+)?", str(name)):
            continue  # torch.onnx.export asks for these, which follow from the inputs.
        if name not in names:
            raise ExportError(f"dynamic_axes names {name!r}, but the file's inputs are {', '.join(names)}.")
        position = names.index(name)
        shape = list(example[position].shape)
        for axis, label in axes.items():
            if not -len(shape) <= axis < len(shape):
                raise ExportError(f"dynamic_axes gives {name} the axis {axis}, but its example has the shape {shape}.")
            allowed[position, axis % len(shape)] = label
    return allowed


class AxisSearch:
    """Tries other sizes on the model. It leaves the typical size of each axis in the maker."""

    def __init__(self, maker: ProbeMaker, allowed: Allowed) -> None:
        self._maker, self._allowed = maker, allowed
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

    def _size(self, dimension: Dimension) -> int:
        return self._maker.example[dimension[0]].size(dimension[1])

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
