"""The callback that checks every optimizer step's gradients."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_finetune.autograd.groups import optimized_parameters
from lightning_finetune.autograd.kept import find_kept, refuse_spent
from lightning_finetune.autograd.norms import total_norm
from lightning_finetune.callbacks.host_read import on_host, read_step
from lightning_finetune.callbacks.interception import InterceptingCallback
from lightning_finetune.callbacks.packages import is_a
from lightning_finetune.callbacks.precision import active_scaler, clip_gradients, unscale
from lightning_finetune.callbacks.replicas import (
    UnusedParameters,
    first_of_ranks,
    follow_trainable_parameters,
    on_any_rank,
)
from lightning_finetune.callbacks.shards import load_sharded_checkpoint
from lightning_finetune.callbacks.step_audit import StepAudit
from lightning_finetune.callbacks.step_record import StepRecord
from lightning_finetune.callbacks.target import name_prefix
from lightning_finetune.errors import ConfigError, FineTuneWarning, GradientError


class GradientCollector(InterceptingCallback):
    """Checks that gradients arrive and are finite, and logs their norm as `train/grad_norm`.

    A trainable parameter that shapes the loss but is cut off from it is a `GradientError`. One that the loss does not
    need is fine, also under DDP.

    Args:
        on_nonfinite: `"skip"` leaves out an optimizer step whose gradient is NaN or infinite, with a warning, and
            puts buffers back as they were. `"raise"` stops. An fp16 overflow is left to the loss scaler.
        max_skipped_in_a_row: One more skipped step in a row than this stops the training.

    Attributes:
        last_norm: The latest finite norm, with penalties and before clipping. None before the first step.
        skipped_steps: How many optimizer steps were left out.
    """

    def __init__(self, *, on_nonfinite: Literal["skip", "raise"] = "skip", max_skipped_in_a_row: int = 10) -> None:
        super().__init__()
        if on_nonfinite not in ("skip", "raise"):
            raise ConfigError(f'GradientCollector: on_nonfinite must be "skip" or "raise", not {on_nonfinite!r}.')
        if not isinstance(max_skipped_in_a_row, int) or max_skipped_in_a_row < 1:
            raise ConfigError(
                f"GradientCollector: max_skipped_in_a_row must be a whole number from 1, not {max_skipped_in_a_row!r}."
            )
        self.on_nonfinite = on_nonfinite
        self.max_skipped_in_a_row = max_skipped_in_a_row
        self.last_norm: float | None = None
        self.last_loss = 0.0  # the sum of the latest step's losses in this process, also if the step was skipped
        self.skipped_steps = 0
        self._skipped_in_a_row: dict[int, int] = {}  # by optimizer
        self._unused = UnusedParameters()
        self._audit: StepAudit | None = None
        self._record: StepRecord | None = None
        self._stepped = self._skipped = False
        self._losses: list[Tensor] = []
        self._to_log: dict[str, Tensor] = {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": 1,
            "last_norm": self.last_norm,
            "skipped_steps": self.skipped_steps,
            "skipped_in_a_row": list(self._skipped_in_a_row.items()),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_norm = state_dict["last_norm"]
        self.skipped_steps = state_dict["skipped_steps"]
        self._skipped_in_a_row = dict(state_dict["skipped_in_a_row"])

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()
        self._audit = StepAudit(trainer)
        for step in ("validation_step", "test_step", "predict_step"):
            self._intercept(trainer.strategy, step, self._audit.evaluation_step)
        if stage == "fit":
            refuse_spent(find_kept(pl_module, name_prefix(pl_module)).generators)
            self._intercept(trainer.strategy, "training_step", self._audit.training_step)
            self._intercept(trainer.strategy, "training_step", partial(self._training_step, trainer))
            self._intercept(trainer.strategy, "backward", self._note_loss)
            self._intercept(trainer.precision_plugin, "backward", partial(self._backward, trainer))
            self._intercept(trainer.precision_plugin, "clip_gradients", partial(clip_gradients, trainer))
            if is_a(trainer.strategy, "ModelParallelStrategy"):
                self._intercept(trainer.strategy, "load_checkpoint", partial(load_sharded_checkpoint, trainer))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        follow_trainable_parameters(trainer)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._audit:
            self._audit.before_backward(loss)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._stepped = True
        if not (self._audit and self._record and self._record.has_loss()):
            return
        fault = self._audit.fault(optimizer)
        gradients = [weight.grad for weight in optimized_parameters(optimizer) if weight.grad is not None]
        if gradients:
            unscale(trainer, optimizer)
        values = read_step(trainer, total_norm(gradients), self._losses, fault is not None, self._to_log)
        self._losses, self._to_log = [], {}
        self.last_loss = values.loss
        for name, value in values.others.items():
            pl_module.log(name, on_host(value), prog_bar=True, on_step=True, on_epoch=False, batch_size=1)
        if values.has_fault:
            raise GradientError(first_of_ranks(trainer, fault))
        index = next((index for index, other in enumerate(trainer.optimizers) if other is optimizer), 0)
        if values.is_broken:
            self._leave_out(trainer, optimizer, index, self._record)
            return
        self._skipped_in_a_row.pop(index, None)
        self.last_norm = values.norm
        if not trainer.barebones:
            name = "train/grad_norm" + (f"_{index}" if index else "")
            pl_module.log(name, on_host(values.norm), on_step=True, on_epoch=False, batch_size=1)

    def log_after_read(self, name: str, value: Tensor) -> None:
        """Send a number to the loggers and the progress bar with the step's one read, so that they need none."""
        self._to_log[name] = value.detach()

    def _note_loss(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        """`on_before_backward` would see it multiplied by the scale of fp16."""
        if self._record:
            self._record.add_loss(loss)
            self._losses.append(loss.detach())
        return backward(loss, *args, **kwargs)

    def _training_step(self, trainer: Trainer, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        follow_trainable_parameters(trainer)
        if self._record is None or self._stepped:
            self._record = StepRecord(trainer)
        self._stepped = self._skipped = False
        self._record.add_batch(args)
        output = step(*args, **kwargs)
        if self._skipped:  # in manual optimization, where a later backward pass may have needed the buffers
            self._record.buffers.restore()
        return output

    def _backward(self, trainer: Trainer, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._unused.backward(trainer, partial(backward, *args, **kwargs))
        if self._audit:
            self._audit.after_backward(self._unused.borrowed)

    def _leave_out(self, trainer: Trainer, optimizer: Optimizer, index: int, record: StepRecord) -> None:
        scaler = active_scaler(trainer)
        # Below a scale of 1 the scaler has nothing left to cure.
        if scaler and scaler.get_scale() >= 1 and not on_any_rank(trainer, not record.loss_is_finite())[0]:
            return
        origin = first_of_ranks(trainer, record.origin_before_backward()) or record.origin_in_backward()
        for parameter in optimized_parameters(optimizer):
            parameter.grad = None  # a zero would still let momentum and weight decay move it
        self._skipped = True
        if trainer.lightning_module.automatic_optimization:
            record.buffers.restore()
        problem = f"The gradient of step {trainer.global_step} (epoch {trainer.current_epoch}) is NaN or infinite"
        if self.on_nonfinite == "raise":
            raise GradientError(f'{problem}.\n{origin}\nFix that, or leave such steps out with on_nonfinite="skip".')
        self.skipped_steps += 1
        in_a_row = self._skipped_in_a_row[index] = self._skipped_in_a_row.get(index, 0) + 1
        if in_a_row > self.max_skipped_in_a_row:
            raise GradientError(
                f"{problem}, which makes {in_a_row} steps in a row.\n{origin}\n"
                "The weights are those of the last finite step. Fix the cause, or lower the learning rate."
            )
        if trainer.is_global_zero:
            warnings.warn(f"{problem}, so the step was skipped.\n{origin}", FineTuneWarning, stacklevel=2)

    def _release(self) -> None:
        super()._release()
        self._audit = self._record = None
        self._losses, self._to_log = [], {}
