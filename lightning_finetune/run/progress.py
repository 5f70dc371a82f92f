"""How a run is going: what happened at each step, the bar that shows it, and whether to stop early."""

import re
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from tqdm import tqdm

from lightning_finetune import console
from lightning_finetune.callbacks.gradient_collector import GradientCollector
from lightning_finetune.console import progress_bar, say
from lightning_finetune.data.batches import TrainingPlan
from lightning_finetune.errors import ConfigError, FineTuneWarning
from lightning_finetune.report.figures import scores_line
from lightning_finetune.run.machine import ranks
from lightning_finetune.run.settings import StoppingSettings
from lightning_finetune.run.task_module import TaskModule
from lightning_finetune.tasks import Task

_ALWAYS_LOGGED = ("train/loss", "train/grad_norm", "epoch", "step")


class History(Callback):
    """The loss and the gradient norm of each step, each validation's scores, and the speed."""

    def __init__(self, plan: TrainingPlan, collector: GradientCollector) -> None:
        self._plan, self._collector = plan, collector
        self.losses: list[float] = []
        self.gradient_norms: list[float] = []
        self.validations: list[dict[str, Any]] = []
        self.rows, self.seconds = 0, 0.0

    @property
    def rows_per_second(self) -> float:
        return self.rows / self.seconds if self.seconds else 0.0

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("losses", "gradient_norms", "validations", "rows", "seconds")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since = time.perf_counter()

    on_train_epoch_start = on_train_start

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step > len(self.losses):
            norm = self._collector.last_norm
            self.losses.append(ranks.mean(self._collector.last_loss))
            self.gradient_norms.append(float("nan" if norm is None else norm))
        now = time.perf_counter()
        self.rows += len(self._plan.batch(trainer.current_epoch, batch_idx))
        self.seconds += now - self._since
        self._since = now

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, TaskModule)
        if not trainer.sanity_checking:
            self.validations.append({"step": trainer.global_step, **pl_module.scores})
        self._since = time.perf_counter()


class Progress(Callback):
    """One bar over all steps, and a line for each validation."""

    def __init__(self, history: History, steps: int, title: str = "Training") -> None:
        self._history, self._steps, self._title = history, steps, title
        self._bar = tqdm(disable=True)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar = progress_bar(self._title, "step", total=self._steps, initial=trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *batch: Any) -> None:
        if trainer.global_step > self._bar.n:
            self._bar.set_postfix_str(f"loss {np.mean(self._history.losses[-20:]):.3f}", refresh=False)
            self._bar.update()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, TaskModule)
        if not trainer.sanity_checking:
            say(f"Epoch {trainer.current_epoch + 1}, validation: {scores_line(pl_module.task, pl_module.scores)}")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._bar.close()


class StopEarly(Callback):
    """Carries out `early_stopping.*`, keeps a resumed run stopped, and says why a run is shorter than planned.

    It judges by the history alone, so a run may be resumed with more patience.
    """

    def __init__(self, settings: StoppingSettings, task: Task, history: History, steps: int) -> None:
        self._patience, self._min_delta = settings.patience, settings.min_delta
        self._name = (settings.monitor or task.score_names[0]).removeprefix("val/")
        if self._name not in task.scores:
            raise ConfigError(
                f"early_stopping.monitor is {settings.monitor!r}, but it must be one of {', '.join(task.scores)}."
            )
        self._score, self._history, self._steps = task.scores[self._name], history, steps
        self._reason = ""
        self.has_stopped = False

    def require_validations(self, most: float) -> None:
        """`most` is how many validations the whole run would have."""
        if self._patience is None or most > self._patience + 1:
            return
        if most == 0:
            raise ConfigError("early_stopping.patience needs validation rows, and this run validates none.")
        warnings.warn(
            f"With early_stopping.patience={self._patience}, a run of {most} validations cannot stop early. Raise "
            "trainer.max_epochs, or validate more often: +trainer.val_check_interval=0.25.",
            FineTuneWarning,
            stacklevel=2,
        )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._judge(trainer, self._history.validations)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        states = checkpoint["callbacks"]
        self._judge(trainer, states[self._history.state_key]["validations"])
        # Lightning's own callback stores that it has stopped, but would train on.
        if any(states.get(each.state_key, {}).get("stopping_reason") for each in trainer.early_stopping_callbacks):
            trainer.should_stop = True

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.has_stopped = trainer.should_stop and trainer.global_step < self._steps
        if self.has_stopped and ranks.is_first():
            reasons = [self._reason, *(each.stopping_reason_message for each in trainer.early_stopping_callbacks)]
            reason = next(filter(None, reasons), "trainer.max_time or a callback asked for it.")
            console.say(f"Stopped early, after step {trainer.global_step:,} of {self._steps:,}: {reason}")

    def _judge(self, trainer: Trainer, validations: Sequence[Mapping[str, Any]]) -> None:
        if self._patience is None:
            return
        sign = 1 if self._score.higher_is_better else -1
        best, waited = float("-inf"), 0
        for validation in validations:
            value = validation[self._name]
            if value is not None and sign * value > best + self._min_delta:
                best, waited = sign * value, 0
            else:
                waited += 1
        if waited >= self._patience:
            trainer.should_stop = True
            self._reason = f"{self._score.title} has not improved in {waited} of the latest validations."


def require_monitors(callbacks: Mapping[str, Callback], validated: Sequence[str]) -> None:
    """Lightning would notice a wrong `monitor` only after an epoch. `validated` are the scores' names."""
    logged = [*(f"val/{name}" for name in validated), *_ALWAYS_LOGGED]
    logs_more = any(not type(each).__module__.startswith("lightning") for each in callbacks.values())
    for name, callback in callbacks.items():
        if not isinstance(callback, EarlyStopping | ModelCheckpoint) or not getattr(callback, "strict", True):
            continue
        if callback.monitor is None or callback.monitor in logged:
            continue
        meant = [each for each in logged if _letters(callback.monitor) in map(_letters, (each, each.split("/")[-1]))]
        # A callback of the user's own may log it, so there only another spelling of ours is refused.
        if meant or not logs_more:
            raise ConfigError(
                f"callbacks.{name}.monitor is {callback.monitor!r}, which the run does not log."
                + (f" Did you mean {meant[0]}?" if meant else "")
                + f" It logs {', '.join(logged)}."
            )


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
