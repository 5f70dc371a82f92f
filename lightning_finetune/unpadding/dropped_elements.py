"""Dropout on a CPU, which draws the gaps between the dropped elements and so needs few random numbers.

torch draws one number per element, on one thread, which takes a third of a padding-free step.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LEVELS = 2**16


def draw_seed() -> Tensor:
    """NumPy's generator is several times as fast. Seeded from torch's, it follows manual_seed and checkpointing."""
    return torch.randint(2**62, (2,), device="cpu")


def generator_of(seed: Tensor) -> np.random.BitGenerator:
    return np.random.SFC64(seed.tolist())


def draw_dropped(count: int, rate: float, generator: np.random.BitGenerator) -> Tensor:
    """The ascending indices of the elements that are dropped: each of `count` independently, at this rate."""
    expected = count * rate
    enough = int(expected + 6 * math.sqrt(expected)) + 8
    indices = _draw_after(-1, enough, rate, generator)
    while indices[-1] < count - 1:
        indices = np.concatenate([indices, _draw_after(indices[-1], enough, rate, generator)])
    return torch.from_numpy(indices[: np.searchsorted(indices, count)])


def keep_scale(rate: float) -> float:
    """What kept values are multiplied by, so that dropout leaves their mean unchanged."""
    return 1 / (1 - rate) if rate < 1 else 0.0


def _draw_after(last: int, count: int, rate: float, generator: np.random.BitGenerator) -> np.ndarray:
    levels = generator.random_raw(-(-count // 4)).view(np.uint16)
    gaps = _gap_of_level(rate).take(levels, mode="clip")
    gaps[0] += last
    return torch.from_numpy(gaps).cumsum_(0).numpy()  # twice as fast as NumPy's


@functools.lru_cache(maxsize=8)
def _gap_of_level(rate: float) -> np.ndarray:
    """Evenly spaced quantiles of the geometric distribution."""
    if rate >= 1:
        return np.ones(_LEVELS, dtype=np.int64)
    quantiles = (np.arange(_LEVELS) + 0.5) / _LEVELS
    return 1 + np.minimum(np.log(quantiles) / math.log1p(-rate), 2**48).astype(np.int64)


class _Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, dropped: Tensor, rate: float) -> Tensor:
        ctx.save_for_backward(dropped)
        ctx.rate = rate
        result = torch.mul(values, keep_scale(rate), out=values.new_empty(values.shape))
        result.view(-1).index_fill_(0, dropped, 0)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Drop.apply(gradient, ctx.saved_tensors[0], ctx.rate), None, None


def drop_by_seed(values: Tensor, seed: Tensor, rate: float) -> Tensor:
    return _Drop.apply(values, draw_dropped(values.numel(), rate, generator_of(seed)), rate)
