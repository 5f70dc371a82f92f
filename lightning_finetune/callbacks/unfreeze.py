"""The callback for staged unfreezing."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_finetune.autograd.inference_tensors import is_inference
from lightning_finetune.autograd.parameters import (
    frozen_parts,
    optimized_parameters,
    parameters_by_name,
    require_patterns,
    some_of,
    values_by_name,
)
from lightning_finetune.callbacks import distributed
from lightning_finetune.callbacks.frozen_parts import FrozenStatistics, with_dropout_in_attention
from lightning_finetune.callbacks.interception import InterceptingCallback
from lightning_finetune.callbacks.target import target_model
from lightning_finetune.errors import ConfigError

_EXAMPLE = '{"encoder.*": 2, "embedding.*": None}'


class Unfreeze(InterceptingCallback):
    """Keeps the parameters that match a pattern frozen until its epoch starts (from 0; `None` is never).

    Where patterns overlap, the one with the fewest matches wins. Frozen batch norm keeps its running statistics.
    The optimizer holds the waiting parameters from the start, so its groups and schedulers never change shape.
    What is frozen follows from the epoch alone, so there is no state to save.
    """

    _held_norms: list[tuple[nn.Module, bool]] | None

    def __init__(self, schedule: Mapping[str, int | None]) -> None:
        super().__init__()
        require_patterns(schedule, "Unfreeze", _EXAMPLE)
        for pattern, epoch in schedule.items():
            if epoch is not None and (isinstance(epoch, bool) or not isinstance(epoch, int) or epoch < 0):
                raise ConfigError(f"Unfreeze: '{pattern}' needs an epoch from 0, or None for never, not {epoch!r}.")
        self.schedule = dict(schedule)
        self._epoch: int | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()
        distributed.mend_sharding(trainer, self._intercept)
        if stage != "fit":
            return
        # The model is complete only when the strategy sets up, after the module's setup and configure_model.
        self._intercept(trainer.strategy, "setup", self._set_up_strategy)
        # The Tuner trains before `on_fit_start`, and calls no hook of ours.
        self._intercept(trainer.strategy, "on_train_batch_start", partial(self._start_batch, pl_module))
        FrozenStatistics(trainer).protect(self._intercept)
        if trainer.strategy.root_device.type == "mps":
            self._intercept(trainer.strategy, "training_step", with_dropout_in_attention)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enter(trainer, trainer.current_epoch)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._enter(trainer, trainer.current_epoch)  # a run that resumes within an epoch skips the hook above
        self._hold_norms(pl_module)

    def ever_trainable(self, model: nn.Module) -> dict[int, bool]:
        """For each parameter that the patterns match, by its id, whether it trains in some epoch."""
        return {id(weight): start is not None for _, weight, start in self._starts(model)}

    def _start_batch(self, pl_module: LightningModule, start: Callable[..., None], *args: Any) -> None:
        self._hold_norms(pl_module)
        start(*args)

    def _hold_norms(self, pl_module: LightningModule) -> None:
        if self._held_norms is None:
            modules = (module for part in frozen_parts(target_model(pl_module)) for module in part.modules())
            self._held_norms = [(norm, norm.training) for norm in modules if hasattr(norm, "running_mean")]
        for norm, _ in self._held_norms:
            norm.eval()

    def _set_up_strategy(self, set_up: Callable[[Trainer], None], trainer: Trainer) -> None:
        """Show configure_optimizers every parameter that will ever train."""
        self._set_trainable(trainer, math.inf)
        set_up(trainer)
        self._complete_optimizer(trainer)
        distributed.follow_trainable_parameters(trainer)
        self._epoch = None
        self._enter(trainer, trainer.current_epoch)

    def _enter(self, trainer: Trainer, epoch: int) -> None:
        if epoch == self._epoch:
            return
        self._epoch = epoch
        self._set_trainable(trainer, epoch)
        self._free_norms()
        distributed.follow_trainable_parameters(trainer)
        if epoch:
            distributed.follow_unfrozen_shards(trainer.lightning_module)

    def _starts(self, model: nn.Module) -> list[tuple[str, nn.Parameter, int | None]]:
        starts = values_by_name(model, self.schedule, "Unfreeze")
        return [(name, weight, starts[name]) for name, weight in parameters_by_name(model).items() if name in starts]

    def _set_trainable(self, trainer: Trainer, epoch: float) -> None:
        distributed.reshard(trainer.lightning_module)
        for name, parameter, start in self._starts(target_model(trainer.lightning_module)):
            is_due = start is not None and start <= epoch
            if is_due and is_inference(parameter):
                raise ConfigError(f"Unfreeze: '{name}' is an inference tensor. Add CloneInferenceTensors().")
            parameter.requires_grad = is_due and (parameter.dtype.is_floating_point or parameter.dtype.is_complex)
        if not any(parameter.requires_grad for parameter in trainer.lightning_module.parameters()):
            raise ConfigError(
                f"Unfreeze({self.schedule}) leaves no parameter to train in epoch {self._epoch or 0}.\n"
                "Leave a part out of the patterns, or give it epoch 0."
            )

    def _complete_optimizer(self, trainer: Trainer) -> None:
        held = {id(parameter) for optimizer in trainer.optimizers for parameter in optimized_parameters(optimizer)}
        distributed.reshard(trainer.lightning_module)
        starts = self._starts(target_model(trainer.lightning_module))
        absent = {name: weight for name, weight, start in starts if start is not None and id(weight) not in held}
        if not absent:
            return
        if len(trainer.optimizers) != 1:
            raise ConfigError(
                f"Unfreeze: none of the {len(trainer.optimizers)} optimizers holds {some_of(list(absent))}.\n"
                "Give them to one in configure_optimizers. They take no optimizer memory while they are frozen."
            )
        group = trainer.optimizers[0].param_groups[0]
        group["params"] += absent.values()
        if "param_names" in group:
            group["param_names"] += absent

    def _free_norms(self) -> None:
        for norm, was_training in reversed(self._held_norms or []):
            norm.train(was_training)
        self._held_norms = None

    def _state_between_runs(self) -> dict[str, Any]:
        return super()._state_between_runs() | {"_held_norms": None}

    def _release(self) -> None:
        self._free_norms()
        super()._release()
