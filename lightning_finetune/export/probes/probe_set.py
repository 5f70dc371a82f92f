"""Chooses the inputs on which a file is compared with its model: other sizes, padding, values and missing values."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from lightning_finetune.errors import ExportError
from lightning_finetune.export.model.calls import Arguments, FileSignature, Inputs
from lightning_finetune.export.model.copying import OperatorWatch
from lightning_finetune.export.model.reference import UNLIMITED, Cost, Probe, Reference
from lightning_finetune.export.probes.inputs import FLOAT_CHANGES, Dimension, Padding, ProbeMaker, Role, is_integer
from lightning_finetune.export.probes.sizes import Allowed, Axis, AxisSearch, SizeProbes
from lightning_finetune.export.tracing.reads import Limit

NO_BOUND = 2**31 - 1
Changes = Mapping[str, Callable[[Tensor], Tensor]]
_INTEGER_CHANGES: Changes = {"halved": lambda x: x // 2, "plus one": lambda x: x + 1, "doubled": lambda x: x * 2}
_RARE_INTEGERS: Changes = {"all zero": torch.zeros_like, "all one": torch.ones_like}
_VALUE_OF = {"NaN": math.nan, "infinity": math.inf, "minus infinity": -math.inf}
_LOOKED_FOR_BY = {
    **{name: ["NaN"] for name in ("isnan", "nansum", "nanmedian", "fmax", "fmin")},
    "isinf": ["infinity", "minus infinity"],
    "isposinf": ["infinity"],
    "isneginf": ["minus infinity"],
}
_SHARE_MISSING = 0.3


def _with_a_nan(tensor: Tensor) -> Tensor:
    return tensor.flatten().index_fill(0, torch.tensor(tensor.numel() // 2), torch.nan).view(tensor.shape)


_RARE_FLOATS: Changes = {"all zero": torch.zeros_like, "with a NaN": _with_a_nan}


class Probes:
    """The probes of one export, with what they vary and what they do not."""

    def __init__(self, reference: Reference, given: Sequence[Probe], allowed: Allowed | None, budget: Cost) -> None:
        self._reference, self._given = reference, given
        self._names, self._maker = reference.signature.names, ProbeMaker(reference)
        dimensions = [(at, dim) for at, tensor in enumerate(reference.example.inputs) for dim in range(tensor.dim())]
        self.allowed = dict.fromkeys(dimensions) if allowed is None else allowed
        self.axes = AxisSearch(self._maker, self.allowed).find(given)
        varying = {dimension for axis in self.axes for dimension in axis.dimensions}
        self.fixed = {each: reference.example.size(each) for each in dimensions if each not in varying}
        # A padded input with no size of 1 makes the most general trace. Given sizes, the maker also tries no padding.
        derive = partial(self._maker.derive, "a typical input", budget=UNLIMITED)
        self.typical = self._maker.enliven(derive({}) or derive(self._maker.typical) or reference.example)
        self.bounds: dict[Axis, tuple[int, int]] = {}
        """The lowest and the highest size, for axes beyond which the file has to raise an error."""
        self._others: list[Probe] = []
        self._taken: dict[str, dict[str, bool]] = {}
        self.untried: set[Limit] = set()
        """The limits that were too large to try."""
        self.sizes = SizeProbes(self._maker, self.axes, self.typical, budget)
        self.sizes.vary()
        for style in Padding if self._maker.pads(self._maker.typical) else ():
            self._add("padding", style.value, self._maker.derive(style.value, {}, style))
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

    @property
    def axis_names(self) -> list[dict[int, str]]:
        """For each input, the names of the dimensions that vary."""
        names: list[dict[int, str]] = [{} for _ in self._names]
        for axis in self.axes:
            for position, dim in axis.dimensions:
                names[position][dim] = axis.name
        return names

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
        lines += self._changes(taken=True)
        return [*lines, f"check_inputs: {len(self._given)}"] if self._given else lines

    @property
    def not_varied(self) -> list[str]:
        lines = [
            f"{self.name_of(each)}: the {'model took' if each in self.allowed else 'file takes'} no size but {size}"
            for each, size in self.fixed.items()
        ]
        lines += [f"{self.describe(axis)}: the file takes sizes {self.describe_bounds(axis)}" for axis in self.bounds]
        if "padding" not in self._taken:
            lines.append("padding: no input looks like token ids, a mask or lengths")
        lines += [f"{line} (the model rejects this)" for line in self._changes(taken=False)]
        limits = sorted({limit.number for limit in self.untried})
        return lines + [f"sizes above {limit}, a number that the model's code uses with its sizes" for limit in limits]

    def _changes(self, *, taken: bool) -> list[str]:
        words = {aspect: [each for each in tried if tried[each] == taken] for aspect, tried in self._taken.items()}
        return [f"{aspect}: {', '.join(words[aspect])}" for aspect in words if words[aspect]]

    def axes_changed_in(self, *probes: Probe) -> list[Axis]:
        """Those on which any of these probes differs from the typical one."""
        return [axis for axis in self.axes if any(axis.size_in(each) != axis.size_in(self.typical) for each in probes)]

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

    def _is_within_bounds(self, probe: Probe) -> bool:
        return all(lowest <= axis.size_in(probe) <= highest for axis, (lowest, highest) in self.bounds.items())

    def _add(self, aspect: str, words: str, probe: Probe | None) -> None:
        self._taken.setdefault(aspect, {})[words] = probe is not None
        if probe is not None:
            self._others.append(probe)

    def _data(self) -> dict[int, Tensor]:
        roles = self._maker.roles
        return {at: each for at, each in enumerate(self.typical.inputs) if roles[at] is Role.DATA and each.numel()}

    def _vary_values(self, of_floats: Changes, of_integers: Changes) -> None:
        for position, tensor in self._data().items():
            for words, change in (of_integers if is_integer(tensor) else of_floats).items():
                self._add_values(words, self.typical, position, change(tensor).to(tensor.dtype))

    def _leave_values_out(self) -> None:
        floats = [position for position, tensor in self._data().items() if tensor.is_floating_point()]
        for kind, position in product(looked_for(self._reference, self.typical) if floats else (), floats):
            most_rows = max([self.typical, *self.sizes.all], key=lambda probe: probe.inputs[position].shape[:1])
            for where, places in _places_to_miss(most_rows.inputs[position]).items():
                tensor = most_rows.inputs[position].masked_fill(places, _VALUE_OF[kind])
                self._add_values(f"with {kind} {where}", most_rows, position, tensor, has_missing_values=True)

    def _add_values(self, words: str, like: Probe, position: int, tensor: Tensor, **options: Any) -> None:
        aspect = f"values of {self._names[position]}"
        inputs = (*like.inputs[:position], tensor, *like.inputs[position + 1 :])
        self._add(aspect, words, self._reference.derived(f"{aspect} {words}", inputs, **options))


def given_probe(reference: Reference, label: str, call: Arguments, allowed: Allowed | None) -> Probe:
    """One of the user's `check_inputs`, which has to be like the example."""
    inputs, example = _inputs_of(reference, label, call), reference.example.inputs
    probe = reference.given(label, inputs)
    for position, (name, tensor) in enumerate(zip(reference.signature.names, inputs, strict=True)):
        if tensor.dim() != example[position].dim():
            raise ExportError(
                f"{name} has {tensor.dim()} dimensions in {label}, but {example[position].dim()} in the example. "
                "A file takes one number of them."
            )
        for dim, size in enumerate(tensor.shape):
            if allowed is not None and (position, dim) not in allowed and size != example[position].size(dim):
                raise ExportError(f"{label} has another size in dim {dim} of {name}, which dynamic_axes leaves out.")
    return probe


def _inputs_of(reference: Reference, label: str, call: Arguments) -> Inputs:
    """The file's inputs in a call like the example, or in a tuple of them."""
    names, own = reference.signature.names, FileSignature.of(reference.copies.untouched, call)
    by_place = dict(zip(own.places, own.example_inputs(), strict=True))
    if by_place.keys() == set(reference.signature.places):
        return tuple(by_place[place] for place in reference.signature.places)
    if not call.kwargs and len(call.args) == len(names) and all(isinstance(each, Tensor) for each in call.args):
        return call.args
    raise ExportError(
        f"{label} has {len(by_place)} tensors ({', '.join(by_place)}), but the example has {len(names)} "
        f"({', '.join(reference.signature.places)}).\n"
        "Give a list of inputs like the example: check_inputs=[first, second]."
    )


def looked_for(reference: Reference, probe: Probe) -> list[str]:
    """The keys of _VALUE_OF that the model's operators test for. Each runtime's operators treat them their way.

    It is not enough that a model answers such an input. An argmax does, and means nothing by it.
    """
    found: set[str] = set()

    def look(schema: Any, args: Any, _: Any) -> None:
        name = schema.name.rpartition("::")[2].removesuffix("_")
        found.update(_LOOKED_FOR_BY.get(name, ()))
        if name == "nan_to_num":
            # By default an infinity becomes the largest float, and overflows in the next layer.
            found.update(["NaN"], (kind for kind, to in zip(_VALUE_OF, args[1:], strict=False) if to is not None))
        elif name in ("eq", "ne") and args[0] is args[1]:
            found.add("NaN")
        elif name in ("eq", "ne") and isinstance(args[1], float) and math.isinf(args[1]):  # As `isfinite` does.
            found.update(_LOOKED_FOR_BY["isinf"])

    with OperatorWatch(look):
        reference.copies.run(lambda model: reference.call(model, probe.inputs))
    return [kind for kind in _VALUE_OF if kind in found]


def _places_to_miss(tensor: Tensor) -> dict[str, Tensor]:
    """Masks of the tensor's shape. A model may fill in only some columns, so one has a single place in each row."""
    rows = len(tensor) if tensor.dim() else 1
    width = tensor.numel() // rows
    single = torch.arange(width) == torch.arange(rows)[:, None] % width
    many = torch.rand(rows, width, generator=torch.Generator().manual_seed(0)) < _SHARE_MISSING
    many[0] |= rows > 1
    return {"once in each row": single.view(tensor.shape), "in many places": many.view(tensor.shape)}
