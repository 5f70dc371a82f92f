"""Inputs on another scale than those that a pretrained batch norm has seen."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_finetune.audit.checks.check import Check, are_plain
from lightning_finetune.audit.checks.row_log import tensors_by_path
from lightning_finetune.autograd.watching import Call

# As ratios of spreads. Another kind of picture stays well within them, and a missing normalization gives 58 or 0.22.
_TOO_WIDE = 4.0
_TOO_NARROW = 0.1
_TOO_NARROW_FROM_0_TO_1 = 0.3
_LEAST_ROWS = 4
_LEAST_VALUES = 64


class InputStatistics(Check):
    """Looks at the first batch norm in the first training batch, before that batch has moved its statistics."""

    name = "input-statistics"

    _is_settled = False
    _inputs: Tensor | None = None

    def before_batch(self, batch: Any, stage: str) -> None:
        if stage == "training" and not self._is_settled:
            self._inputs = max(tensors_by_path(batch).values(), key=Tensor.numel, default=None)

    def before_call(self, call: Call) -> None:
        if call.function is not nn.functional.batch_norm or self._is_settled:
            return
        self._is_settled = True
        values, stored = call.args[0], self._stored(call.argument(1, "running_mean"), call.argument(2, "running_var"))
        if stored is None or not are_plain(values) or values.numel() < _LEAST_VALUES:
            return
        # Summed over the channels, since those that find fine detail differ much between kinds of pictures.
        variance, mean = torch.var_mean(values.detach().transpose(0, 1).flatten(1).float(), 1, correction=0)
        spread = float((variance.sum() / stored[1].sum()).sqrt())
        distance = float(((variance + (mean - stored[0]).square()).sum() / stored[1].sum()).sqrt())
        if distance > _TOO_WIDE:
            problem = f"lie {distance:.2g} times as far from its stored mean as those of its pretraining"
        elif len(values) >= _LEAST_ROWS and 0 < spread < self._least_spread():
            problem = f"have {spread:.2g} times the spread of those of its pretraining"
        else:
            return
        site = call.site()
        self.warn(
            f"The inputs of the batch norm {site.part}{site.at} {problem}.\n"
            "Scale and normalize the data as it was for the pretrained weights.",
            site,
        )

    def after_batch(self) -> None:
        self._is_settled, self._inputs = True, None

    def _least_spread(self) -> float:
        inputs = self._inputs
        is_from_0_to_1 = inputs is not None and inputs.is_floating_point() and 0 <= inputs.min() <= inputs.max() <= 1
        return _TOO_NARROW_FROM_0_TO_1 if is_from_0_to_1 else _TOO_NARROW

    def _stored(self, mean: Tensor | None, variance: Tensor | None) -> tuple[Tensor, Tensor] | None:
        """The statistics without what is left of the 0 and 1 that they start from. None if that is most of them."""
        if mean is None or variance is None or not are_plain(mean, variance) or not mean.any():
            return None
        layer = next((each for each in self.model.modules() if getattr(each, "running_mean", None) is mean), None)
        batches, momentum = getattr(layer, "num_batches_tracked", None), getattr(layer, "momentum", None)
        left = (1 - momentum) ** int(batches) if momentum and batches else 0.0  # old weights have no count
        learned = (variance.float() - left) / (1 - left)
        return (mean.float() / (1 - left), learned) if left < 0.5 and (learned > 0).any() else None
