"""result.json: the test scores beside the baselines, and a warning where they are not to be trusted."""

import json
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from lightning_finetune.atomic import write_text
from lightning_finetune.data.baselines import Baseline
from lightning_finetune.data.task import TaskData
from lightning_finetune.errors import FineTuneWarning
from lightning_finetune.report.figures import baseline_title, figure
from lightning_finetune.run.exports import RunExport
from lightning_finetune.run.training import Training
from lightning_finetune.tasks.scores import Scores

_FORMAT_VERSION = 1
_TRAIN_MORE = "Train longer (trainer.max_epochs), add rows, or try another optimizer.lr."


def write_result(path: Path, result: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": _FORMAT_VERSION, **result}, indent=2) + "\n")


def baseline_scores(data: TaskData, makers: Iterable[tuple[str, Callable[[], Baseline]]]) -> dict[str, Scores]:
    targets, scores = data.row_targets[data.splits["test"]], {}
    for name, make in makers:
        task, estimates = make()
        scores[name] = task.score(targets, estimates)
    return scores


def full_result(data: TaskData, training: Training, precision: str, baselines: dict[str, Scores]) -> dict[str, Any]:
    history, test = training.history, training.module.scores
    _warn_of_poor_model(data, training, baselines)
    return {
        "data": data.summary(),
        "test": test,
        "validation": training.best.scores,
        "baselines": baselines,
        "training": {
            "steps": len(history.losses),
            "best_step": training.best.step,
            "weights": "best" if training.best.chooses and training.best.step else "last",
            "skipped_steps": training.collector.skipped_steps,
            "repaired": list(training.cloner.repaired),
            "precision": precision,
        },
        "speed": {"train_rows_per_second": history.rows / history.seconds if history.seconds else 0.0},
        "export": {name: _export_entry(export) for name, export in training.exports.items()},
    }


def _warn_of_poor_model(data: TaskData, training: Training, baselines: dict[str, Scores]) -> None:
    task = data.learning_task
    if complaint := task.complaint(training.module.estimates):
        warnings.warn(f"{complaint} {_TRAIN_MORE}", FineTuneWarning, stacklevel=2)
    score_name, score = next(iter(task.scores.items()))
    for name, baseline in baselines.items():
        ours, theirs = training.module.scores[score_name], baseline[score_name]
        if ours is not None and theirs is not None and score.is_better(theirs, ours):
            warnings.warn(
                f"The model loses to the {baseline_title(name)} baseline: its {score.title} is {figure(ours)} against "
                f"{figure(theirs)}. {_TRAIN_MORE}",
                FineTuneWarning,
                stacklevel=2,
            )


def _export_entry(export: RunExport) -> dict[str, Any]:
    if (report := export.report) is None:
        return {"error": str(export.error)}
    return {
        "route": report.route,
        "max_difference": report.max_difference,
        "varied": list(report.varied),
        "not_varied": list(report.not_varied),
    }
