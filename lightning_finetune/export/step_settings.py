"""The numbers, flags and words that a training step passes beside its tensors. A file bakes in their last values.

One that has changed along with a tensor's size, such as `len(x)`, is computed in the file.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lightning_finetune.errors import ExportError
from lightning_finetune.export.calls import Call, SizeOf
from lightning_finetune.export.copies import Copies
from lightning_finetune.export.quiet import undisturbed
from lightning_finetune.export.reference import difference
from lightning_finetune.export.signature import Signature
from lightning_finetune.export.targets import answer


def _settings(call: Call) -> dict[Any, Any]:
    def is_setting(value: Any) -> bool:
        items = value if isinstance(value, tuple) else [value]
        return all(isinstance(item, int | float | str) for item in items)

    return {path: value for path, value in call.leaves().items() if is_setting(value)}


def _sizes(call: Call) -> Iterator[SizeOf]:
    for index, tensor in enumerate(call.tensors()):
        yield from (SizeOf(index, dim) for dim in range(tensor.dim()))
        yield from (SizeOf(index, *ends) for ends in combinations(range(tensor.dim() + 1), 2))


class StepSettings:
    def __init__(self, example: Call) -> None:
        self._example, self._changed = example, set[Any]()
        self._other: Call | None = None
        self._tensors = [path for path, value in example.leaves().items() if isinstance(value, Tensor)]
        self._sizes = {path: list(_sizes(example)) for path in _settings(example)}
        """For each setting, the sizes that it has equalled at every step."""
        self.follow(example)

    @staticmethod
    def are_in(call: Call) -> bool:
        return bool(_settings(call))

    @property
    def example(self) -> Call:
        return self._with_sizes(self._example)

    def follow(self, call: Call | None) -> None:
        if call is None:
            return
        leaves, old, now = call.leaves(), _settings(self._example), _settings(call)
        tensors: list[Any] = [leaves.get(path) for path in self._tensors]
        shapes = {at: each for at, each in enumerate(tensors) if isinstance(each, Tensor)}
        for path, sizes in self._sizes.items():
            sizes[:] = [
                size
                for size in sizes
                if size.tensor in shapes
                and size.start < shapes[size.tensor].dim()
                and size.filled(shapes[size.tensor]) == now.get(path)
            ]
        new = {path: value for path, value in now.items() if old.get(path, value) != value}
        self._changed.update(new)
        if not (new := {path: value for path, value in new.items() if not self._sizes[path]}):
            return
        latest = self._example.mapped(new.get)
        if any(isinstance(value, tuple) for value in new.values()):  # It may fit only the tensors that it came with.
            self._other = latest
        else:
            self._other, self._example = self._example, latest

    def _with_sizes(self, call: Call) -> Call:
        return call.mapped({path: self._sizes[path][0] for path in self._changed if self._sizes[path]}.get)

    def caution(self, model: nn.Module, whole_tensors: Mapping[int, Tensor], path: Path) -> str | None:
        """A warning if a setting has changed from step to step, and the model's answer follows it."""
        if self._other is None:
            return None
        calls = self.example, self._with_sizes(self._other)
        with undisturbed(), suppress(ExportError):
            copies = Copies(model, whole_tensors)
            last, earlier = (answer(copies, call, "") for call in calls)
            if difference(last, earlier)[0] == 0:
                return None
        baked, other = (Signature.of(model, call).constants for call in calls)
        changed = ", ".join(constant for constant in baked if constant not in other)
        if not changed:  # It is an input of the file.
            return None
        return (
            f"{path.name} bakes in {changed}, though it changed from step to step.\n"
            "If it has to vary when the model is served, pass it to forward as a tensor."
        )
