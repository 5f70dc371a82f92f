"""Completes the model folder after the test: the formats that need the scores, the checksums, and a last check.

In that check each exported file answers raw test rows as it will for a user, and is timed on them.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from lightning_finetune import console
from lightning_finetune.data.baselines import capped, stored_constant
from lightning_finetune.data.task import TaskData
from lightning_finetune.errors import ConfigError, ExportError, FineTuneError
from lightning_finetune.model_folder import (
    FILE_OF_FORMAT,
    add_to_config,
    complete_config,
    exported_files,
    files_in,
    intact_files,
    is_model_folder,
    read_model_config,
)
from lightning_finetune.models.saved import for_a_model_folder
from lightning_finetune.own_files import remove
from lightning_finetune.prediction.abstaining import stored_sureness
from lightning_finetune.prediction.runtime import open_file
from lightning_finetune.prediction.served import PADDING_KEY, ServedModel
from lightning_finetune.report.result import ExportEntry, Failed, RunResult, Written, read_exports
from lightning_finetune.run.formats import FORMATS
from lightning_finetune.run.output import OutputFolder
from lightning_finetune.run.task_module import TaskModule
from lightning_finetune.tasks.scores import Scores

Answer = TypeVar("Answer")

_FEWEST_ROWS, _MOST_ROWS = 16, 256
_MOST_TOKENS = 8192
# The test ran in fp32 at any precision. But a GPU's convolutions and RNNs keep only 10 bits of it.
_TOLERANCE_ON_CPU, _TOLERANCE_ELSEWHERE = 1e-3, 2e-2
_ROUNDING = 4 * float(np.finfo(np.float32).eps)


def earlier_exports(folder: OutputFolder) -> dict[str, Written]:
    """The entries of result.json whose files are still intact. Any further training has removed both."""
    entries = read_exports(folder.result)
    files = {name: exported_files(folder.model / FILE_OF_FORMAT[name]) for name in entries}
    intact = set(intact_files(folder.model)) if entries else set()
    return {name: entries[name] for name, each in files.items() if each and intact.issuperset(each)}


@dataclass
class ModelFiles:
    """`entries` says what has become of each format so far. `stated` is what the settings add to config.json."""

    folder: OutputFolder
    data: TaskData
    module: TaskModule
    entries: dict[str, ExportEntry]
    stated: Mapping[str, Any]

    def seal(self) -> None:
        """Write what a client needs beside the exported files, and list them all in config.json."""
        data, model = self.data, self.folder.model
        exported = [file for name in self._written() for file in exported_files(self._path(name))]
        if not exported:
            return
        # A finished run that is resumed for another format keeps those that it has.
        kept = intact_files(model)
        before = _versions(model)
        data.write_model_files(model)
        if len((trained := data.trained_rows).hashes):
            trained.save(model if data.rows_are_hard_to_guess else self.folder.root)
        written = [file for file, version in _versions(model).items() if version != before.get(file)]
        complete_config(model, {*kept, *written, *exported}, **self._facts)

    def add_late(self, formats: Sequence[str], result: RunResult) -> None:
        """Write those of `formats` that need the scores."""
        for name, each in FORMATS.items():
            if name not in formats or each.write is None:
                continue
            if source := self._failed_source(name):
                self.entries[name] = Failed(
                    f"{FILE_OF_FORMAT[name]} is made from {source}, which could not be written."
                )
                continue
            console.say(f"Writing and checking {self._path(name)}")
            try:
                self.entries[name] = each.write(self.folder, self.data, self.module, result)
            except (ExportError, ConfigError) as error:
                self.entries[name] = Failed(str(error))
            self.seal()

    def check(self, test: Scores) -> None:
        """Add to the entry of each file its scores, its size and its time, or remove a file that is wrong."""
        take_padding = []
        for name, entry in self._written().items():
            files = exported_files(self._path(name))
            try:
                if source := self._failed_source(name):
                    raise ExportError(f"{self._path(name)} is removed with {source}, from which it is made.")
                milliseconds, ignores_padding = check_served(self.folder.model, name, self.data, self.module)
            except (ExportError, ConfigError) as error:
                self.entries[name] = Failed(str(error))
                for file in files:
                    remove(file)
                self.seal()
            else:
                size = sum(file.stat().st_size for file in files)
                self.entries[name] = replace(
                    entry, test=entry.test or test, bytes=size, milliseconds_per_row=milliseconds
                )
                take_padding += [name] if ignores_padding else []
        if take_padding:
            add_to_config(self.folder.model, **{PADDING_KEY: take_padding})

    def _path(self, name: str) -> Path:
        return self.folder.model / FILE_OF_FORMAT[name]

    def _written(self) -> dict[str, Written]:
        return {name: entry for name, entry in self.entries.items() if isinstance(entry, Written)}

    def _failed_source(self, name: str) -> str | None:
        source = FORMATS[name].made_from
        return FILE_OF_FORMAT[source] if source and isinstance(self.entries.get(source), Failed) else None

    @cached_property
    def _facts(self) -> dict[str, Any]:
        """What it takes to read labels as the run did, and to report on the model."""
        data = self.data
        facts = {
            "label_column": data.sources["train"].label_column,
            **data.label_config,
            **self.stated,
            **for_a_model_folder(self.module.blueprint),
            "class_weights": weights_in_training(data),
        }
        with console.warning_if_it_fails("The model folder lacks the run's constant baseline"):
            facts["constant_baseline"] = stored_constant(data.rows_for_baselines())
        with console.warning_if_it_fails("The model folder cannot abstain"):
            facts |= stored_sureness(_sureness(data, *self.module.held_out))
        return {key: value for key, value in facts.items() if value is not None}


def _sureness(data: TaskData, rows: np.ndarray, estimates: np.ndarray) -> np.ndarray:
    some = capped(np.arange(len(rows)))
    return data.learning_task.sureness(estimates[some], lambda at: data.row_layout.understood(int(rows[some[at]])))


def weights_in_training(data: TaskData) -> list[float] | None:
    """What is left of the class weights in the file's probabilities. Programs for earlier releases divide by it."""
    weights = data.learning_task.weights_of_labels(data.row_targets, data.plan.row_weights)
    return weights and [round(weight, 4) if data.is_old_run else 1.0 for weight in weights]


def _versions(folder: Path) -> dict[Path, tuple[int, int]]:
    """These tell which files a DataModule has written, and which are the user's."""
    return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in files_in(folder)}


def check_served(folder: Path, format_name: str, data: TaskData, module: TaskModule) -> tuple[float | None, bool]:
    """Raises an ExportError unless the answers are those that the test scored.

    Returns the milliseconds per row, and whether the file was seen to ignore padding.
    """
    path, places = folder / FILE_OF_FORMAT[format_name], _places_to_check(data, module.rows)
    rows = module.rows[places].tolist()
    raw = list(map(data.raw_row, rows))
    if raw[0] is None or not is_model_folder(folder) or read_model_config(folder)["inputs"] is None:
        return _time_on_own_inputs(path, data, rows), False

    def fault(row: int, finding: str) -> ExportError:
        return ExportError(
            f"{path} is removed, since the test scores would not hold for it: given {_name_of(row, data)}, "
            f"Predictor {finding}.\nIf the model or the DataModule is your own, a row's answer must not depend on the "
            "rest of its batch, and the model folder must encode a row as training does."
        )

    def ask(at: int) -> tuple[Any, Any]:
        try:
            return next(served.estimates(served.encoder.parse_rows([raw[at]])))
        except FineTuneError as error:
            # Its message may quote the row.
            raise fault(rows[at], f"fails with a {type(error).__name__}") from error

    served, task = ServedModel(folder, format_name), data.learning_task
    answers, milliseconds = _timed(ask, range(len(rows)))
    if FORMATS[format_name].equals_the_model:
        on_cpu = module.trainer.strategy.root_device.type == "cpu"
        for row, tested, (estimate, understood) in zip(rows, module.own_estimates[places], answers, strict=True):
            gap = _gap(estimate, tested, task.output_scale)
            if gap > (_TOLERANCE_ON_CPU if on_cpu else _TOLERANCE_ELSEWHERE):
                raise fault(row, f"differs from the trained model by {gap:.1e}")
            if repr(task.answer(estimate, understood)) != repr(served.task.answer(estimate, understood)):
                raise fault(row, "has the trained model's outputs, but takes them for another answer")
    may_pad = FORMATS[format_name].equals_the_model and data.lengths is not None
    return milliseconds / len(rows), may_pad and served.ignores_padding(served.encoder.parse_rows(raw))


def _places_to_check(data: TaskData, rows: np.ndarray) -> np.ndarray:
    """Evenly from the shortest row to the longest, and no more than a core answers in a few seconds."""
    order, count = np.arange(len(rows)), _FEWEST_ROWS if data.rows_are_costly else _MOST_ROWS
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
    source, row = data.source_of(row)
    return f"row {row + 1:,} of {source.name}" + (" (dropped rows not counted)" if source.dropped else "")
