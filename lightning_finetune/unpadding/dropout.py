"""Dropout on a CPU, with four decisions cut from each random 64-bit integer.

torch draws one number per element, on one thread, which takes a third of a padding-free step.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_finetune.unpadding.override import Override, is_plain_cpu_tensor, one_operation

_LEVELS = 2**16
# Nearer to 0 or 1 than this, rounding to a level would change the rate by more than 0.1%.
_SMALLEST_RATE = 500 / _LEVELS
_DECISIONS_AT_ONCE = 2**17  # Their integers fit the cache.


def draw_keep_mask(shape: Sequence[int], rate: float) -> Tensor:
    """Independent bytes that torch's global generator decides: 0 with probability `rate`, else 1."""
    keep = torch.empty(shape, dtype=torch.uint8, device="cpu")
    if not _fits_levels(rate):
        return keep.bernoulli_(1 - rate)
    # NumPy's generator is several times as fast. Seeded from torch's, it follows manual_seed and checkpointing.
    generator = np.random.SFC64(torch.empty(2, dtype=torch.int64, device="cpu").random_().tolist())
    decisions, lowest_kept = keep.view(-1).numpy().view(np.bool_), round(rate * _LEVELS)
    for start in range(0, len(decisions), _DECISIONS_AT_ONCE):
        part = decisions[start : start + _DECISIONS_AT_ONCE]
        levels = generator.random_raw(-(-len(part) // 4)).view(np.uint16)
        np.greater_equal(levels[: len(part)], lowest_kept, out=part)
    return keep


def keep_scale(rate: float) -> float:
    """What kept values are multiplied by, so that `draw_keep_mask` leaves their mean unchanged."""
    if _fits_levels(rate):
        return _LEVELS / (_LEVELS - round(rate * _LEVELS))
    return 1 / (1 - rate) if rate < 1 else 0.0


def _fits_levels(rate: float) -> bool:
    return _SMALLEST_RATE <= rate <= 1 - _SMALLEST_RATE


class _ApplyMask(torch.autograd.Function):
    """Keeps the mask for the backward pass as bytes, a quarter of what a product of floats would keep."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, keep: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.scale = scale
        return keep.to(values.dtype).mul_(values).mul_(scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _ApplyMask.apply(gradient, ctx.saved_tensors[0], ctx.scale), None, None


@one_operation
def _dropout(values: Tensor, rate: float) -> Tensor:
    return _ApplyMask.apply(values, draw_keep_mask(values.shape, rate), keep_scale(rate))


class CheapDropout(Override):
    """The `forward` of an `nn.Dropout`."""

    def run(self, input: Tensor) -> Tensor:
        dropout = self.module
        if not (dropout.training and 0 < dropout.p < 1 and is_plain_cpu_tensor(input)) or dropout.inplace:
            return self.stock(input)
        return _dropout(input, dropout.p)
