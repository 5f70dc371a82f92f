"""result.json: the test scores beside the baselines, and what a sweep needs of them."""

import hashlib
import json
from pathlib import Path
from typing import Any

from lightning_finetune.data.task import TaskData
from lightning_finetune.markup import thinned
from lightning_finetune.own_files import write_text
from lightning_finetune.run.formats.folder import earlier_exports
from lightning_finetune.run.formats.traced import RunExport
from lightning_finetune.run.output import OutputFolder
from lightning_finetune.run.training import Training
from lightning_finetune.wording import quoting_no_row

_FORMAT_VERSION = 1


def write_result(path: Path, result: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": _FORMAT_VERSION, **quoting_no_row(result)}, indent=2) + "\n")


def full_result(data: TaskData, training: Training, precision: str) -> dict[str, Any]:
    """With no intervals and no baselines yet."""
    history, test = training.history, training.module.scores
    earlier = earlier_exports(OutputFolder(Path(training.trainer.default_root_dir)))
    return {
        "data": data.summary(),
        "test": test,
        "intervals": {},
        "validation": training.best.scores,
        "baselines": {},
        "training": {
            "steps": len(history.losses),
            "best_step": training.best.step,
            "weights": "best" if training.best.chooses and training.best.step else "last",
            "stopped_early": training.stopper.has_stopped,
            "skipped_steps": training.collector.skipped_steps,
            "repaired": list(training.cloner.repaired),
            "precision": precision,
        },
        "speed": {"train_rows_per_second": history.rows_per_second},
        "export": earlier | {name: _export_entry(export) for name, export in training.exports.items()},
    }


def summary_for_a_sweep(data: TaskData, training: Training, report: Path, warnings: int) -> dict[str, Any]:
    history = training.history
    name, score = next(iter(data.learning_task.scores.items()))
    source = data.sources.get("validation", data.sources["train"]).name
    return {
        "score": name,
        "title": score.title,
        "higher_is_better": score.higher_is_better,
        "validation": training.best.scores,
        "test": training.module.scores,
        "split": hashlib.sha256(ascii(source).encode() + data.splits["validation"].tobytes()).hexdigest(),
        "losses": thinned(history.losses),
        "curve": [(each["step"], each[name]) for each in history.validations if each[name] is not None],
        "steps": len(history.losses),
        "rows_per_second": history.rows_per_second,
        "warnings": warnings,
        "report": str(report.absolute()),
    }


def _export_entry(export: RunExport) -> dict[str, Any]:
    if (report := export.report) is None:
        return {"error": str(export.error or "The run ended before this file was complete. Go on with resume=true.")}
    return {
        "route": report.route,
        "max_difference": report.max_difference,
        "varied": list(report.varied),
        "not_varied": list(report.not_varied),
    }
