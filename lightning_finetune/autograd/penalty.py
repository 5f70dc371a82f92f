"""L1 and L2 penalties, as a term of the loss or added straight to the gradient."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_finetune.autograd.norms import is_sharded
from lightning_finetune.autograd.parameters import gather_parameters
from lightning_finetune.errors import ConfigError

# The gradients that no backward pass began.
MADE_BY_PENALTY = WeakIdKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class Penalty:
    """`l1 * sum(abs(w)) + l2 * sum(w**2)` over trainable weights."""

    l1: float = 0.0
    l2: float = 0.0

    def __post_init__(self) -> None:
        for name, strength in (("l1", self.l1), ("l2", self.l2)):
            if not isinstance(strength, Real) or not math.isfinite(strength) or strength < 0:
                raise ConfigError(f"Penalty: {name} must be a finite number of at least 0, not {strength!r}.")

    def __call__(self, *sources: Any) -> Tensor:
        """The penalty on `gather_parameters(*sources)` as a differentiable scalar."""
        total = torch.zeros(())
        for parameter in gather_parameters(*sources):
            weight = parameter.to(torch.promote_types(parameter.dtype, torch.float32))
            for strength, size in ((self.l1, torch.abs), (self.l2, torch.square)):
                if strength:
                    term: Any = size(weight).sum()
                    total = total + strength * (term.full_tensor() if is_sharded(term) else term)
        return total


@torch.no_grad()
def add_penalty_gradient(penalty: Penalty, weight: Tensor) -> None:
    """Add the penalty's gradient to `weight.grad`. A penalty reaches every row, so a sparse gradient becomes dense."""
    if not (penalty.l1 or penalty.l2):
        return
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
        MADE_BY_PENALTY[weight.grad] = True
    elif weight.grad.is_sparse:
        weight.grad = weight.grad.to_dense()
    if penalty.l2:
        weight.grad.add_(weight, alpha=2 * penalty.l2)
    if penalty.l1:
        weight.grad.add_(weight.sign(), alpha=penalty.l1)
