"""What the batches of one optimizer step left behind, kept until the step is known to be finite."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_finetune.audit import nonfinite
from lightning_finetune.autograd.parameters import plain_name
from lightning_finetune.autograd.snapshots import BufferSnapshot, RandomState
from lightning_finetune.callbacks.target import name_prefix

# Bounds the memory where manual optimization steps rarely, or never through Lightning.
_MAX_BATCHES = 64


@dataclass
class _Batch:
    args: tuple[Any, ...]
    random_state: RandomState
    losses: list[Tensor] = field(default_factory=list)


class StepRecord:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._batches: deque[_Batch] = deque(maxlen=_MAX_BATCHES)
        self.buffers = BufferSnapshot(trainer.lightning_module)

    def add_batch(self, args: tuple[Any, ...]) -> None:
        self._batches.append(_Batch(args, RandomState(self._trainer.strategy.root_device)))

    def add_loss(self, loss: Tensor) -> None:
        self._batches[-1].losses.append(loss.detach())

    def has_loss(self) -> bool:
        return any(batch.losses for batch in self._batches)

    def loss_is_finite(self) -> bool:
        return self._broken_batch() is None

    def origin_before_backward(self) -> str | None:
        """Where the NaN began, if this process's data, weights or forward pass show it."""
        broken = self._broken_batch()
        batches = [batch.args[0] for batch in ([broken] if broken else self._batches)]
        for batch in batches:
            if origin := nonfinite.origin_in_batch(batch, count_infinity=False):
                return origin
        origin = nonfinite.origin_in_weights(self._parameters())
        if origin or broken is None:
            return origin
        return (
            self._repeat(broken)
            or nonfinite.origin_in_batch(batches[0], count_infinity=True)
            or nonfinite.origin_in_gradients({}, loss_is_finite=False)
        )

    def origin_in_backward(self) -> str:
        return nonfinite.origin_in_gradients(self._parameters(), loss_is_finite=self.has_loss() or None)

    def _parameters(self) -> dict[str, Tensor]:
        module = self._trainer.lightning_module
        return {plain_name(name, name_prefix(module)): weight for name, weight in module.named_parameters()}

    def _broken_batch(self) -> _Batch | None:
        return next((batch for batch in self._batches if not all(map(nonfinite.is_finite, batch.losses))), None)

    def _repeat(self, batch: _Batch) -> str | None:
        trainer, module = self._trainer, self._trainer.lightning_module
        # A repeated step would wait for the other processes, or step the optimizer itself.
        if trainer.world_size > 1 or not module.automatic_optimization:
            return None

        def step() -> None:
            vars(module)["log"] = lambda *args, **kwargs: None  # origin_in_forward puts everything back
            batch.random_state.restore()
            with torch.enable_grad(), trainer.precision_plugin.train_step_context():
                module.training_step(*batch.args)

        return nonfinite.origin_in_forward(module, name_prefix(module), step)
