"""The callback that puts a Trainer's run under the checks, and repairs its steps where that is possible."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_finetune.audit.checks.updates.non_finite import NonFinite
from lightning_finetune.audit.cuts.kept import find_kept, refuse_spent
from lightning_finetune.audit.findings import NOTHING_CHECKED, Fault, OnFault
from lightning_finetune.audit.nonfinite import StepRecord
from lightning_finetune.audit.session import Options, Session
from lightning_finetune.autograd.norms import local_values, total_norm
from lightning_finetune.autograd.parameters import optimized_parameters
from lightning_finetune.callbacks.distributed import (
    UnusedParameters,
    first_of_ranks,
    follow_trainable_parameters,
    mend_sharding,
    on_any_rank,
    sum_over_ranks,
)
from lightning_finetune.callbacks.frozen_parts import FrozenStatistics
from lightning_finetune.callbacks.interception import InterceptingCallback
from lightning_finetune.callbacks.lightning_loop import (
    LightningLoop,
    checked_evaluation_step,
    checked_training_step,
    end_training,
)
from lightning_finetune.callbacks.optimizer_steps import RawSteps, active_scaler, clip_gradients, unscale
from lightning_finetune.errors import ConfigError, GradientError

_RECENT_STEPS = 10  # times `max_skipped_in_a_row`


class GradientCollector(InterceptingCallback):
    """Checks that gradients arrive and are finite, and logs their norm as `train/grad_norm`.

    A trainable parameter that shapes the loss but is cut off from it is a `GradientError`. One that the loss does not
    need is fine, also under DDP. Any other proven fault stops the run too, and what may be meant gets one warning.

    Args:
        on_nonfinite: `"skip"` leaves out an optimizer step whose gradient is NaN or infinite, with a warning, and
            puts buffers back as they were. `"raise"` stops. An fp16 overflow is left to the loss scaler.
        max_skipped_in_a_row: One more skipped step than this stops the training, in a row or as most of the recent.
        ignore: Patterns of parameters that are meant to get no gradient.
        skip: Names of checks to leave out.
        on_fault: `"warn"` turns every stop into a warning.

    Attributes:
        last_norm: The latest finite norm, with penalties and before clipping. None before the first step.
        skipped_steps: How many optimizer steps were left out.
    """

    ignore: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    on_fault = "raise"
    last_loss = 0.0  # the sum of the latest step's losses in this process, also if the step was skipped

    _session: Session
    _observing = ExitStack()
    _were_skipped: deque[bool]
    _last_origin: str
    _record: StepRecord | None
    _loss: Tensor | float
    _to_log: dict[str, Tensor]

    def __init__(
        self,
        *,
        on_nonfinite: Literal["skip", "raise"] = "skip",
        max_skipped_in_a_row: int = 10,
        ignore: Iterable[str] = (),
        skip: Iterable[str] = (),
        on_fault: OnFault = "raise",
    ) -> None:
        super().__init__()
        if on_nonfinite not in ("skip", "raise"):
            raise ConfigError(f'GradientCollector: on_nonfinite must be "skip" or "raise", not {on_nonfinite!r}.')
        if not isinstance(max_skipped_in_a_row, int) or max_skipped_in_a_row < 1:
            raise ConfigError(
                f"GradientCollector: max_skipped_in_a_row must be a whole number from 1, not {max_skipped_in_a_row!r}."
            )
        self.on_nonfinite = on_nonfinite
        self.max_skipped_in_a_row = max_skipped_in_a_row
        self.ignore, self.skip, _ = Options.of(ignore, skip, on_fault)
        self.on_fault = on_fault
        self.last_norm: float | None = None
        self.skipped_steps = 0
        self._skipped_in_a_row: dict[int, int] = {}  # by optimizer
        self._unused = UnusedParameters()
        self._stepped = self._skipped = False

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
        loop = LightningLoop(trainer)
        self._session = session = Session(loop, Options.of(self.ignore, self.skip, self.on_fault))
        strategy, intercept = trainer.strategy, partial(self._intercept_while_listed, trainer)
        for name in ("validation", "test", "predict"):
            intercept(strategy, f"{name}_step", partial(checked_evaluation_step, session, name))
        mend_sharding(trainer, self._intercept)
        if stage != "fit":
            return
        self._were_skipped = deque(maxlen=_RECENT_STEPS * self.max_skipped_in_a_row)
        self._observing.enter_context(session.observing())
        refuse_spent(find_kept(pl_module, loop.prefix).generators, session.reporter.report)
        intercept(strategy, "training_step", partial(self._training_step, trainer))
        intercept(strategy, "backward", self._backward)
        intercept(strategy, "optimizer_step", self._optimizer_step)
        if not pl_module.automatic_optimization:
            before = partial(self.on_before_optimizer_step, trainer, pl_module)
            raw_steps = RawSteps(trainer, self._warn_of_unchecked, before, session.after_update)
            intercept(strategy, "training_step", raw_steps.training_step)
        self._intercept(trainer.precision_plugin, "backward", partial(self._reach_unused, trainer))
        if (scaler := active_scaler(trainer)) and pl_module.automatic_optimization:
            intercept(trainer.precision_plugin, "post_backward", partial(self._while_scaled, scaler))
        self._intercept(trainer.precision_plugin, "clip_gradients", partial(clip_gradients, trainer))
        FrozenStatistics(trainer).protect(self._intercept)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._session.cuts.ignored()  # a pattern that matches nothing is refused before any work is done
        follow_trainable_parameters(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._stepped = True
        if self._record is None or (pl_module.automatic_optimization and not self._record.has_loss()):
            return
        cuts = self._session.cuts
        self._session.tell("before_update", optimizer)
        gradients = [weight.grad for weight in optimized_parameters(optimizer) if weight.grad is not None]
        if not (gradients or self._record.has_loss() or cuts.has_seen_backward):
            return
        fault = self._session.reporter.weigh(cuts.fault(optimizer))
        if gradients:
            unscale(trainer, optimizer)
        values = _read_step(trainer, total_norm(gradients), self._loss, fault is not None, self._to_log)
        self._loss, self._to_log = 0.0, {}
        self.last_loss = values.loss
        for name, value in values.others.items():
            pl_module.log(name, _loggable(value), prog_bar=True, on_step=True, on_epoch=False, batch_size=1)
        if values.has_fault:
            raise GradientError(first_of_ranks(trainer, fault))
        index = next((index for index, other in enumerate(trainer.optimizers) if other is optimizer), 0)
        if values.is_broken:
            self._leave_out(trainer, optimizer, index, self._record)
            return
        self._skipped_in_a_row.pop(index, None)
        self._were_skipped.append(False)
        self.last_norm = values.norm
        if not trainer.barebones:
            name = "train/grad_norm" + (f"_{index}" if index else "")
            pl_module.log(name, _loggable(values.norm), on_step=True, on_epoch=False, batch_size=1)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *batch: Any) -> None:
        self._session.tell("after_batch")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._session.tell("after_epoch")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_if_most_were_skipped(least=1)
        end_training(trainer, self._session)

    def log_after_read(self, name: str, value: Tensor) -> None:
        """Send a number to the loggers and the progress bar with the step's one read, so that they need none."""
        self._to_log[name] = value.detach()

    def _training_step(self, trainer: Trainer, step: Callable[..., Any], *args: Any) -> Any:
        follow_trainable_parameters(trainer)
        loop = self._session.loop
        if self._record is None or self._stepped:
            self._record = StepRecord(loop.model, loop.prefix, trainer.strategy.root_device)
        self._stepped = self._skipped = False
        # A repeated step would wait for the other processes, or step the optimizer itself.
        can_repeat = loop.world_size == 1 and not loop.is_manual
        self._record.add_batch(args[0], partial(_repeat_step, trainer, args) if can_repeat else None)
        with self._session.explaining():
            output = checked_training_step(self._session, step, *args)
        if self._skipped:  # in manual optimization, where a later backward pass may have needed the buffers
            self._record.buffers.restore()
        return output

    def _warn_of_unchecked(self, steps: str) -> None:
        self._report(Fault(NOTHING_CHECKED, f"GradientCollector leaves out {steps}", is_proven=False))

    def _report(self, fault: Fault) -> None:
        self._session.reporter.report(fault, quietly=self._session.loop.rank > 0)

    def _backward(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        """`on_before_backward` would see the loss multiplied by the scale of fp16."""
        if self._record:
            self._record.add_loss(loss)
            self._loss = self._loss + local_values(loss.detach()).sum().float()
        self._session.before_backward(loss)
        with self._session.explaining():
            return backward(loss, *args, **kwargs)

    def _reach_unused(self, trainer: Trainer, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._unused.backward(trainer, partial(backward, *args, **kwargs))
        self._session.after_backward(self._unused.borrowed)

    def _while_scaled(self, scaler: GradScaler, hooks: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._session.while_scaled(scaler):
            return hooks(*args, **kwargs)

    def _optimizer_step(self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        result = step(optimizer, *args, **kwargs)
        self._session.after_update(optimizer)
        return result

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
        self._were_skipped.append(True)
        self._last_origin = origin
        if in_a_row > self.max_skipped_in_a_row:
            message = (
                f"{problem}, which makes {in_a_row} steps in a row.\n{origin}\n"
                "The weights are those of the last finite step. Fix the cause, or lower the learning rate."
            )
            self._report(Fault(NonFinite.name, message))
        self._stop_if_most_were_skipped(least=self.max_skipped_in_a_row + 1)
        self._report(Fault(NonFinite.name, f"{problem}, so the step was skipped.\n{origin}", is_proven=False))

    def _stop_if_most_were_skipped(self, least: int) -> None:
        skipped, steps = sum(self._were_skipped), len(self._were_skipped)
        if skipped >= least and 2 * skipped > steps:
            self._were_skipped.clear()
            message = (
                f"{skipped} of the last {steps} steps were skipped for a gradient that is NaN or infinite, so most of "
                f"the data is not learned.\n{self._last_origin}\nFix the cause, or lower the learning rate."
            )
            self._report(Fault(NonFinite.name, message))

    def _release(self) -> None:
        self._observing.close()
        super()._release()

    def _state_between_runs(self) -> dict[str, Any]:
        return super()._state_between_runs() | {
            "_session": None,
            "_observing": ExitStack(),
            "_record": None,
            "_loss": 0.0,
            "_to_log": {},
        }


class _StepValues(NamedTuple):
    norm: float
    loss: float
    """The sum of this process's losses."""
    has_fault: bool
    """On any process."""
    is_broken: bool
    """Whether the norm is NaN or infinite on any process."""
    others: dict[str, float]


@torch.no_grad()
def _read_step(
    trainer: Trainer, norm: Tensor, loss: Tensor | float, has_fault: bool, others: Mapping[str, Tensor]
) -> _StepValues:
    """The one read by the host in an ordinary step, since each waits for the device. Every process must call this."""
    device = trainer.strategy.root_device
    norm = norm.to(device)
    loss = loss if isinstance(loss, Tensor) else torch.full_like(norm, loss)
    numbers = [local_values(tensor).to(norm).sum() for tensor in (loss, *others.values())]
    flags = torch.stack([torch.full_like(norm, has_fault), norm.isfinite().logical_not().to(norm)])
    if trainer.world_size > 1:
        flags = sum_over_ranks(trainer, flags.float()).to(norm)
    faults, broken, norm_value, loss_value, *values = torch.cat([flags, torch.stack([norm, *numbers])]).tolist()
    return _StepValues(norm_value, loss_value, faults > 0, broken > 0, dict(zip(others, values, strict=True)))


def _loggable(value: float) -> Tensor:
    """For `log`, which would upload a float to the model's device, and read it back for each logger."""
    return torch.tensor(value, device="cpu")


def _repeat_step(trainer: Trainer, args: tuple[Any, ...]) -> None:
    module = trainer.lightning_module
    vars(module)["log"] = lambda *args, **kwargs: None  # the search for a NaN puts all attributes back
    with torch.enable_grad(), trainer.precision_plugin.train_step_context():
        module.training_step(*args)
