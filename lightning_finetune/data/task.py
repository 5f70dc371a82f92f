"""The bases of a run's DataModules: they join the rows that a subclass reads with a task, and batch them."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningDataModule

from lightning_finetune.data.baselines import Baseline, Estimates, Rows, capped, constant_baseline
from lightning_finetune.data.batches import EvaluationLoader, PassagePlan, Share, TrainingLoader, TrainingPlan
from lightning_finetune.data.encoder import Encoder, RowLayout
from lightning_finetune.data.holding_out import SPLITS, Duplicates, HoldingOut, rows_in_conflict
from lightning_finetune.data.labelled_rows import Paths, Settled, by_part, distinct_paths, split_of
from lightning_finetune.data.splits import split_into_folds
from lightning_finetune.data.strings import Labels
from lightning_finetune.data.times import Times
from lightning_finetune.data.trained_rows import NO_ROWS, UNKNOWN_ROWS, TrainedRows
from lightning_finetune.data.unused_columns import UnusedColumns
from lightning_finetune.errors import ConfigError, DataError
from lightning_finetune.model_folder import write_model_config
from lightning_finetune.old_runs import old_run
from lightning_finetune.reading.cells import to_cell
from lightning_finetune.reading.columns import Columns
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.base import are_finite, task_named
from lightning_finetune.tasks.calibration import NO_CALIBRATION, Calibration, Learned
from lightning_finetune.tasks.detection import DEFAULT_TASK
from lightning_finetune.tasks.labels import LabelColumn, LabelStyle
from lightning_finetune.transfers import upload

# On fewer validation rows the best score is mostly luck, and the last weights do better on new rows.
_FEWEST_ROWS_TO_CHOOSE_ON = 30
_FEWEST_PER_LABEL = 2
_USUAL_FRACTION = 0.1
_MOST_ROWS_TO_CALIBRATE_ON = 10_000


class Target(NamedTuple):
    """The last item of a batch. An example with weight 0 only keeps its process in step."""

    label_ids: torch.Tensor
    weights: torch.Tensor
    rows: torch.Tensor
    pooling: torch.Tensor | None = None

    def pooled(self, outputs: torch.Tensor) -> torch.Tensor:
        """Each window of a long text gets the outputs of the whole text, which the loss is about."""
        if self.pooling is None:
            return outputs
        with torch.autocast(outputs.device.type, enabled=False):
            return self.pooling.to(outputs.dtype) @ outputs


class Vectors(NamedTuple):
    """In a batch, in place of the model's arguments: what its head gets."""

    values: torch.Tensor


@dataclass
class Source:
    """The rows of one split. Rows are numbered through all sources, in the order in which `read` returns them."""

    name: str
    labels: Sequence[Any]
    label_column: str = "label"
    # Rows with the same key are copies, and stay on one side of a split.
    keys: np.ndarray | None = None
    # Each with a `line` and a `reason`.
    dropped: Sequence[Any] = field(default_factory=list)
    # A uint64 for each row, the same in any run, by which the model remembers the rows that it trained on.
    hashes: np.ndarray | None = None
    # Where the training file has them, it is split by them.
    times: Times | None = None
    # The line of the file on which each row starts.
    lines: np.ndarray | None = None
    unused: UnusedColumns | None = None
    # Where it is made of several files, each of them. Only these have `lines`.
    parts: Sequence["Source"] = ()

    @classmethod
    def joined(cls, parts: Sequence["Source"]) -> "Source":
        """The first of these has the times and the unused columns of all."""
        first, *others = parts
        if not others:
            return first
        return replace(
            first,
            name=f"{first.name} and {len(others)} more file{'s' * (len(others) > 1)}",
            labels=Labels.joined([_as_labels(part.labels) for part in parts]),
            dropped=[row for part in parts for row in part.dropped],
            hashes=np.concatenate([np.asarray(part.hashes) for part in parts]),
            lines=None,
            parts=parts,
        )


class TaskData(LightningDataModule, ABC):
    """A subclass defines `read` and `inputs`; the other methods have defaults.

    What `load` adds beyond the manual has a name that no subclass is likely to have taken for its own.
    """

    # The first of the scores picks the best weights. Unless a subclass sets them, they are the task's.
    score_names: tuple[str, ...] = tuple(DEFAULT_TASK.score_names)
    # Tokens per example, where examples differ in length.
    lengths: np.ndarray | None = None
    # True for a model whose answers change with the padding.
    is_scored_unpadded = False
    warns_of_conflicts = True
    # Whoever has a row's hash can test guesses of the row. So only such hashes go into the folder that is passed on.
    rows_are_hard_to_guess = False
    # Whether a model needs as long for each row as for a long text.
    rows_are_costly = False
    # What the model has trained on before this run. The run sets it before `load`.
    trained_before = NO_ROWS
    row_layout = RowLayout()
    # The keys of config.json by which evaluation reads labels as `read` did.
    label_config: Mapping[str, Any] = {}
    # Whether `encode` learns nothing from the training rows, so that any part of them can be held out afterwards.
    can_cross_validate = False
    # In cross-validation, the rows that each fold holds out. Then all rows train, and the other splits are empty.
    folds: Sequence[np.ndarray] = ()
    # Whether the run's settings leave room for folds. The run sets it before `load`.
    folds_are_allowed = False
    # The run sets it to False for a head that has no bias, where nothing could undo class weights.
    outputs_take_offsets = True
    # Where only the head trains: the frozen encoder's vector for each example, which stands in for its inputs.
    cached_vectors: Estimates | None = None

    def __init__(
        self,
        *,
        task: str | None = None,
        batch_size: int = 32,
        validation_fraction: float | None = None,
        test_fraction: float | None = None,
        split: str | None = None,
        split_seed: int | None = None,
        class_weights: str = "auto",
    ) -> None:
        super().__init__()
        self.batch_size = batch_size
        # `read` may find it out. If it does not, the labels are classes.
        self._task_class: type[Task] | None = None if task is None else task_named(task)
        fractions = {"validation": validation_fraction, "test": test_fraction}
        self._fractions = {split: _USUAL_FRACTION if given is None else given for split, given in fractions.items()}
        self._has_own_fractions = validation_fraction is not None or test_fraction is not None
        self.split_kind, self._split_seed = split, split_seed
        self._weighting = class_weights

    @abstractmethod
    def read(self) -> dict[str, Source]:
        """The rows under "train" and, where they are given apart, under "validation" and "test", in that order."""

    @abstractmethod
    def inputs(self, rows: np.ndarray) -> tuple[torch.Tensor, ...]:
        """The model's arguments for these rows or, where `row_layout` makes several of a row, for these examples."""

    def encode(self) -> None:
        """Runs once `splits` and `labels` are known. Vocabularies and statistics must come from training rows alone."""

    def baselines(self) -> dict[str, np.ndarray]:
        """Estimates of simpler models for the test rows, by name: for classes, their probabilities."""
        return {}

    def describe(self, row: int) -> str:
        """The row as the report shows it."""
        return f"row {row}"

    def row_cells(self, row: int) -> dict[str, str]:
        """The row as the run's CSV files show it, by the titles of their columns."""
        return {"row": self.describe(row)}

    def source_files(self) -> list[Source]:
        return [part for source in self.sources.values() for part in source.parts or [source]]

    def source_of(self, row: int) -> tuple[Source, int]:
        """The row's file, and its place among the usable rows there."""
        for source in self.source_files():
            if row < len(source.labels):
                break
            row -= len(source.labels)
        return source, row

    def place_of(self, row: int) -> tuple[str, int | None]:
        """The row's file and, where it is known, the line on which it starts."""
        source, row = self.source_of(row)
        return source.name, None if source.lines is None else int(source.lines[row])

    def raw_row(self, row: int) -> Any:
        """The row as a program passes it to Predictor. None where the model folder cannot encode rows."""
        return None

    def facts(self) -> dict[str, Any]:
        """More keys for "data" in result.json."""
        return {}

    def advice_on_inputs(self) -> list[str]:
        """For the verdict: what keeps the model from making sense of these rows, and the way out."""
        return []

    def how_to_read(self, columns: Sequence[str]) -> str:
        """The end of a sentence, with the setting that adds these unused columns to the inputs."""
        return ""

    def write_model_files(self, folder: Path) -> None:
        """Write what a client needs beside the exported model."""
        task = self.learning_task
        write_model_config(folder, task=task.name, labels=task.labels, **task.config())

    def load(self, seed: int) -> None:
        """Read, split, check and encode."""
        self._seed, self.is_old_run = seed, old_run()
        self.sources = self.read()
        labels = Labels.joined([_as_labels(source.labels) for source in self.sources.values()])
        first = self.sources["train"]
        column = LabelColumn(labels.counts(), first.label_column, first.name)
        task = (self._task_class or DEFAULT_TASK).from_labels(column)
        self.labels, self.settled_labels = task.labels, labels
        self.row_targets = self.label_ids = task.targets(labels.names)[labels.ids]
        task.require_learnable(self.row_targets[: len(first.labels)], column)
        self._hold_out(task)
        self.learning_task = task.fitted(self.row_targets[self.splits["train"]])
        self._all_training_rows = self.splits["train"]
        self.encode()
        if self.score_names is not TaskData.score_names:
            self.learning_task = replace(self.learning_task, score_names=self.score_names)
        self.score_names = tuple(self.learning_task.scores)
        self._check_duplicates(labels.ids)

    def with_fold_held_out(self, fold: np.ndarray) -> "TaskData":
        """The data of one fold's model, which validates on the fold. Its classes weigh as in the whole run."""
        data = copy.copy(self)
        data.splits, data.folds = (
            {**self.splits, "train": np.setdiff1d(self.splits["train"], fold), "validation": fold},
            (),
        )
        return data

    @property
    def trained_rows(self) -> TrainedRows:
        """Of this run, and of all that it builds on."""
        return self.trained_before.joined(self.trained_here)

    @property
    def scored_rows(self) -> np.ndarray:
        """The test rows, or those of the folds."""
        return self.rows_for_baselines().scored

    def has_rows_to_choose_on(self) -> bool:
        """Whether the validation rows, or those of the folds, are enough to choose among weights or settings."""
        count = sum(map(len, [self.splits["validation"], *self.folds]))
        return count >= max(_FEWEST_ROWS_TO_CHOOSE_ON, _FEWEST_PER_LABEL * len(self.labels))

    def knows_trained_rows(self) -> bool:
        """Whether the rows that the starting model has trained on can be told from new ones."""
        before = self.trained_before
        return before.is_complete and (self.trained_here.is_complete or len(before.hashes) == 0)

    def validates_on_new_rows(self) -> bool:
        """The user vouches for a file of them."""
        return "validation" in self.sources or self.knows_trained_rows()

    def has_rows_to_calibrate_on(self) -> bool:
        return self.validates_on_new_rows() and len(self.rows_for_baselines().to_choose_on) >= _FEWEST_ROWS_TO_CHOOSE_ON

    def label_weights(self) -> np.ndarray | None:
        """How much the run favours each label. None where all count alike."""
        task, rows = self.learning_task, self._all_training_rows
        weights = task.weights_of_labels(self.row_targets, task.row_weights(self.row_targets, rows, self._weighting))
        return np.array(weights) if weights and np.ptp(weights) else None

    def calibration_from(self, unseen: Estimates | None) -> tuple[Task, Calibration, int]:
        """From a model's outputs for rows that it has not trained on, if there are any.

        Returns the task with the choices for that model, its calibration, and on how many rows that was fitted.
        """
        task = self.learning_task
        if self.is_old_run:
            return task, NO_CALIBRATION, 0
        unseen = unseen if self.validates_on_new_rows() else None
        if unseen is None or len(unseen.rows) < _FEWEST_ROWS_TO_CHOOSE_ON or not are_finite(unseen.values):
            unseen = Estimates(np.empty(0, dtype=np.int64), np.empty((0, len(self.labels))))
        learned = Learned(self.row_targets[self.splits["train"]], self.label_weights(), self.outputs_take_offsets)
        # Beside rows that an ancestor has learned, the new ones may well have other shares of the labels.
        learned = learned._replace(fits_offsets=not self.holding_out.trained_before.any())
        targets = self.row_targets[unseen.rows]
        task, calibration = task.calibrated(targets, unseen.values, learned)
        if len(targets) and self.has_rows_to_choose_on():
            task = task.with_choices(task.choices(targets, task.estimates(calibration.applied(unseen.values))))
        return task, calibration, 0 if calibration == NO_CALIBRATION else len(targets)

    def as_baseline(self, scored: Estimates, unseen: Estimates) -> Baseline:
        """Another model's outputs, treated as the run treats its own. `unseen` are those to calibrate on."""
        task, calibration, _ = self.calibration_from(unseen)
        return Baseline(task, task.estimates(calibration.applied(scored.values)))

    def steps_that_suffice(self) -> int:
        return self.learning_task.enough_steps

    def baseline_makers(self) -> Iterator[tuple[str, Callable[[], Baseline]]]:
        """Each baseline's name, and the call that fits it."""
        yield self.learning_task.constant_baseline, partial(constant_baseline, self.rows_for_baselines())
        for name, estimates in self.baselines().items():
            yield name, partial(Baseline, self.learning_task.without_choices(), estimates)
        if linear := self.linear_baseline_maker():
            yield linear[0], partial(linear[1], self.rows_for_baselines())

    def linear_baseline_maker(self) -> tuple[str, Callable[[Rows], Baseline]] | None:
        """The name of the linear model on this kind of input, and the call that fits it to any split."""
        return None

    def rows_for_baselines(self) -> Rows:
        return Rows(
            self.learning_task.without_choices(),
            self.row_targets,
            self.splits,
            self.has_rows_to_choose_on(),
            self.folds,
        )

    def summary(self) -> dict[str, Any]:
        """The value of "data" in result.json."""
        dropped = sum(len(source.dropped) for source in self.sources.values())
        return {
            "task": self.learning_task.name,
            "rows_read": len(self.row_targets) + dropped,
            "rows_dropped": dropped,
            "label_column": self.sources["train"].label_column,
            "unused_columns": self.unused_columns(),
            **self.learning_task.facts(self.row_targets),
            "splits": {split: len(self.splits[split]) for split in SPLITS},
            **self._facts_of_splits,
            **self.facts(),
        }

    def unused_columns(self) -> list[str]:
        unused, times = self.sources["train"].unused, self.holding_out.times
        return [name for name in (unused.names if unused else ()) if not (times and name == times.column)]

    def fingerprint(self) -> str:
        """Changes with anything that the model would see in training or validation."""
        digest = hashlib.sha256(repr(self.labels).encode())
        for split in ("train", "validation"):
            examples = self.row_layout.examples_of(self.splits[split])
            for some in np.split(examples, range(1024, len(examples), 1024)) if len(examples) else ():
                inputs = self.inputs(some)
                for values in (self._loss_targets(some, inputs), *(tensor.numpy() for tensor in inputs)):
                    digest.update(values.tobytes())
        return digest.hexdigest()

    def plan_training(self, accumulation: int, group_by_length: bool) -> TrainingPlan:
        rows, layout = self.splits["train"], self.row_layout
        weights = self._loss_weights()
        settings = self.batch_size, accumulation, self._seed, self.lengths if group_by_length else None
        self.plan: TrainingPlan = (
            PassagePlan(layout.windows, rows, weights, *settings)
            if layout.windows
            else TrainingPlan(layout.examples_of(rows), layout.example_weights(weights), *settings)
        )
        return self.plan

    def _loss_weights(self) -> np.ndarray:
        weights = self.learning_task.row_weights(self.row_targets, self._all_training_rows, self._weighting)
        return weights if self.outputs_take_offsets or self.label_weights() is None else np.ones(len(weights))

    def train_dataloader(self) -> TrainingLoader:
        assert self.trainer is not None
        if isinstance(self.plan, PassagePlan) and self.trainer.strategy.root_device.type != "cpu":
            # An accelerator keeps a graph for each shape, and long texts leave a batch with fewer rows.
            quarter = max(1, self.batch_size // self.trainer.world_size // 4)
            return TrainingLoader(self.plan, lambda share: self._batch(share.filled_up(quarter)), self.trainer)
        return TrainingLoader(self.plan, self._batch, self.trainer)

    def val_dataloader(self) -> EvaluationLoader:
        return self._loader_of(self.splits["validation"])

    def test_dataloader(self) -> EvaluationLoader:
        return self._loader_of(self.scored_rows)

    def rows_to_calibrate_on(self) -> np.ndarray:
        rows = self.splits["validation"][: None if self.validates_on_new_rows() else 0]
        return np.sort(capped(rows, _MOST_ROWS_TO_CALIBRATE_ON)) if len(rows) else rows

    def calibration_dataloader(self) -> EvaluationLoader | None:
        rows = self.rows_to_calibrate_on()
        return self._loader_of(rows) if len(rows) else None

    def _loader_of(self, rows: np.ndarray) -> EvaluationLoader:
        if self.cached_vectors is None:
            return self._evaluation_loader(rows)
        assert self.trainer is not None
        return EvaluationLoader(self.row_layout.examples_of(rows), self.batch_size, self._batch, self.trainer)

    def _evaluation_loader(self, rows: np.ndarray) -> EvaluationLoader:
        assert self.trainer is not None
        examples = self.row_layout.examples_of(rows)
        if self.lengths is not None:
            examples = examples[np.argsort(self.lengths[examples], kind="stable")]
        return EvaluationLoader(examples, self.batch_size, self._batch, self.trainer)

    def _batch(self, share: Share) -> tuple[Any, ...]:
        assert self.trainer is not None
        on_cpu = self.trainer.strategy.root_device.type == "cpu"
        inputs: tuple[Any, ...]
        if self.cached_vectors:
            inputs = (Vectors(torch.from_numpy(self.cached_vectors.of(share.rows))),)
        else:
            inputs = self.inputs(share.rows) if on_cpu else self._inputs_in_few_shapes(share.rows)
        parts = self._loss_targets(share.rows, inputs), share.weights, share.rows, share.pooling
        return (*inputs, Target(*(torch.tensor(part) for part in parts if part is not None)))

    def _loss_targets(self, examples: np.ndarray, inputs: Sequence[Any]) -> np.ndarray:
        targets = self.learning_task.loss_targets(self.row_targets[self.row_layout.rows_of(examples)])
        return self.row_layout.aligned(targets, examples, inputs)

    def inputs_of_each(self, groups: Sequence[np.ndarray]) -> Iterator[tuple[torch.Tensor, ...]]:
        """`inputs` for each group of examples. A kind whose inputs are slow to make may make them ahead."""
        return map(self.inputs, groups)

    def _inputs_in_few_shapes(self, rows: np.ndarray) -> tuple[torch.Tensor, ...]:
        """`inputs` for an accelerator, which keeps a graph or buffers for each shape that it meets."""
        return self.inputs(rows)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return super().transfer_batch_to_device(upload(batch, device), device, dataloader_idx)

    def folds_of(self, rows: np.ndarray, count: int) -> list[np.ndarray]:
        """These rows in parts of equal size, with copies in one part."""
        keys = self._duplicates.keys[rows] if self._duplicates else None
        strata = self.learning_task.strata(self.row_targets[rows])
        return [rows[fold] for fold in split_into_folds(strata, count, seed=self.holding_out.seed, groups=keys)]

    def _hold_out(self, task: Task) -> None:
        first, hashes, keys = self.sources["train"], self._of_all_rows("hashes"), self._of_all_rows("keys")
        ends = np.cumsum([len(source.labels) for source in self.sources.values()])
        given = dict(zip(self.sources, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
        fractions = {split: fraction for split, fraction in self._fractions.items() if split not in given}
        if self.split_kind == "time" and first.times is None and any(fractions.values()):
            raise DataError(
                f"data.split is time, but {first.name} has no column of times that differ.\n"
                "Name it with data.time_column=NAME, or set data.split=random."
            )
        self._duplicates = None if keys is None else Duplicates(keys, self.describe)
        self.holding_out = holding = HoldingOut(
            files={split: source.name for split, source in self.sources.items()},
            strata=task.strata(self.row_targets[given["train"]]),
            seed=self._seed if self._split_seed is None else self._split_seed,
            keys=None if first.keys is None else np.asarray(first.keys),
            duplicates=self._duplicates,
            trained_before=np.zeros(ends[-1], dtype=bool) if hashes is None else self.trained_before.holds(hashes),
            times=first.times if any(fractions.values()) else None,
            keeps_files_whole=old_run(),
            held_out_before=self.trained_before.held_out,
        )
        is_free = self.folds_are_allowed and len(given) == 1 and not self._has_own_fractions
        if is_free and self.can_cross_validate and task.has_linear_heads():
            self.folds = holding.folds(len(task.labels))
        if self.folds:
            self.splits = {split: given["train"][: None if split == "train" else 0] for split in SPLITS}
        else:
            self.splits = holding.split(given, fractions)
        with holding.named_as_the_cause():
            parts = self.splits | ({"test": np.concatenate(self.folds)} if self.folds else {})
            task.check_splits({split: self.row_targets[parts[split]] for split in SPLITS})
        self.trained_here = UNKNOWN_ROWS
        if hashes is not None:
            trained = TrainedRows.of(hashes[self.splits["train"]], repeat_by_chance=keys is None)
            # A file with rows that were trained on is taken to have those that were held out too.
            elsewhere = 0 if holding.trained_before.any() else holding.held_out_before
            self.trained_here = replace(trained, held_out=elsewhere + len(given["train"]) - len(self.splits["train"]))
        self._facts_of_splits = holding.facts()

    def _of_all_rows(self, name: str) -> np.ndarray | None:
        parts = [getattr(source, name) for source in self.sources.values()]
        return None if any(part is None for part in parts) else np.concatenate(parts)

    def _exact_keys(self, rows: np.ndarray) -> np.ndarray:
        """Equal where the model cannot tell the rows apart. Copies may differ in what decides their label."""
        assert self._duplicates is not None
        return self._duplicates.keys[rows]

    def _check_duplicates(self, label_ids: np.ndarray) -> None:
        if self._duplicates:
            rows = rows_in_conflict(self._duplicates.keys, label_ids)
            rows = rows[rows_in_conflict(self._exact_keys(rows), label_ids[rows])]
            self._facts_of_splits["rows_conflicting"] = len(rows)
            if self.warns_of_conflicts:
                self._duplicates.warn_of_conflicts(rows)
            self._duplicates.warn_of_few_distinct_test_rows(self.scored_rows)


class FileData(TaskData):
    """The base of each kind's DataModule. It reads the user's files, and leaves its encoder in the model folder."""

    row_encoder: Encoder

    def __init__(
        self,
        *,
        path: Paths = None,
        validation_path: Paths = None,
        test_path: Paths = None,
        label_column: Columns = None,
        time_column: str | int | None = None,
        unlabelled: Sequence[str | float] | None = None,
        blank_is_no: bool | None = None,
        encoding: str | None = None,
        max_rows: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        paths = map(distinct_paths, (path, validation_path, test_path))
        self._paths: dict[str, str] = by_part(dict(zip(SPLITS, paths, strict=True)))
        if self._paths and not path:
            given = next(iter(self._paths))
            raise ConfigError(f"data.{given}_path is given, but no file to train on. Add data.path=FILE.")
        self._label_column, self._time_column = label_column, time_column
        self._style = LabelStyle.of_settings(unlabelled, blank_is_no)
        self._encoding, self._max_rows = encoding, max_rows

    def write_model_files(self, folder: Path) -> None:
        self.row_encoder.save(folder, self.learning_task)

    def _sources_of(self, settled: Settled[Any]) -> dict[str, Source]:
        """With no keys yet. Takes over the task and the style that the files have settled."""
        self._task_class, self.label_config = settled.task, settled.config()
        parts: dict[str, list[Source]] = {}
        for part, file in settled.files.items():
            source = Source(
                self._paths.get(part, file.file),
                settled.labels[part],
                file.label_cells.name,
                dropped=file.dropped,
                hashes=file.hashes(),
                times=file.times.chosen() if file.times and part == "train" else None,
                lines=file.lines,
                unused=file.unused,
            )
            parts.setdefault(split_of(part), []).append(source)
        return {split: Source.joined(each) for split, each in parts.items()}

    def _times_wanted(self, *, by_default: bool) -> bool:
        """Whether `read` should look for the times of the training file."""
        if self._time_column is not None and self.split_kind == "random":
            raise ConfigError("data.time_column is for a split by time, but data.split is random. Leave one out.")
        if self.split_kind is None:
            return self._time_column is not None or by_default
        return self.split_kind == "time"


def _as_labels(labels: Sequence[Any]) -> Labels:
    """A subclass may give a row's labels as a list."""
    if isinstance(labels, Labels):
        return labels
    return Labels.of(to_cell(list(label)) if isinstance(label, list | tuple | set) else label for label in labels)
