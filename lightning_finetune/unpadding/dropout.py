"""Dropout on a CPU, which draws the gaps between the dropped elements and so needs few random numbers.

torch draws one number per element, on one thread, which takes a third of a padding-free step.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_finetune.torchscript.access import is_tracing
from lightning_finetune.unpadding.override import Override, is_plain_cpu_tensor

_RUNS, _GAPS_PER_RUN = 2**12, 32


class CheapDropout(Override):
    """The `forward` of an `nn.Dropout`."""

    def __call__(self, input: Tensor) -> Tensor:
        dropout = self.module
        is_active = dropout.training and 0 < dropout.p < 1
        # A graph of torch.compile stays in this process, and so may call our operator. A file must not.
        is_recorded = torch.compiler.is_exporting() or is_tracing()
        if is_active and not (is_recorded or dropout.inplace or self.removed) and is_plain_cpu_tensor(input):
            return _dropout(input, draw_seed(), dropout.p)
        return self.stock(input)


def draw_seed() -> Tensor:
    """NumPy's generator is several times as fast. Seeded from torch's, it follows manual_seed and checkpointing."""
    return torch.randint(2**62, (2,), device="cpu")


def dropped_by(seed: Tensor, counts: list[int], rate: float) -> list[Tensor]:
    """For each count, the indices to drop. A compiled graph cannot hold them, since their number varies.

    So the seed carries them to the backward pass, with what they were drawn for: such a graph uses its tensors again.
    """
    marks, request = vars(seed), (seed.tolist(), counts, rate)
    if marks.get("request") != request:
        generator = np.random.Generator(np.random.SFC64(seed.tolist()))
        marks.update(request=request, dropped=[_draw_dropped(count, rate, generator) for count in counts])
    return marks["dropped"]


def _draw_dropped(count: int, rate: float, generator: np.random.Generator) -> Tensor:
    """The ascending indices of the elements that are dropped: each of `count` independently, at this rate."""
    expected = count * rate
    enough = int(expected + 6 * math.sqrt(expected)) + 8
    indices = _draw_after(-1, enough, rate, generator)
    while (last := int(indices[-1])) < count - 1:
        indices = torch.cat([indices, _draw_after(last, enough, rate, generator)])
    return indices[: int(np.searchsorted(indices.numpy(), count))]


def keep_scale(rate: float) -> float:
    """What kept values are multiplied by, so that dropout leaves their mean unchanged. At a rate of 1 none is kept."""
    return 1 / (1 - rate) if rate < 1 else 1.0


def zeroed(values: Tensor, dropped: Tensor) -> Tensor:
    """Works in place."""
    values.view(-1).index_fill_(0, dropped, 0)
    return values


def _draw_after(last: int, count: int, rate: float, generator: np.random.Generator) -> Tensor:
    """At least `count` further indices."""
    runs, spans = _runs_of_gaps(rate)
    chosen = generator.integers(_RUNS, size=-(-count // _GAPS_PER_RUN))
    starts = last + spans[chosen].cumsum() - spans[chosen]
    indices = torch.from_numpy(runs).index_select(0, torch.from_numpy(chosen))
    return indices.add_(torch.from_numpy(starts)[:, None]).flatten()


@functools.lru_cache(maxsize=8)
def _runs_of_gaps(rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Running sums of gaps, and the last of each. One draw picks a whole run.

    The gaps are evenly spaced quantiles of the geometric distribution. Each place in a run has an even share of them.
    """
    levels = np.random.default_rng(0).permuted(np.arange(_RUNS * _GAPS_PER_RUN).reshape(_RUNS, -1), axis=0)
    rate_of_decay = math.log1p(-rate) if rate < 1 else -math.inf
    gaps = 1 + np.minimum(np.log((levels + 0.5) / levels.size) / rate_of_decay, 2**48).astype(np.int64)
    return gaps.cumsum(1), gaps.sum(1)


@torch.library.custom_op("lightning_finetune::dropout", mutates_args=())
def _dropout(values: Tensor, seed: Tensor, rate: float) -> Tensor:
    result = torch.mul(values, keep_scale(rate), out=values.new_empty(values.shape))
    return zeroed(result, *dropped_by(seed, [values.numel()], rate))


def _keep_seed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.rate = inputs[2]


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _dropout(gradient, ctx.saved_tensors[0], ctx.rate), None, None


_dropout.register_autograd(_gradients, setup_context=_keep_seed)
_dropout.register_fake(lambda values, *rest: values.new_empty(values.shape))
