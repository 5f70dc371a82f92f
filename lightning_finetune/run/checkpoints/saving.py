"""The run's checkpoints: the last state, to resume from, and the weights that validated best."""

import math
import shutil
import signal
import sys
import time
import warnings
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

from lightning_finetune import console
from lightning_finetune.errors import ConfigError, FineTuneError, FineTuneWarning, GradientError
from lightning_finetune.models.saved import BLUEPRINT_KEY, calibration_in, read_checkpoint, weights_file
from lightning_finetune.own_files import atomic_path, is_checkpoint
from lightning_finetune.run.answers import Answers
from lightning_finetune.run.checkpoints import CheckpointSettings
from lightning_finetune.run.checkpoints.resume import RECORD_KEY, START_ANEW, migrate
from lightning_finetune.run.machine import ranks
from lightning_finetune.run.machine.signals import handling_stop_signals
from lightning_finetune.run.output import OutputFolder, writing
from lightning_finetune.run.task_module import TaskModule
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.calibration import Calibration
from lightning_finetune.tasks.scores import Scores

# Ctrl-C reaches a worker twice: from the terminal and from its launcher.
_ECHO_SECONDS = 1.0
_RESUME_WITHOUT_IT = "Without that file, resume=true scores and exports the last weights."


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning stages a checkpoint in the temporary folder, and a move from there is not atomic."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with writing(Path(path)), atomic_path(path, is_checkpoint) as scratch, scratch.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:
                # When a write fails, torch fails again as it closes the archive, which hides the cause.
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def amend_weights_file(folder: OutputFolder, calibration: Calibration, model: nn.Module | None) -> None:
    """Add what is decided after training: the calibration, and the weights of `model` if those are to be served."""
    if (path := weights_file(folder.root)) is None:
        return
    checkpoint = read_checkpoint(path, "state_dict", START_ANEW, mapped=False)
    stored = checkpoint.get(BLUEPRINT_KEY, {})
    if model is None and calibration_in(stored) == calibration:
        return
    checkpoint[BLUEPRINT_KEY] = {**stored, "calibration": calibration._asdict()}
    if model is not None:
        checkpoint["state_dict"] = model.state_dict(prefix="model.")
    AtomicCheckpointIO().save_checkpoint(checkpoint, path)


def ending_on_signals(folder: OutputFolder) -> AbstractContextManager[None]:
    """Outside the training loop nothing needs saving. Lightning would end Ctrl-C with status 1, and miss SIGTERM."""
    return handling_stop_signals(lambda number, frame: _stop("Stopped", number, folder))


def _stop(what_happened: str, signal_number: int, folder: OutputFolder) -> None:
    if ranks.is_first():
        console.say(f"{what_happened}. To go on, run the same command with:\n  output_dir={folder.root} resume=true")
    sys.exit(128 + signal_number)


class LastCheckpoint(Checkpoint):
    """Saves after each epoch, every so many steps or minutes, and at the first step after a signal to stop.

    Lightning calls a `Checkpoint` after all other callbacks, so what those decide at an epoch's end is saved too.
    """

    def __init__(self, folder: OutputFolder, when: CheckpointSettings, record: dict[str, Any]) -> None:
        self._folder, self._when, self._record = folder, when, record
        self._signal, self._signal_time = 0, 0.0
        self._handlers = ExitStack()
        self._waits_for_validation = False

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[RECORD_KEY] = self._record

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._handlers.enter_context(handling_stop_signals(self._note_signal))
        self._step, self._saved_at = trainer.global_step, time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        stepped, self._step = trainer.global_step != self._step, trainer.global_step
        if trainer.global_step == trainer.max_steps:
            # Lightning validates the last weights when it is told to stop, but not at max_steps.
            trainer.should_stop = True
        may_save = stepped and not trainer.is_last_batch and not trainer.should_stop
        # Resumed from a batch that a validation follows, Lightning would skip that validation.
        self._waits_for_validation = may_save and _validates_after(trainer, batch_idx)
        if may_save and not self._waits_for_validation:
            self._save(trainer, due=self._is_due())

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._waits_for_validation and not trainer.should_stop:
            self._save(trainer, due=self._is_due())

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, due=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._handlers.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._handlers.close()

    def _is_due(self) -> bool:
        if self._when.every_n_steps is not None and self._step % self._when.every_n_steps == 0:
            return True
        minutes = (time.monotonic() - self._saved_at) / 60
        return self._when.every_n_minutes is not None and minutes >= self._when.every_n_minutes

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        if not self._signal:
            self._signal, self._signal_time = number, time.monotonic()
        # Only a person is impatient. SLURM follows its warning with SIGTERM, which must not cut the saving short.
        elif number in (signal.SIGINT, self._signal) and time.monotonic() - self._signal_time > _ECHO_SECONDS:
            sys.exit(128 + number)

    def _save(self, trainer: Trainer, due: bool) -> None:
        # Each process has its own clock and its own signals, and all must save together.
        stop, is_due = ranks.largest(self._signal, due)
        if is_due or stop:
            trainer.save_checkpoint(self._folder.last_checkpoint, weights_only=False)
            self._saved_at = time.monotonic()
        if stop:
            _stop(f"Stopped and saved after step {trainer.global_step}", stop, self._folder)


def _validates_after(trainer: Trainer, batch_idx: int) -> bool:
    every, epochs = trainer.val_check_batch, trainer.check_val_every_n_epoch
    if not (trainer.enable_validation and isinstance(every, int)):  # An interval of time has no fixed batch.
        return False
    if epochs is None:
        return (trainer.fit_loop.total_batch_idx + 1) % every == 0
    return (trainer.current_epoch + 1) % epochs == 0 and (batch_idx + 1) % every == 0


class BestWeights(Callback):
    """Saves the weights whenever they validate better than before, and puts those back when training ends.

    With `chooses=False`, for validation rows that are too few to tell, the latest weights always count as the best.
    """

    def __init__(self, folder: OutputFolder, *, chooses: bool) -> None:
        self._path, self._last_path = folder.best_checkpoint, folder.last_checkpoint
        self.chooses = chooses
        self.step: int | None = None
        self.scores: dict[str, float | None] = {}
        self._choices: dict[str, Any] = {}
        self._validated: Answers | None = None
        self._restored = self._start_competes = False

    def state_dict(self) -> dict[str, Any]:
        state = {"step": self.step, "scores": self.scores, "chooses": self.chooses, "choices": self._choices}
        # Another processor would round them otherwise, and a file that resume=true adds must equal the others.
        return state | {"validated": self._validated and self._validated.as_stored()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step, self.scores = state_dict["step"], state_dict["scores"]
        self.chooses, self._choices = state_dict["chooses"], state_dict["choices"]
        self._validated = Answers.from_stored(stored) if (stored := state_dict.get("validated")) else None

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Go on without best weights that are gone. Lightning calls this before `load_state_dict`."""
        migrate(checkpoint)
        state, step = checkpoint["callbacks"][self.state_key], checkpoint["global_step"]
        if state["step"] is None:
            return
        # A run that was killed may have replaced them since last.ckpt, with weights that those scores do not describe.
        stored = ranks.on_first(lambda: self._stored_step() if self._path.exists() else None)
        if stored is not None and stored <= step:
            return
        if state["step"] == step:
            ranks.on_first(self._copy_last)
            return
        if stored is None:
            warnings.warn(
                f"{self._path} is missing, so the weights of step {state['step']:,}, the best so far, are lost. The "
                "best of those to come are kept, or else the last.",
                FineTuneWarning,
                stacklevel=2,
            )
        state.update(step=None, scores={}, choices={})

    def _stored_step(self) -> int:
        return int(read_checkpoint(self._path, "global_step", START_ANEW)["global_step"])

    def _copy_last(self) -> None:
        with writing(self._path), atomic_path(self._path) as scratch:
            shutil.copyfile(self._last_path, scratch)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, TaskModule)
        if not trainer.sanity_checking and self._improves(pl_module.task, pl_module.scores):
            self._keep(trainer, pl_module)

    def let_the_start_compete(self, trainer: Trainer) -> None:
        """Have the sanity check validate the starting weights, which then are the best so far, as step 0."""
        if self.chooses:
            trainer.num_sanity_val_steps, self._start_competes = math.inf, True

    def keep_the_start(self, trainer: Trainer, pl_module: TaskModule) -> None:
        """For when training starts, once the files of an earlier run are gone."""
        if self._start_competes and trainer.ckpt_path is None:
            self._keep(trainer, pl_module)

    def go_back_to(self, start: nn.Module, pl_module: TaskModule) -> None:
        """After training, where folds have shown that it does not gain."""
        self.step = 0
        set_model_state_dict(
            pl_module, start.state_dict(prefix="model."), options=StateDictOptions(full_state_dict=True)
        )

    def _keep(self, trainer: Trainer, pl_module: TaskModule) -> None:
        self.step, self.scores, self._choices = trainer.global_step, pl_module.scores, pl_module.choices
        self._validated = pl_module.validated
        trainer.save_checkpoint(self._path, weights_only=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.chooses and self.step != trainer.global_step:
            self.step = trainer.global_step
            trainer.save_checkpoint(self._path, weights_only=True)

    def _improves(self, task: Task, scores: Scores) -> bool:
        if not self.chooses:
            return True
        name = task.score_names[0]
        # On few rows the main score often ties, and the loss still tells the models apart.
        if scores[name] == self.scores.get(name):
            name = "loss"
        return task.known_scores()[name].is_better(scores.get(name), self.scores.get(name))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restored = self.step == trainer.global_step
        self._restore(trainer, pl_module)
        if self.step == trainer.global_step:
            # A callback may just have changed the weights, as SWA does. The file must hold those that are tested.
            trainer.save_checkpoint(self._path, weights_only=True)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A resumed run with no step left does not reach on_train_end.
        self._restore(trainer, pl_module)

    def _restore(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.scores and all(score is None for score in self.scores.values()):
            raise GradientError(
                "Training diverged: the model's outputs were NaN or infinite at every validation, so nothing is "
                "exported.\nLower optimizer.lr, and start anew with overwrite=true."
            )
        assert isinstance(pl_module, TaskModule)
        pl_module.adopt(self._choices)
        pl_module.validated = self._validated
        if self._restored or self.step is None:
            return
        self._restored = True
        try:
            weights = read_checkpoint(self._path, "state_dict", _RESUME_WITHOUT_IT)["state_dict"]
        except ConfigError as error:  # Its status would say that nothing was trained.
            raise FineTuneError(f"The best weights cannot be put back. {error}") from error
        set_model_state_dict(pl_module, weights, options=StateDictOptions(full_state_dict=True))
