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
    return {path: value for path, value in call.leaves().items() if isinstance(value, int | float | str)}


class StepSettings:
    def __init__(self, example: Call) -> None:
        self.example = example
        self._earlier: Call | None = None

    @staticmethod
    def are_in(call: Call) -> bool:
        return bool(_settings(call))

    def follow(self, call: Call | None) -> None:
        old = _settings(self.example)
        new = {path: value for path, value in _settings(call or self.example).items() if old.get(path, value) != value}
        if new:
            self._earlier, self.example = self.example, self.example.mapped(lambda path, value: new.get(path, value))

    def caution(self, model: nn.Module, whole_tensors: Mapping[int, Tensor], path: Path) -> str | None:
        """A warning if a setting has changed from step to step, and the model's answer follows it."""
        if self._earlier is None:
            return None
        with undisturbed(), suppress(ExportError):
            copies = Copies(model, whole_tensors)
            if difference(answer(copies, self._earlier, ""), answer(copies, self.example, ""))[0] == 0:
                return None
        last, earlier = (Signature.of(model, call).constants for call in (self.example, self._earlier))
        changed = ", ".join(constant for constant in last if constant not in earlier)
        return (
            f"{path.name} bakes in {changed}, as in the last training step, though it changed from step to step.\n"
            "If it has to vary when the model is served, pass it to forward as a tensor."
        )
