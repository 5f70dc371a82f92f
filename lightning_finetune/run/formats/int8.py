"""The int8 file of a run. It cannot equal the model, so it is judged by its score."""

from typing import Any

import numpy as np

from lightning_finetune.console import progress_bar
from lightning_finetune.data.task import TaskData
from lightning_finetune.errors import ConfigError, ExportError
from lightning_finetune.export.routes.int8 import write_int8
from lightning_finetune.model_folder import FILE_OF_FORMAT
from lightning_finetune.own_files import atomic_path, stamp
from lightning_finetune.prediction.runtime import Forward, open_file
from lightning_finetune.report.result import Judged, RunResult
from lightning_finetune.run.formats.traced import check_inputs
from lightning_finetune.run.output import OutputFolder
from lightning_finetune.run.task_module import TaskModule
from lightning_finetune.tasks.resampling import is_surely_worse
from lightning_finetune.wording import figure

# For a number, this counts in standard deviations of the labels.
_POINT = 0.01
_MOST_ROWS_TO_JUDGE = 5000
_FEWEST_VALIDATION_ROWS = 30
_TRAINING_ROWS_TO_JUDGE = 500


def export_int8(folder: OutputFolder, data: TaskData, module: TaskModule, result: RunResult) -> Judged:
    source, task = folder.model / FILE_OF_FORMAT["onnx"], data.learning_task
    with atomic_path(folder.model / FILE_OF_FORMAT["onnx_int8"]) as scratch:
        route = write_int8(source, scratch, _checks(data))
        stamp(scratch)
        try:
            forward = open_file(scratch)
        except ConfigError as error:
            raise ExportError(f"ONNX Runtime cannot load the int8 form of {source}: {error.__cause__}") from error
        judged = _judge(forward, open_file(source), data)
        outputs = _outputs(forward, data, module.rows, "Scoring the int8 file")
    estimates = task.estimates(outputs)
    same = [
        task.agree(ours, theirs, data.row_layout.understood(row))
        for ours, theirs, row in zip(estimates, module.own_estimates, module.rows.tolist(), strict=True)
    ]
    if module.of_folds:
        # The file has trained on every row. So the folds' outputs are scored, each moved as rounding moves that row's.
        moved = outputs - module.calibration.applied(module.outputs)
        estimates = task.estimates(module.calibration.applied(module.of_folds.values) + moved)
    scores = task.score(data.row_targets[module.rows], estimates)
    return Judged(route, judged, agreement=float(np.mean(same)), test=scores)


def _checks(data: TaskData) -> list[list[np.ndarray]]:
    """Real rows, and a text of the greatest length, which would show an attention that sees only near tokens."""
    checks = [[tensor.numpy() for tensor in inputs] for inputs in check_inputs(data)]
    if data.lengths is not None and (max_length := getattr(data, "max_length", None)):
        checks.append([np.resize(array, (1, max_length)) for array in checks[1]])
    return checks


def _judge(int8: Forward, fp32: Forward, data: TaskData) -> dict[str, Any]:
    has_enough = len(data.splits["validation"]) >= _FEWEST_VALIDATION_ROWS
    split, most = ("validation", _MOST_ROWS_TO_JUDGE) if has_enough else ("train", _TRAINING_ROWS_TO_JUDGE)
    rows = np.sort(np.random.default_rng(0).permutation(data.splits[split])[:most])
    task, targets = data.learning_task, data.row_targets[rows]
    ours, theirs = (
        task.estimates(_outputs(each, data, rows, f"Judging {title}"))
        for each, title in ((int8, "int8"), (fp32, "fp32"))
    )
    name, score = next(iter(task.scores.items()))
    new, old = (task.score(targets, each)[name] for each in (ours, theirs))
    point = _POINT * (task.output_scale[0] if name in ("rmse", "mae") else 1)
    has_fallen = old is not None and (new is None or (score.is_better(old, new) and abs(old - new) > point))
    if has_fallen and (new is None or is_surely_worse(task, targets, ours, than=theirs)):
        raise ExportError(
            f"{FILE_OF_FORMAT['onnx_int8']} is refused: on {len(rows):,} {split} rows its {score.title} is "
            f"{figure(new)} against {figure(old)}, a fall of more than a point and more than chance explains.\n"
            f"Serve {FILE_OF_FORMAT['onnx']}, and leave onnx_int8 out of export.formats."
        )
    return {"split": split, "rows": len(rows), "int8": new, "fp32": old}


def _outputs(forward: Forward, data: TaskData, rows: np.ndarray, title: str) -> np.ndarray:
    examples = data.row_layout.examples_of(rows)
    batches = []
    with progress_bar(title, "row", total=len(examples), leave=False) as bar:
        for one in examples.reshape(-1, 1):
            batches.append((one, forward(*(tensor.numpy() for tensor in data.inputs(one))).astype(np.float64)))
            bar.update()
    return data.row_layout.by_row(batches)[1]
