"""Copies of a weight that differ between the processes of a data-parallel run."""

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.autograd.norms import is_sharded
from lightning_finetune.autograd.parameters import some_of
from lightning_finetune.callbacks.packages import is_a

_FIRST_BATCH = 2
_EVERY_N_BATCHES = 1000
_TOLERANCE = 1e-5  # as a share of the weight's norm, since unlike devices add up in unlike orders


class DriftedReplicas(Check):
    """Every process runs this at the same batches, and comes to the same result."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._batches = 0

    def after_batch(self) -> None:
        self._batches += 1
        if self._batches % _EVERY_N_BATCHES == _FIRST_BATCH:
            self._compare()

    def after_epoch(self) -> None:
        self._compare()

    def _compare(self) -> None:
        weights = [] if self.has_warned or self.trainer.world_size == 1 else self._replicated_weights()
        if not weights:
            return
        device = self.trainer.strategy.root_device
        own = torch.stack([_fingerprint(weight).to(device) for weight in weights])
        every = self.trainer.strategy.all_gather(own)
        spread = (every.amax(0) - every.amin(0)).amax(1)
        differs = (spread > _TOLERANCE * every[:, :, 1].amax(0)).tolist()
        if drifted := [weight for weight, flag in zip(weights, differs, strict=True) if flag]:
            self.warn(
                f"The processes' copies of {some_of(self.names_of(drifted))} have drifted apart (epoch "
                f"{self.trainer.current_epoch}), so each trains a model of its own, and only the first is saved.\n"
                + self._likely_cause()
            )

    def _replicated_weights(self) -> list[Tensor]:
        strategy, wrapper = self.trainer.strategy, self.trainer.strategy.model
        is_ddp = isinstance(wrapper, DistributedDataParallel)
        averages_rarely = any(hasattr(optimizer, "averager") for optimizer in self.trainer.optimizers)
        if not (is_ddp or is_a(strategy, "ModelParallelStrategy")) or averages_rarely or _has_own_averager(strategy):
            return []
        left_alone = getattr(wrapper, "parameters_to_ignore", ()) if is_ddp else ()
        weights = [weight for name, weight in self.module.named_parameters() if name not in left_alone]
        return [
            weight for weight in weights if weight.is_floating_point() and not (is_sharded(weight) or is_lazy(weight))
        ]

    def _likely_cause(self) -> str:
        if is_a(self.trainer.strategy, "ModelParallelStrategy"):
            return "Only the gradients of sharded parameters are averaged. Call fully_shard on a module that holds it."
        if not self.module.automatic_optimization:
            return "Use self.manual_backward(loss): after loss.backward(), DDP does not average the gradients."
        return (
            "Look for a learning rate that differs between processes, and for code that changes a weight or its "
            "gradient from a process's own data or random numbers."
        )


def _fingerprint(weight: Tensor) -> Tensor:
    values = weight.detach()
    wide = torch.promote_types(values.dtype, torch.float32)
    return torch.stack([values.sum(dtype=wide), torch.linalg.vector_norm(values, dtype=wide)]).float()


def _has_own_averager(strategy: object) -> bool:
    """Post-local SGD lets the replicas drift on purpose. Lightning has no public way to ask."""
    return getattr(strategy, "_model_averaging_period", None) is not None
