"""The callback that keeps inference tensors out of training."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_finetune.audit.session import Options, Session
from lightning_finetune.autograd.inference_tensors import InferenceGuard, repair_batch, repair_module
from lightning_finetune.autograd.parameters import some_of
from lightning_finetune.autograd.watching import Watcher
from lightning_finetune.callbacks.distributed import first_of_ranks, on_any_rank
from lightning_finetune.callbacks.gradient_collector import GradientCollector
from lightning_finetune.callbacks.interception import InterceptingCallback
from lightning_finetune.callbacks.lightning_loop import LightningLoop, checked_training_step, end_training
from lightning_finetune.callbacks.target import name_prefix
from lightning_finetune.errors import FineTuneWarning, GradientError

_FIRST_STEPS = 10
_MAX_NAMES = 1000  # a batch may have new keys at each step


class CloneInferenceTensors(InterceptingCallback):
    """Replaces inference tensors in the model and in batches by normal ones, and says once what it repaired.

    It also runs `validate`, `test` and `predict` under `torch.no_grad()`, so that the caches they fill are normal.

    Args:
        every_step: Inference tensors that arise inside `forward` are looked for in the first ten steps and in the
            first after each epoch or validation, and from then on only if there were any. True looks in every step.

    Attributes:
        repaired: The names of what was repaired.
    """

    _session: Session | None
    _inference_loops: list[Any]

    def __init__(self, *, every_step: bool = False) -> None:
        super().__init__()
        self.every_step = every_step
        self.repaired: list[str] = []
        self._said = False
        self._steps_to_guard = 0
        self._arise_in_forward = False
        self._model_is_due = False
        self._evaluated = False

    def state_dict(self) -> dict[str, Any]:
        return {"version": 1, "repaired": list(self.repaired), "arise_in_forward": self._arise_in_forward}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.repaired = list(dict.fromkeys([*state_dict["repaired"], *self.repaired]))
        self._said = self._said or bool(state_dict["repaired"])
        self._arise_in_forward = state_dict["arise_in_forward"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()
        # Before a checkpoint is loaded into the parameters, and before a strategy or an optimizer takes them.
        self._repair_model(trainer)
        loops = (trainer.validate_loop, trainer.test_loop, trainer.predict_loop)
        self._inference_loops = [loop for loop in loops if loop.inference_mode]
        for loop in self._inference_loops:
            loop.inference_mode = False
        self._steps_to_guard, self._evaluated = _FIRST_STEPS, False
        for name in ("validation_step", "test_step", "predict_step"):
            self._intercept(trainer.strategy, name, partial(self._evaluation_step, trainer))
        if stage != "fit":
            return
        self._intercept(trainer.strategy, "training_step", partial(self._training_step, trainer))
        # A clone can turn a crash into a weight that silently never learns, so somebody has to look for that.
        if not any(isinstance(callback, GradientCollector) for callback in trainer.callbacks):  # type: ignore[attr-defined]
            self._session = Session(LightningLoop(trainer), Options(), checks=[])
            self._intercept_while_listed(trainer, trainer.strategy, "training_step", self._checked_step)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._repair_model(trainer)  # the module's own setup and configure_model have run since
        self._model_is_due = True

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._model_is_due = True

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._model_is_due = True

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._session and self.repaired:
            self._session.before_backward(loss)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.after_backward()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._session:
            fault = self._session.reporter.weigh(self._session.cuts.fault(optimizer)) if self.repaired else None
            if on_any_rank(trainer, fault is not None)[0]:
                raise GradientError(first_of_ranks(trainer, fault))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *batch: Any) -> None:
        if self._session:
            self._session.cuts.after_update()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            end_training(trainer, self._session)

    def _checked_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._session and (self.repaired or self._steps_to_guard):
            return checked_training_step(self._session, step, *args, **kwargs)
        return step(*args, **kwargs)

    def _repair_model(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        self._note(repair_module(module, trainer.optimizers, name_prefix(module)))

    def _training_step(self, trainer: Trainer, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        if self._model_is_due:
            self._model_is_due = False
            self._steps_to_guard = max(self._steps_to_guard, 1)
            self._repair_model(trainer)
        batch, paths = repair_batch(batch)
        self._note(paths)
        is_due = self._steps_to_guard > 0
        self._steps_to_guard -= is_due
        try:
            output = self._run(trainer.lightning_module, partial(step, batch, *args), is_due)
        except RuntimeError as error:
            if "inference tensor" not in str(error).lower():
                raise
            site = Watcher(trainer.lightning_module, name_prefix(trainer.lightning_module)).site(error)
            raise GradientError(
                f"{site.part} met an inference tensor{site.at} that could not be cloned: {error}\n"
                "Use torch.no_grad() in place of torch.inference_mode() where it is made. If only some steps make "
                "it, CloneInferenceTensors(every_step=True) helps too."
            ) from error
        self._say(trainer)
        return output

    def _evaluation_step(self, trainer: Trainer, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        """Outside inference mode, an in-place operation refuses an inference tensor even with gradients off."""
        is_due, self._evaluated = not self._evaluated, True
        return self._run(trainer.lightning_module, partial(step, repair_batch(batch)[0], *args), is_due)

    def _run(self, module: LightningModule, step: Callable[[], Any], guard_is_due: bool) -> Any:
        if not (guard_is_due or self._arise_in_forward or self.every_step):
            return step()
        guard = InferenceGuard(module, name_prefix(module), self._note_in_forward)
        with guard.watching():
            return step()

    def _note_in_forward(self, name: str) -> None:
        self._arise_in_forward = True
        self._note([name])

    def _note(self, names: list[str]) -> None:
        if names and len(self.repaired) < _MAX_NAMES:
            self.repaired = list(dict.fromkeys([*self.repaired, *names]))

    def _say(self, trainer: Trainer) -> None:
        if self.repaired and not self._said and trainer.is_global_zero:
            self._said = True
            warnings.warn(
                f"Replaced inference tensors, which autograd refuses, by normal ones: {some_of(self.repaired)}.\n"
                "Training is not affected. To avoid them, use torch.no_grad() in place of torch.inference_mode().",
                FineTuneWarning,
                stacklevel=2,
            )

    def _state_between_runs(self) -> dict[str, Any]:
        return super()._state_between_runs() | {"_session": None, "_inference_loops": []}

    def _release(self) -> None:
        for loop in self._inference_loops:
            loop.inference_mode = True
        super()._release()
