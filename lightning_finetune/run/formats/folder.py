"""Completes the model folder after the test: the formats that need the scores, the checksums, and a last check.

In that check each exported file answers raw test rows as it will for a user, and is timed on them.
"""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from lightning_finetune import console
from lightning_finetune.data.baselines import stored_constant
from lightning_finetune.data.task import TaskData
from lightning_finetune.errors import ConfigError, ExportError, FineTuneError
from lightning_finetune.model_folder import (
    FILE_OF_FORMAT,
    complete_config,
    exported_files,
    files_in,
    intact_files,
    is_model_folder,
    read_model_config,
)
from lightning_finetune.own_files import remove
from lightning_finetune.prediction.predictor import Predictor
from lightning_finetune.prediction.runtime import open_file
from lightning_finetune.report.model_card import model_name
from lightning_finetune.run.formats.huggingface import export_huggingface
from lightning_finetune.run.formats.int8 import export_int8
from lightning_finetune.run.output import OutputFolder
from lightning_finetune.run.task_module import TaskModule

Answer = TypeVar("Answer")

_FEWEST_ROWS, _MOST_ROWS = 16, 256
_MOST_TOKENS = 8192
# The test ran in fp32 at any precision. But a GPU's convolutions and RNNs keep only 10 bits of it.
_TOLERANCE_ON_CPU, _TOLERANCE_ELSEWHERE = 1e-3, 2e-2
_ROUNDING = 4 * float(np.finfo(np.float32).eps)


def earlier_exports(folder: OutputFolder) -> dict[str, Any]:
    """The entries of result.json whose files are still intact. Any further training has removed both."""
    try:
        entries = json.loads(folder.result.read_text(encoding="utf-8"))["export"]
        files = {name: exported_files(path) for name, path in _paths(entries, folder).items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}
    intact = set(intact_files(folder.model))
    return {name: entries[name] for name, each in files.items() if each and intact.issuperset(each)}


def seal_model_folder(result: Mapping[str, Any], data: TaskData, folder: OutputFolder) -> None:
    """Write what a client needs beside the exported files, and list them all in config.json."""
    exported = [file for path in _paths(result["export"], folder).values() for file in exported_files(path)]
    if not exported:
        return
    # A finished run that is resumed for another format keeps those that it has.
    kept = intact_files(folder.model)
    before = _versions(folder.model)
    data.write_model_files(folder.model)
    if len((trained := data.trained_rows).hashes):
        trained.save(folder.model if data.rows_are_hard_to_guess else folder.root)
    written = [file for file, version in _versions(folder.model).items() if version != before.get(file)]
    complete_config(folder.model, {*kept, *written, *exported}, **_facts(result["config"], data))


def add_late_formats(result: Mapping[str, Any], data: TaskData, module: TaskModule, folder: OutputFolder) -> None:
    """Those that need the scores. Each gets an entry under "export" of `result`."""
    formats, entries = result["config"]["export"]["formats"], result["export"]
    makers = {
        "huggingface": partial(export_huggingface, folder, data, result),
        "onnx_int8": partial(export_int8, folder.model, data, module.rows, module.estimates),
    }
    for name in filter(formats.__contains__, makers):
        if name == "onnx_int8" and "error" in entries["onnx"]:
            entries[name] = {"error": "The int8 file is made from model.onnx, which could not be written."}
            continue
        console.say(f"Writing and checking {folder.model / FILE_OF_FORMAT[name]}")
        entries[name] = _attempt(makers[name])
        seal_model_folder(result, data, folder)


def check_files(result: Mapping[str, Any], data: TaskData, module: TaskModule, folder: OutputFolder) -> None:
    """Add to the entry of each exported file its scores, its size and its time, or remove a file that is wrong."""
    entries = result["export"]
    for name, path in _paths(entries, folder).items():
        try:
            if name == "onnx_int8" and "error" in entries.get("onnx", ()):
                raise ExportError(f"{path} is removed with model.onnx, from which it is made.")
            milliseconds = check_served(folder.model, name, data, module)
        except (ExportError, ConfigError) as error:
            entries[name] = {"error": str(error)}
            for file in exported_files(path):
                remove(file)
            seal_model_folder(result, data, folder)
        else:
            entries[name].setdefault("test", result["test"])
            size = sum(file.stat().st_size for file in exported_files(path))
            entries[name] |= {"bytes": size, "milliseconds_per_row": milliseconds}


def _paths(entries: Mapping[str, Any], folder: OutputFolder) -> dict[str, Path]:
    return {name: folder.model / FILE_OF_FORMAT[name] for name, entry in entries.items() if "error" not in entry}


def class_weights(data: TaskData) -> list[float] | None:
    return data.learning_task.weights_of_labels(data.row_targets, data.plan.row_weights)


def _attempt(export: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return export()
    except (ExportError, ConfigError) as error:
        return {"error": str(error)}


def _versions(folder: Path) -> dict[Path, tuple[int, int]]:
    """These tell which files a DataModule has written, and which are the user's."""
    return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in files_in(folder)}


def _facts(settings: Mapping[str, Any], data: TaskData) -> dict[str, Any]:
    """What it takes to read labels as the run did, and to report on the model."""
    facts = {
        "base_model": model_name(settings["model"]),
        "label_column": data.sources["train"].label_column,
        **data.label_config,
        "tag_names": settings["data"].get("tag_names"),
        "positive_from": settings["data"].get("positive_from"),
        "class_weights": class_weights(data),
    }
    with console.warning_if_it_fails("The model folder lacks the run's constant baseline"):
        facts["constant_baseline"] = stored_constant(data.rows_for_baselines())
    return {key: value for key, value in facts.items() if value is not None}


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
