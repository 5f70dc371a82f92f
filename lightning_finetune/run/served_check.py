"""The last step of a run: each exported file answers raw test rows as it will for a user, and is timed on them."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from lightning_finetune import console
from lightning_finetune.data.task import TaskData
from lightning_finetune.errors import ExportError, FineTuneError
from lightning_finetune.model_folder import FILE_OF_FORMAT, is_model_folder, read_model_config
from lightning_finetune.prediction.predictor import Predictor
from lightning_finetune.prediction.runtime import open_file
from lightning_finetune.run.task_module import TaskModule

Answer = TypeVar("Answer")

_FEWEST_ROWS, _MOST_ROWS = 16, 256
_MOST_TOKENS = 8192
# The test ran in fp32 at any precision. But a GPU's convolutions and RNNs keep only 10 bits of it.
_TOLERANCE_ON_CPU, _TOLERANCE_ELSEWHERE = 1e-3, 2e-2
_ROUNDING = 4 * float(np.finfo(np.float32).eps)


def check_served(folder: Path, format_name: str, data: TaskData, module: TaskModule) -> float | None:
    """Raises an ExportError unless the answers are those that the test scored. Returns the milliseconds per row."""
    path, places = folder / FILE_OF_FORMAT[format_name], _places_to_check(data, module.rows)
    rows = module.rows[places].tolist()
    raw = list(map(data.raw_row, rows))
    if raw[0] is None or not is_model_folder(folder) or read_model_config(folder)["inputs"] is None:
        return _time_on_own_inputs(path, data, rows)

    def fault(row: int, finding: str) -> ExportError:
        return ExportError(
            f"{path} is removed, since the test scores would not hold for it: given {_name_of(row, data)}, "
            f"Predictor {finding}.\nIf the model or the DataModule is your own, a row's answer must not depend on the "
            "rest of its batch, and the model folder must encode a row as training does."
        )

    def ask(at: int) -> tuple[Any, Any]:
        try:
            return next(predictor._estimates([raw[at]]))
        except FineTuneError as error:
            # Its message may quote the row.
            raise fault(rows[at], f"fails with a {type(error).__name__}") from error

    predictor, task = Predictor(folder, format=format_name), data.learning_task
    answers, milliseconds = _timed(ask, range(len(rows)))
    # The int8 file cannot equal the model, and has scores of its own.
    if format_name != "onnx_int8":
        on_cpu = module.trainer.strategy.root_device.type == "cpu"
        for row, tested, (estimate, understood) in zip(rows, module.estimates[places], answers, strict=True):
            gap = _gap(estimate, tested, task.output_scale)
            if gap > (_TOLERANCE_ON_CPU if on_cpu else _TOLERANCE_ELSEWHERE):
                raise fault(row, f"differs from the trained model by {gap:.1e}")
            if repr(task.answer(estimate, understood)) != repr(predictor._task.answer(estimate, understood)):
                raise fault(row, "has the trained model's outputs, but takes them for another answer")
    return milliseconds / len(rows)


def _places_to_check(data: TaskData, rows: np.ndarray) -> np.ndarray:
    """Evenly from the shortest row to the longest, and no more than a core answers in a few seconds."""
    order, count = np.arange(len(rows)), _MOST_ROWS
    if data.lengths is not None:
        examples = data.row_layout.examples_of(rows)
        tokens = np.bincount(data.row_layout.rows_of(examples), data.lengths[examples])[rows]
        order, count = tokens.argsort(kind="stable"), int(np.clip(_MOST_TOKENS / tokens.mean(), _FEWEST_ROWS, count))
    return np.unique(order[np.linspace(0, len(rows) - 1, count).round().astype(np.int64)])


def _time_on_own_inputs(path: Path, data: TaskData, rows: list[int]) -> float | None:
    """Only the DataModule can make this model's inputs, and on those the export has verified the file."""
    with console.warning_if_it_fails(f"{path} is not timed"):
        forward, examples = open_file(path), data.row_layout.examples_of(np.array(rows)).reshape(-1, 1)
        calls = [[tensor.numpy() for tensor in data.inputs(one)] for one in examples]
        return _timed(lambda inputs: forward(*inputs), calls)[1] / len(rows)
    return None


def _timed(answer: Callable[[Any], Answer], questions: Sequence[Any]) -> tuple[list[Answer], float]:
    answer(questions[0])  # The first call is slow.
    started = time.perf_counter()
    answers = list(map(answer, questions))
    return answers, 1000 * (time.perf_counter() - started)


def _gap(served: Any, tested: Any, scale: tuple[float, float]) -> float:
    """The largest difference. That of a number counts in standard deviations of the labels."""
    if np.shape(served) != np.shape(tested):
        return np.inf
    differs = ~np.isclose(served, tested, rtol=_ROUNDING, atol=0, equal_nan=True)
    served, tested = (np.asarray(each, dtype=float)[differs] for each in (served, tested))
    gaps = abs(served - tested) / np.maximum(abs(scale[0]), abs(tested - scale[1]))
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))


def _name_of(row: int, data: TaskData) -> str:
    for source in data.sources.values():
        if row < len(source.labels):
            break
        row -= len(source.labels)
    return f"row {row + 1:,} of {source.name}" + (" (dropped rows not counted)" if source.dropped else "")
