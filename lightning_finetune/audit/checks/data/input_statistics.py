"""Inputs on another scale than those that a pretrained batch norm has seen."""

import torch
from torch import Tensor, nn

from lightning_finetune.audit.checks.check import Check, are_plain
from lightning_finetune.autograd.watching import Call

# As ratios of spreads. Another kind of picture stays well within them, and a missing normalization gives 58 or 0.22.
_TOO_WIDE = 4.0
_TOO_NARROW = 0.1
_TOO_NARROW_FROM_0_TO_1 = 0.3
_LEAST_ROWS = 4
_MOST_ROWS = 32
_LEAST_VALUES = 64


class InputStatistics(Check):
    """Looks at the first batch norm in the first training batch, before that batch has moved its statistics."""

    name = "input-statistics"

    _is_settled = False
    _inputs: Tensor | None = None

    def before_call(self, call: Call) -> None:
        if self._is_settled:
            return
        if call.name in ("conv1d", "conv2d", "conv3d") and are_plain(call.argument(0, "input")):
            self._inputs = call.argument(0, "input")
        if call.function is not nn.functional.batch_norm:
            return
        self._is_settled = True
        values, stored = call.args[0], self._stored(call)
        if stored is None or not are_plain(values) or values.numel() < _LEAST_VALUES:
            return
        axes = [axis for axis in range(values.dim()) if axis != 1]
        # Summed over the channels, since those that find fine detail differ much between kinds of pictures.
        variance, mean = torch.var_mean(values.detach()[:_MOST_ROWS].float(), axes, correction=0)
        spread = float((variance.sum() / stored[1].sum()).sqrt())
        distance = float(((variance + (mean - stored[0]).square()).sum() / stored[1].sum()).sqrt())
        if distance > _TOO_WIDE:
            problem = f"lie {distance:.2g} times as far from its stored mean as those of its pretraining"
        elif len(values) >= _LEAST_ROWS and values.dim() > 2 and 0 < spread < self._least_spread():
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
        """By what the convolution before it was given."""
        inputs = self._inputs
        is_from_0_to_1 = inputs is not None and inputs.is_floating_point() and 0 <= inputs.min() <= inputs.max() <= 1
        return _TOO_NARROW_FROM_0_TO_1 if is_from_0_to_1 else _TOO_NARROW

    def _stored(self, call: Call) -> tuple[Tensor, Tensor] | None:
        """The statistics without what is left of the 0 and 1 that they start from. None if that is most of them."""
        mean, variance = call.argument(1, "running_mean"), call.argument(2, "running_var")
        if not are_plain(mean, variance) or not mean.any():
            return None
        layer = next((each for each in self.model.modules() if getattr(each, "running_mean", None) is mean), None)
        batches, momentum = getattr(layer, "num_batches_tracked", None), getattr(layer, "momentum", None)
        batches = int(batches) - bool(call.kwargs.get("training")) if batches else 0  # it has counted this one already
        left = (1 - momentum) ** batches if momentum and batches else 0.0  # old weights have no count
        learned = (variance.float() - left) / (1 - left)
        return (mean.float() / (1 - left), learned) if left < 0.5 and (learned > 0).any() else None
