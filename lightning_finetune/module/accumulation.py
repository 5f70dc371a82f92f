"""The mean of a step's losses, where its batches count unequally and their total is not known beforehand."""

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_finetune.autograd.groups import optimized_parameters
from lightning_finetune.autograd.norms import scale_gradients
from lightning_finetune.callbacks.distributed import sum_over_ranks


class RunningMean:
    """Keeps the gradient that of the mean over the batches so far, by scaling down what the earlier ones left."""

    def __init__(self) -> None:
        self._step: int | None = None
        self._total = torch.zeros(())

    def weigh(self, trainer: Trainer, loss: Tensor, count: Tensor | None) -> Tensor:
        """The loss to call `backward` on. It is a mean of `count` items; with None, each batch counts the same."""
        processes = trainer.world_size
        if count is None:
            count = torch.ones((), device=loss.device)
            added = count * processes
        else:
            added = sum_over_ranks(trainer, count.clone())
        is_first = self._step != trainer.global_step
        total = added if is_first else self._total + added
        if not is_first:
            # Between forward and backward, FSDP shows whole copies in the module. The gradients are on its shards.
            weights = [weight for optimizer in trainer.optimizers for weight in optimized_parameters(optimizer)]
            scale_gradients(weights, self._total / total.clamp(min=1))
        self._step, self._total = trainer.global_step, total
        # Lightning has divided the loss by the number of batches, and the gradient will be divided by the processes.
        return loss * (count * (trainer.accumulate_grad_batches * processes) / total.clamp(min=1))
