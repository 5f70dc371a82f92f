"""The one read by the host in an ordinary step. On an accelerator each read waits for all queued work."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_finetune.autograd.norms import local_values
from lightning_finetune.callbacks.distributed import sum_over_ranks


class StepValues(NamedTuple):
    norm: float
    loss: float
    """The sum of this process's losses."""
    has_fault: bool
    """On any process."""
    is_broken: bool
    """Whether the norm is NaN or infinite on any process."""
    others: dict[str, float]


@torch.no_grad()
def read_step(
    trainer: Trainer, norm: Tensor, loss: Tensor | float, has_fault: bool, others: Mapping[str, Tensor]
) -> StepValues:
    """Bring all that a step needs to the host at once, with no upload. Every process must call this."""
    device = trainer.strategy.root_device
    norm = norm.to(device)
    loss = loss if isinstance(loss, Tensor) else torch.full_like(norm, loss)
    numbers = [local_values(tensor).to(norm).sum() for tensor in (loss, *others.values())]
    flags = torch.stack([torch.full_like(norm, has_fault), norm.isfinite().logical_not().to(norm)])
    if trainer.world_size > 1:
        flags = sum_over_ranks(trainer, flags.float()).to(norm)
    faults, broken, norm_value, loss_value, *values = torch.cat([flags, torch.stack([norm, *numbers])]).tolist()
    return StepValues(norm_value, loss_value, faults > 0, broken > 0, dict(zip(others, values, strict=True)))


def on_host(value: float) -> Tensor:
    """For `log`, which would upload a float to the model's device, and read it back for each logger."""
    return torch.tensor(value, device="cpu")
