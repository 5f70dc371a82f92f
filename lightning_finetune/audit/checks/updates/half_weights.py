"""Updates that weights in half precision round away, or that fp16 blows up."""

import re
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.audit.checks.updates.idle_rate import highest_rate
from lightning_finetune.autograd.norms import local_values
from lightning_finetune.autograd.parameters import HALF_TYPES, optimized_parameters, some_of, type_name

_SAMPLE_SIZE = 4096
_LOST_SHARE = 1 / 3
_ADAM_BOUND = 100  # a sound update of Adam is at most a few times the rate
_KEEPS_REMAINDERS = re.compile("kahan|compensat|stochastic|master", re.IGNORECASE)


class _Sample(NamedTuple):
    weight: Tensor
    values: Tensor
    gradient: Tensor


class HalfWeights(Check):
    """Looks at the steps 1, 2, 4, 8 and so on, since a warm-up can hide both faults at first."""

    name = "half-weights"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._steps: Counter[int] = Counter()
        self._rates: dict[int, float] = {}
        self._samples: list[_Sample] = []
        self._is_at_full_rate = False

    def before_update(self, optimizer: Optimizer) -> None:
        step, rate = self._steps[id(optimizer)] + 1, highest_rate(optimizer) or 0.0
        self._is_at_full_rate = _is_at_full_rate(optimizer, rate, self._rates.get(id(optimizer)))
        self._rates[id(optimizer)] = rate
        if self.has_reported or step.bit_count() > 1:
            return
        weights = [weight for weight in optimized_parameters(optimizer) if weight.dtype in HALF_TYPES]
        dense = [weight for weight in weights if weight.grad is not None and not weight.grad.is_sparse]
        self._samples = [_Sample(weight, _sample(weight), _sample(weight.grad)) for weight in dense]

    def after_update(self, optimizer: Optimizer) -> None:
        self._steps[id(optimizer)] += 1
        # A step whose gradients were not finite has been left out, by dropping them.
        samples, self._samples = self._samples, []
        if samples and all(each.weight.grad is not None and each.values.isfinite().all() for each in samples):
            self._judge(optimizer, samples)

    def _judge(self, optimizer: Optimizer, samples: list[_Sample]) -> None:
        kind, name = type_name(samples[0].weight.dtype), type(optimizer).__name__
        mixed = 'Trainer(precision="bf16-mixed") or "16-mixed"' if self.loop.is_lightning else "torch.autocast"
        fix = f"Call model.float(), and use {mixed} for speed."
        if broken := [each.weight for each in samples if not local_values(each.weight).isfinite().all()]:
            self.warn(
                f"A step of {name} made {some_of(self.names_of(broken))} NaN or infinite, from finite gradients: "
                f"the weights are stored in {kind}, which is too narrow for the optimizer's state.\n{fix}"
            )
            return
        moves = [(_sample(each.weight) - each.values).abs() for each in samples]
        if thrown := [each for each, move in zip(samples, moves, strict=True) if _is_thrown(optimizer, each, move)]:
            self.warn(
                f"A step of {name} moved {some_of(self.names_of([each.weight for each in thrown]))} by up to "
                f"{max(move.max().item() for move in moves if move.numel()):.2g}, far beyond its rate: the weights "
                f"are stored in {kind}, which is too narrow for the optimizer's state.\n{fix}"
            )
            return
        due = [each.gradient != 0 for each in samples]
        lost = sum(int((is_due & (move == 0)).sum()) for is_due, move in zip(due, moves, strict=True))
        share = lost / max(1, sum(int(is_due.sum()) for is_due in due))
        if share > _LOST_SHARE and self._is_at_full_rate and not _keeps_remainders(optimizer):
            self.warn(
                f"{share:.0%} of the updates of {name} were lost in a step: the weights are stored in {kind}, "
                f"in which so small a change rounds away.\n{fix}"
            )


def _sample(tensor: Any) -> Tensor:
    values = local_values(tensor.detach()).flatten()
    return values[:: len(values) // _SAMPLE_SIZE + 1].float()


def _is_at_full_rate(optimizer: Optimizer, rate: float, previous: float | None) -> bool:
    """Neither in a warm-up nor far into a decay, where small updates are meant."""
    scheduled = highest_rate(optimizer, "initial_lr")
    if scheduled is None:
        return rate > 0 and (previous is None or rate == previous)
    return previous is not None and scheduled / 2 <= rate <= previous


def _is_thrown(optimizer: Optimizer, sample: _Sample, move: Tensor) -> bool:
    rate = highest_rate(optimizer)
    if not (rate and isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)):
        return False
    rounding = sample.values.abs() * torch.finfo(sample.weight.dtype).eps
    return bool((move > _ADAM_BOUND * rate * (1 + sample.values.abs()) + rounding).any())


def _keeps_remainders(optimizer: Optimizer) -> bool:
    """Some optimizers carry what rounding drops over to later steps."""
    state: Any = next(iter(optimizer.state.values()), {})
    settings = [key for key, value in optimizer.defaults.items() if value is not False]
    keys = [*settings, *(state if isinstance(state, dict) else ())]
    return any(_KEEPS_REMAINDERS.search(str(key)) for key in keys)
