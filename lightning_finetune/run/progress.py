"""What happened at each step, kept for the report and shown as it goes."""

import time
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from tqdm import tqdm

from lightning_finetune.callbacks.gradient_collector import GradientCollector
from lightning_finetune.console import progress_bar, say
from lightning_finetune.data.plan import TrainingPlan
from lightning_finetune.report.figures import scores_line
from lightning_finetune.run import ranks
from lightning_finetune.run.task_module import TaskModule


class SeedEachBatch(Callback):
    """Makes dropout a function of the position in the run, so that a checkpoint needs no random state."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        position = [self._seed, trainer.current_epoch, batch_idx, trainer.global_rank]
        seed = int(np.random.SeedSequence(position).generate_state(1)[0])
        if pl_module.device.type == "cpu":
            # torch.manual_seed would also queue a call for every kind of device, at a cost that small steps feel.
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)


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

    def __init__(self, history: History, steps: int) -> None:
        self._history, self._steps = history, steps
        self._bar = tqdm(disable=True)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar = progress_bar("Training", "step", total=self._steps, initial=trainer.global_step)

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
