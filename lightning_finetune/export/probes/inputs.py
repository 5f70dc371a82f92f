"""New inputs in the likeness of an example. What each tensor stands for is a guess, which the model may reject."""

import enum
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from lightning_finetune.export.model.calls import Inputs
from lightning_finetune.export.model.reference import UNLIMITED, Cost, Probe, Reference

Dimension = tuple[int, int]
"""An input's position, and one of its dimensions."""
_SOME_IDS = 4
Sizes = Mapping[Dimension, int]
FLOAT_CHANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "a hundredth": lambda x: x / 100,
    "10 times": lambda x: x * 10,
    "100 times": lambda x: x * 100,
    "negated": lambda x: -x,
    "all positive": lambda x: x.abs() + 1,
    "all negative": lambda x: -x.abs() - 1,
}


class Role(enum.Enum):
    DATA = enum.auto()
    MASK = enum.auto()
    LENGTHS = enum.auto()
    OFFSETS = enum.auto()


class Padding(enum.Enum):
    NONE = "no padding"
    RIGHT = "padding on the right"
    LEFT = "padding on the left"
    EVERY_ROW = "padding in every row"


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def shapes_at(inputs: Inputs, sizes: Sizes) -> list[list[int]]:
    """The inputs' shapes, with these sizes in the place of their own."""
    return [[sizes.get((at, dim), size) for dim, size in enumerate(each.shape)] for at, each in enumerate(inputs)]


def _is_mask(example: Inputs, position: int, name: str) -> bool:
    """Whether 0 and 1 mark the positions of another input. An example of mere zeros looks the same."""
    tensor = example[position]
    if tensor.dim() != 2 or not ((tensor == 0) | (tensor == 1)).all():
        return False
    others = [other for at, other in enumerate(example) if at != position and other.dim() >= 2]
    if "mask" in name or tensor.dtype == torch.bool:
        return True
    return position > 0 and any(tensor.size(1) in other.shape and len(tensor) in other.shape for other in others)


def _role(example: Inputs, position: int, name: str) -> tuple[Role, Dimension | None]:
    """A tensor's role and, for lengths and offsets, the dimension along which they count."""
    tensor = example[position]
    if tensor.numel() == 0:
        return Role.DATA, None
    if _is_mask(example, position, name):
        return Role.MASK, None
    if tensor.dim() == 1 and is_integer(tensor) and tensor.dtype != torch.bool:
        nearest_first = [*reversed(range(position)), *range(position + 1, len(example))]
        for rows in (0, 1):
            for other in nearest_first:
                shape = example[other].shape
                fits = len(shape) >= 2 and shape[rows] == len(tensor) and tensor.max() <= shape[1 - rows]
                if fits and tensor.min() >= 1:
                    return Role.LENGTHS, (other, 1 - rows)
        flat = len(example[position - 1]) if position > 0 and example[position - 1].dim() == 1 else 0
        if flat > max(int(tensor.max()), len(tensor)) and tensor[0] == 0 and (tensor.diff() >= 0).all():
            return Role.OFFSETS, (position - 1, 0)
    return Role.DATA, None


class InputMaker:
    """Makes inputs of given sizes in which ids, masks and lengths agree on the padding."""

    def __init__(self, example: Inputs, names: Sequence[str]) -> None:
        self.example = example
        guesses = [_role(example, position, name) for position, name in enumerate(names)]
        self.roles = [role for role, _ in guesses]
        self._counted = [dimension for _, dimension in guesses]
        self._random = torch.Generator().manual_seed(0)

    def make(self, sizes: Sizes, padding: Padding, *, cautious: bool) -> Inputs:
        """Inputs with new values or, if `cautious`, with the example's own and the longest row first."""
        shapes = shapes_at(self.example, sizes)
        # Drawn once for each shape, so that the inputs agree.
        real = cache(partial(self._real_positions, padding=padding, cautious=cautious))
        inputs = []
        for position, (tensor, shape) in enumerate(zip(self.example, shapes, strict=True)):
            role, counted = self.roles[position], self._counted[position]
            if counted is not None:
                extent = shapes[counted[0]][counted[1]]
                starts = torch.arange(shape[0]) * extent // shape[0]
                made = real(shape[0], extent).sum(1) if role is Role.LENGTHS else starts
            elif role is Role.MASK and cautious and not tensor.any():
                made = torch.zeros(shape)  # Such as token types, of which a model may know only one.
            elif role is Role.MASK:
                # Most masks mark the real tokens, but those of nn.Transformer mark the padding.
                made = real(*shape) if tensor[:, 0].any() or tensor[:, -1].all() else ~real(*shape)
            elif self._holds_tokens(position, sizes):
                made = self._tokens(tensor, real(*shape), cautious)
            else:
                made = _tiled(tensor, shape) if cautious else self._similar(tensor, shape)
            inputs.append(made.to(tensor.dtype).contiguous())
        return tuple(inputs)

    def pads(self, sizes: Sizes) -> bool:
        """Whether the style of padding changes the inputs."""
        marked = any(role in (Role.MASK, Role.LENGTHS) for role in self.roles)
        return marked or any(self._holds_tokens(position, sizes) for position in range(len(self.example)))

    def _real_positions(self, rows: int, width: int, padding: Padding, cautious: bool) -> Tensor:
        longest = max(1, width - 2) if padding is Padding.EVERY_ROW else width
        lengths = torch.randint(1, max(2, longest), (rows,), generator=self._random)
        if rows > 1:
            lengths[1] = longest
        if padding is Padding.NONE:
            lengths[:] = width
        if cautious:
            lengths = lengths.sort(descending=True).values
            lengths[0] = longest
        real = torch.arange(width) < lengths[:, None]
        return real.flip(1) if padding is Padding.LEFT else real

    def _holds_tokens(self, position: int, sizes: Sizes) -> bool:
        tensor = self.example[position]
        if tensor.dim() != 2 or not is_integer(tensor) or tensor.numel() == 0:
            return False
        return (position, 1) in sizes or (position, 1) in self._counted or self._mask_of(tensor) is not None

    def _mask_of(self, tensor: Tensor) -> Tensor | None:
        masks = (other for other, role in zip(self.example, self.roles, strict=True) if role is Role.MASK)
        return next((mask for mask in masks if mask.shape == tensor.shape), None)

    def _tokens(self, tensor: Tensor, real: Tensor, cautious: bool) -> Tensor:
        mask = self._mask_of(tensor)
        hidden = tensor[mask == 0].unique() if mask is not None else torch.empty(0)
        pad = int(hidden[0]) if len(hidden) == 1 else 0
        pool = tensor[tensor != pad] if (tensor != pad).any() else tensor.flatten()
        if cautious:
            tiled = _tiled(tensor, list(real.shape))
            tokens = tiled.where(tiled != pad, pool.min())
        else:
            lowest, highest = int(pool.min()), int(pool.max())
            if tensor.unique().numel() == 1:  # An example of mere zeros or ones.
                highest += _SOME_IDS
            tokens = torch.randint(lowest, highest + 1, real.shape, generator=self._random)
        return tokens.masked_fill(~real, pad)

    def _similar(self, tensor: Tensor, shape: list[int]) -> Tensor:
        if tensor.dim() == 0 or tensor.numel() == 0 or tensor.is_complex() or not tensor.isfinite().all():
            return _tiled(tensor, shape)
        uniform = torch.rand(shape, generator=self._random, dtype=torch.float64)
        if is_integer(tensor):
            # Each column may index a table of its own, so it stays below its own largest value.
            lowest = min(0, int(tensor.min()))
            highest = _tiled(tensor.long().amax(0, keepdim=True), shape)
            return (lowest + uniform * (highest - lowest + 1)).floor()
        low, high = float(tensor.min()), float(tensor.max())
        return low + uniform * (high - low) if high > low else low + 2 * uniform - 1


def _tiled(tensor: Tensor, shape: list[int]) -> Tensor:
    if tensor.numel() == 0:  # Such as a cache with no steps yet.
        return tensor.new_ones(shape)
    for dim, size in enumerate(shape):
        if size != tensor.size(dim):
            tensor = tensor.index_select(dim, torch.arange(size) % tensor.size(dim))
    return tensor.clone()


def _is_blank(tensor: Tensor) -> bool:
    """Whether an output is empty, all zeros, or the same in each of several rows."""
    if tensor.numel() == 0 or not tensor.any():
        return True
    return tensor.dim() > 0 and len(tensor) > 1 and bool((tensor == tensor[:1]).all())


def _blanks(probe: Probe) -> int:
    return sum(map(_is_blank, probe.expected))


class ProbeMaker(InputMaker):
    """Makes a probe of given sizes that the model accepts and, if it can, one whose answer says something.

    `typical` holds the size of each dimension that is known to vary, for when a probe names no other.
    """

    def __init__(self, reference: Reference) -> None:
        super().__init__(reference.example.inputs, reference.signature.names)
        self.reference = reference
        self.typical: dict[Dimension, int] = {}
        self._change: Callable[[Tensor], Tensor] = lambda x: x
        data = [at for at, role in enumerate(self.roles) if role is Role.DATA]
        self._float_data = [at for at in data if not is_integer(self.example[at])]
        self._fewest_blanks = _blanks(reference.example)

    def elements(self, sizes: Sizes) -> int:
        return sum(map(math.prod, shapes_at(self.example, {**self.typical, **sizes})))

    def accepts(self, sizes: Sizes) -> Probe | None:
        return next(self._accepted("", sizes, Padding.RIGHT, None), None)

    def derive(
        self, label: str, sizes: Sizes, padding: Padding = Padding.RIGHT, budget: Cost | None = None
    ) -> Probe | None:
        """None if the model rejects these sizes. Raises TooCostly beyond the budget."""
        found = []
        for probe in self._accepted(label, sizes, padding, budget):
            if _blanks(probe) <= self._fewest_blanks:
                return probe
            found.append(probe)
        return min(found, key=_blanks, default=None)

    def enliven(self, typical: Probe) -> Probe:
        """If some output is blank, as behind a threshold, go on with the scale of values that blanks the fewest."""
        start = typical
        for change in FLOAT_CHANGES.values() if _blanks(start) and start.derived and self._float_data else ():
            probe = self.reference.derived(start.label, self._changed(start.inputs, change), UNLIMITED)
            if probe is not None and _blanks(probe) < _blanks(typical):
                typical, self._change = probe, change
        self._fewest_blanks = min(self._fewest_blanks, _blanks(typical))
        return typical

    def _changed(self, inputs: Inputs, change: Callable[[Tensor], Tensor]) -> Inputs:
        return tuple(change(each) if at in self._float_data else each for at, each in enumerate(inputs))

    def _accepted(self, label: str, sizes: Sizes, padding: Padding, budget: Cost | None) -> Iterator[Probe]:
        chosen = {**self.typical, **sizes}
        attempts = [(padding, False), (padding, True)]
        if sizes and self.pads(chosen):  # Another size is worth having even if the model takes no padding.
            attempts.append((Padding.NONE, True))
        for style, cautious in attempts:
            inputs = self.make(chosen, style, cautious=cautious)
            inputs = inputs if cautious else self._changed(inputs, self._change)
            if probe := self.reference.derived(label, inputs, budget):
                yield probe
