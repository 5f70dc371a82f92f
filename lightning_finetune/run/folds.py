"""Cross-validation: after the model has learned from every row, copies of its start learn without a fold each."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_finetune.data.baselines import Estimates
from lightning_finetune.data.task import TaskData
from lightning_finetune.errors import ConfigError
from lightning_finetune.models.saved import read_checkpoint
from lightning_finetune.run.checkpoints.saving import AtomicCheckpointIO
from lightning_finetune.run.machine import ranks
from lightning_finetune.run.machine.devices import Hardware
from lightning_finetune.run.settings import Settings
from lightning_finetune.run.starting import Start
from lightning_finetune.run.training import Training, assemble_fold
from lightning_finetune.tasks.base import are_finite
from lightning_finetune.tasks.resampling import lead
from lightning_finetune.tasks.scores import Scores


class Folds(NamedTuple):
    """The outputs for the folds' rows of those weights that are to be served."""

    outputs: Estimates
    start_is_better: bool
    # Of the trained weights, before calibration.
    trained_scores: Scores


def cross_validate(
    settings: Settings, hardware: Hardware, training: Training, untrained: nn.Module, start: Start
) -> Folds:
    """Every process must call it. A finished fold is stored, and one that was cut off begins again."""
    data, path = training.data, training.folder.folds
    # Resuming has checked the other settings. This key also shows that the file is ours.
    made_for = {"data_fingerprint": data.fingerprint(), "length": [training.epochs, training.trainer.global_step]}
    done = ranks.on_first(lambda: _stored(path, made_for))
    for fold in data.folds[len(done) :]:
        title = f"Fold {len(done) + 1} of {len(data.folds)}"
        model, part = copy.deepcopy(untrained), data.with_fold_held_out(fold)
        start.apply(model, part)
        outputs: list[np.ndarray] = []
        noting = LambdaCallback(on_validation_end=lambda _, own, to=outputs: to.append(own.outputs))
        trainer, module = assemble_fold(settings, hardware, training, part, model, noting, title)
        trainer.fit(module, datamodule=part)
        if len(outputs) == 1:  # The whole run was stopped early, and so was this one.
            trainer.validate(module, datamodule=part, verbose=False)
        done.append([torch.from_numpy(each) for each in (outputs[0], outputs[-1])])
        ranks.alone(lambda: AtomicCheckpointIO().save_checkpoint({**made_for, "outputs": done}, path))
    before, after = (
        Estimates.joined([Estimates(fold, each[at].numpy()) for fold, each in zip(data.folds, done, strict=True)])
        for at in (0, 1)
    )
    task, start_is_better = data.learning_task, start.competes and not _gains(data, after, before)
    scores = task.score(data.row_targets[after.rows], task.estimates(after.values))
    return Folds(before if start_is_better else after, start_is_better, scores)


def _stored(path: Path, made_for: Mapping[str, Any]) -> list[list[torch.Tensor]]:
    with suppress(ConfigError):  # It is missing or damaged, and so made again.
        stored = read_checkpoint(path, "outputs", mapped=False)
        if all(stored.get(key) == value for key, value in made_for.items()):
            return list(stored["outputs"])
    return []


def _gains(data: TaskData, after: Estimates, before: Estimates) -> bool:
    """On a few hundred rows the first score swings by more than training gains, so the loss has a say too."""
    if not (are_finite(after.values) and are_finite(before.values)):
        return are_finite(after.values)
    targets = data.row_targets[after.rows]
    trained, untrained = (data.as_baseline(each, each) for each in (after, before))

    def is_ahead(name: str) -> bool:
        ours, theirs = (
            each.task.known_scores()[name].measure(targets, each.estimates) for each in (trained, untrained)
        )
        return data.learning_task.known_scores()[name].is_better(ours, theirs)

    if is_ahead(data.score_names[0]):
        return True
    return is_ahead("loss") and not ((found := lead(targets, trained, untrained)) and found.outcome == "loses")
