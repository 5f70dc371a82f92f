"""Copies of a weight that differ between the processes of a data-parallel run."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.autograd.norms import is_sharded
from lightning_finetune.autograd.parameters import some_of

_FIRST_STEP = 2
_EVERY_N_STEPS = 1000
_TOLERANCE = 1e-5  # as a share of the weight's norm, since unlike devices add up in unlike orders


class DriftedReplicas(Check):
    """Every process runs this at the same steps, and comes to the same result."""

    name = "drifted-replicas"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._steps = 0

    def after_update(self, optimizer: Optimizer) -> None:
        self._steps += 1
        if self._steps % _EVERY_N_STEPS == _FIRST_STEP:
            self._compare()

    def after_epoch(self) -> None:
        self._compare()

    def _compare(self) -> None:
        averages_rarely = any(hasattr(optimizer, "averager") for optimizer in self.loop.optimizers)
        if self.has_reported or self.loop.world_size == 1 or averages_rarely:
            return
        weights = [weight for weight in self.loop.replicated_weights() if _is_whole(weight)]
        if not weights:
            return
        own = torch.stack([_fingerprint(weight).to(weights[0].device) for weight in weights])
        every = own.new_empty(self.loop.world_size, *own.shape)
        torch.distributed.all_gather(list(every), own)
        spread = (every.amax(0) - every.amin(0)).amax(1)
        differs = (spread > _TOLERANCE * every[:, :, 1].amax(0)).tolist()
        if drifted := [weight for weight, flag in zip(weights, differs, strict=True) if flag]:
            self.stop(
                f"The processes' copies of {some_of(self.names_of(drifted))} have drifted apart (step "
                f"{self.loop.step}), so each trains a model of its own, and only the first is saved.\n"
                + self._likely_cause()
            )

    def _likely_cause(self) -> str:
        if any(map(is_sharded, self.model.parameters())):
            return "Only the gradients of sharded parameters are averaged. Call fully_shard on a module that holds it."
        if not self.loop.is_lightning:
            return (
                "Call the DDP wrapper and not its module, and end no_sync() before the last backward pass of a step. "
                "Also look for a learning rate, or a change of a weight, that differs between processes."
            )
        if self.loop.is_manual:
            return "Use self.manual_backward(loss): after loss.backward(), DDP does not average the gradients."
        return (
            "Look for a learning rate that differs between processes, and for code that changes a weight or its "
            "gradient from a process's own data or random numbers."
        )


def _is_whole(weight: Tensor) -> bool:
    return weight.is_floating_point() and not (is_sharded(weight) or is_lazy(weight))


def _fingerprint(weight: Tensor) -> Tensor:
    values = weight.detach()
    wide = torch.promote_types(values.dtype, torch.float32)
    return torch.stack([values.sum(dtype=wide), torch.linalg.vector_norm(values, dtype=wide)]).float()
