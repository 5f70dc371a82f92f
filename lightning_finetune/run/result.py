"""result.json: the test scores beside the baselines, and a warning where they are not to be trusted."""

import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from lightning_finetune.atomic import write_text
from lightning_finetune.data.scores import TITLE_OF_BASELINE, TITLE_OF_SCORE, is_better, scores
from lightning_finetune.data.task import TaskData
from lightning_finetune.errors import FineTuneWarning
from lightning_finetune.run.exports import RunExport
from lightning_finetune.run.training import Training

_FORMAT_VERSION = 1
_TRAIN_MORE = "Train longer (trainer.max_epochs), add rows, or try another optimizer.lr."


def write_result(path: Path, result: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": _FORMAT_VERSION, **result}, indent=2) + "\n")


def full_result(data: TaskData, training: Training, precision: str) -> dict[str, Any]:
    history, test = training.history, training.module.scores
    baselines = _baseline_scores(data)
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


def _baseline_scores(data: TaskData) -> dict[str, dict[str, float | None]]:
    test, counts = data.splits["test"], data.class_counts(data.splits["train"])
    probabilities = {"majority": np.tile(counts / counts.sum(), (len(test), 1)), **data.baselines()}
    return {name: scores(data.score_names, data.label_ids[test], each) for name, each in probabilities.items()}


def _warn_of_poor_model(data: TaskData, training: Training, baselines: dict[str, dict[str, float | None]]) -> None:
    test, main_score = training.module.scores, data.score_names[0]
    predicted = np.unique(training.module.predictions.probabilities.argmax(1))
    # The AUC scores a ranking, which can be good while every probability stays below a half.
    if len(predicted) == 1 and main_score != "auc":
        message = f"The model predicts only one class, {data.labels[predicted[0]]!r}, for every test row. {_TRAIN_MORE}"
        warnings.warn(message, FineTuneWarning, stacklevel=2)
    for name, baseline in baselines.items():
        ours, theirs = test[main_score], baseline[main_score]
        if ours is not None and theirs is not None and is_better(main_score, theirs, ours):
            warnings.warn(
                f"The model loses to the {TITLE_OF_BASELINE.get(name, name)} baseline: its "
                f"{TITLE_OF_SCORE[main_score]} is {ours:.3f} against {theirs:.3f}. {_TRAIN_MORE}",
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
