"""The numbers, flags and words that a training step passes beside its tensors. A file bakes in their last values."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lightning_finetune.errors import ExportError
from lightning_finetune.export.calls import Call
from lightning_finetune.export.copies import Copies
from lightning_finetune.export.quiet import undisturbed
from lightning_finetune.export.reference import difference
from lightning_finetune.export.signature import Signature
from lightning_finetune.export.targets import answer


def _settings(call: Call) -> dict[Any, Any]:
    def is_setting(value: Any) -> bool:
        items = value if type(value) is tuple else [value]
        return all(isinstance(item, int | float | str) for item in items)

    return {path: value for path, value in call.leaves().items() if is_setting(value)}


def _sizes(call: Call) -> list[int]:
    return [size for tensor in call.tensors() for size in tensor.shape]


class StepSettings:
    def __init__(self, example: Call) -> None:
        self.example = example
        self._other: Call | None = None

    @staticmethod
    def are_in(call: Call) -> bool:
        return bool(_settings(call))

    def follow(self, call: Call | None) -> None:
        old = _settings(self.example)
        new = {path: value for path, value in _settings(call or self.example).items() if old.get(path, value) != value}
        if not new or call is None:
            return
        latest = self.example.mapped(lambda path, value: new.get(path, value))
        # A number such as `len(x)` fits only the tensors that it came with.
        sizes = set(zip(_sizes(self.example), _sizes(call), strict=False))
        if any((old[path], value) in sizes or type(value) is tuple for path, value in new.items()):
            self._other = latest
        else:
            self._other, self.example = self.example, latest

    def caution(self, model: nn.Module, whole_tensors: Mapping[int, Tensor], path: Path) -> str | None:
        """A warning if a setting has changed from step to step, and the model's answer follows it."""
        if self._other is None:
            return None
        with undisturbed(), suppress(ExportError):
            copies = Copies(model, whole_tensors)
            if difference(answer(copies, self._other, ""), answer(copies, self.example, ""))[0] == 0:
                return None
        baked, other = (Signature.of(model, call).constants for call in (self.example, self._other))
        changed = ", ".join(constant for constant in baked if constant not in other)
        if not changed:  # It is an input of the file.
            return None
        return (
            f"{path.name} bakes in {changed}, though it changed from step to step.\n"
            "If it has to vary when the model is served, pass it to forward as a tensor."
        )
