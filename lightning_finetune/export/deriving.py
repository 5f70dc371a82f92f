"""Makes a probe of given sizes that the model accepts and, if it can, one whose answer says something."""

import math
from collections.abc import Callable, Iterator, Mapping

from torch import Tensor

from lightning_finetune.export.inputs import Dimension, InputMaker, Padding, Role, is_integer
from lightning_finetune.export.reference import Probe, Reference
from lightning_finetune.export.signature import Inputs
from lightning_finetune.export.work import UNLIMITED, Work

Sizes = Mapping[Dimension, int]

FLOAT_CHANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "a hundredth": lambda x: x / 100,
    "10 times": lambda x: x * 10,
    "100 times": lambda x: x * 100,
    "negated": lambda x: -x,
    "all positive": lambda x: x.abs() + 1,
    "all negative": lambda x: -x.abs() - 1,
}


def is_blank(tensor: Tensor) -> bool:
    """Whether an output is empty, all zeros, or the same in each of several rows."""
    if tensor.numel() == 0 or not tensor.any():
        return True
    return tensor.dim() > 0 and len(tensor) > 1 and bool((tensor == tensor[:1]).all())


def _blanks(probe: Probe) -> int:
    return sum(map(is_blank, probe.expected))


class Deriver:
    """`typical` holds the size of each dimension that is known to vary, for when a probe names no other."""

    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self.example = reference.example.inputs
        self.maker = InputMaker(self.example, reference.signature.names)
        self.typical: dict[Dimension, int] = {}
        self._change: Callable[[Tensor], Tensor] | None = None
        self._fewest_blanks = _blanks(reference.example)

    def elements(self, sizes: Sizes) -> int:
        chosen = {**self.typical, **sizes}
        return sum(
            math.prod(chosen.get((position, dim), size) for dim, size in enumerate(tensor.shape))
            for position, tensor in enumerate(self.example)
        )

    def accepts(self, sizes: Sizes) -> Probe | None:
        return next(self._accepted("", sizes, Padding.RIGHT, None), None)

    def derive(
        self, label: str, sizes: Sizes, padding: Padding = Padding.RIGHT, budget: Work | None = None
    ) -> Probe | None:
        """None if the model rejects these sizes. Raises TooMuchWork beyond the budget."""
        found = []
        for probe in self._accepted(label, sizes, padding, budget):
            if _blanks(probe) <= self._fewest_blanks:
                return probe
            found.append(probe)
        return min(found, key=_blanks, default=None)

    def enliven(self, typical: Probe) -> Probe:
        """If some output is blank, as behind a threshold, go on with the scale of values that blanks the fewest."""
        changes = FLOAT_CHANGES.values() if _blanks(typical) and typical.derived else ()
        start = typical
        for change in changes:
            if (inputs := self._changed(start.inputs, change)) is None:
                break
            probe = self.reference.derived(start.label, inputs, UNLIMITED)
            if probe is not None and _blanks(probe) < _blanks(typical):
                typical, self._change = probe, change
        self._fewest_blanks = min(self._fewest_blanks, _blanks(typical))
        return typical

    def _changed(self, inputs: Inputs, change: Callable[[Tensor], Tensor]) -> Inputs | None:
        chosen = [
            role is Role.DATA and not is_integer(each) for role, each in zip(self.maker.roles, inputs, strict=True)
        ]
        changed = tuple(change(each) if is_chosen else each for each, is_chosen in zip(inputs, chosen, strict=True))
        return changed if any(chosen) else None

    def _accepted(self, label: str, sizes: Sizes, padding: Padding, budget: Work | None) -> Iterator[Probe]:
        chosen = {**self.typical, **sizes}
        attempts = [(padding, False), (padding, True)]
        if sizes and self.maker.pads(chosen):  # Another size is worth having even if the model takes no padding.
            attempts.append((Padding.NONE, True))
        for style, cautious in attempts:
            inputs = self.maker.make(chosen, style, cautious=cautious)
            if self._change is not None and not cautious:
                inputs = self._changed(inputs, self._change) or inputs
            if probe := self.reference.derived(label, inputs, budget):
                yield probe
