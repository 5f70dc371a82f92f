"""The base of every DataModule of a run: it joins the rows that a subclass reads with a task, and batches them."""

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

from lightning_finetune.cells import to_cell
from lightning_finetune.data.baselines import Baseline, Rows, constant_baseline
from lightning_finetune.data.copies import Copies
from lightning_finetune.data.encoders.base import RowLayout
from lightning_finetune.data.loaders import EvaluationLoader, TrainingLoader
from lightning_finetune.data.plan import Share, TrainingPlan
from lightning_finetune.data.splits import split_rows
from lightning_finetune.data.strings import Labels
from lightning_finetune.errors import ConfigError, DataError
from lightning_finetune.model_folder import write_model_config
from lightning_finetune.tasks import Classification, Task
from lightning_finetune.tasks.base import LabelColumn, task_named
from lightning_finetune.tasks.classification import USUAL_SCORES
from lightning_finetune.transfers import upload

SPLITS = ("train", "validation", "test")
# On fewer validation rows the best score is mostly luck, and the last weights do better on new rows.
_FEWEST_ROWS_TO_CHOOSE_ON = 30
_FEWEST_PER_LABEL = 2


class Target(NamedTuple):
    """The last item of a batch. An example with weight 0 only keeps its process in step."""

    label_ids: torch.Tensor
    weights: torch.Tensor
    rows: torch.Tensor


@dataclass
class Source:
    """The rows of one file. Rows are numbered through all sources, in the order in which `read` returns them."""

    name: str
    labels: Sequence[Any]
    label_column: str = "label"
    # Rows with the same key are copies, and stay on one side of a split.
    keys: np.ndarray | None = None
    # Each with a `line` and a `reason`.
    dropped: Sequence[Any] = field(default_factory=list)


class TaskData(LightningDataModule, ABC):
    """A subclass defines `read` and `inputs`; the other methods have defaults.

    What `load` adds beyond the manual has a name that no subclass is likely to have taken for its own.
    """

    # The first of the scores picks the best weights. Unless a subclass sets them, they are the task's.
    score_names: tuple[str, ...] = USUAL_SCORES
    # Tokens per example, where examples differ in length.
    lengths: np.ndarray | None = None
    # True for a model whose answers change with the padding.
    is_scored_unpadded = False
    warn_of_overlap = True
    row_layout = RowLayout()
    # The keys of config.json by which evaluation reads labels as `read` did.
    label_config: Mapping[str, Any] = {}

    def __init__(
        self,
        *,
        task: str | None = None,
        batch_size: int = 32,
        validation_fraction: float = 0.1,
        test_fraction: float = 0.1,
        split_seed: int | None = None,
        class_weights: str = "auto",
    ) -> None:
        super().__init__()
        self.batch_size = batch_size
        # `read` may find it out. If it does not, the labels are classes.
        self._task_class: type[Task] | None = None if task is None else task_named(task)
        self._fractions = {"validation": validation_fraction, "test": test_fraction}
        self._split_seed = split_seed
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

    def raw_row(self, row: int) -> Any:
        """The row as a program passes it to Predictor. None where the model folder cannot encode rows."""
        return None

    def facts(self) -> dict[str, Any]:
        """More keys for "data" in result.json."""
        return {}

    def write_model_files(self, folder: Path) -> None:
        """Write what a client needs beside the exported model."""
        task = self.learning_task
        write_model_config(folder, task=task.name, labels=task.labels, **task.config())

    def load(self, seed: int) -> None:
        """Read, split, check and encode."""
        self._seed = seed
        self.sources = self.read()
        labels = Labels.joined([_as_labels(source.labels) for source in self.sources.values()])
        first = self.sources["train"]
        column = LabelColumn(labels.counts(), first.label_column, first.name)
        task = (self._task_class or Classification).from_labels(column)
        self.labels = task.labels
        self.row_targets = self.label_ids = task.targets(labels.names)[labels.ids]
        task.require_learnable(self.row_targets[: len(first.labels)], column)
        self.splits = self._split(task.strata(self.row_targets[: len(first.labels)]))
        task.check_splits({split: self.row_targets[self.splits[split]] for split in SPLITS})
        self.learning_task = task.fitted(self.row_targets[self.splits["train"]])
        self.encode()
        if self.score_names is not USUAL_SCORES:
            self.learning_task = replace(self.learning_task, score_names=self.score_names)
        self.score_names = tuple(self.learning_task.scores)
        self._check_copies(labels.ids)

    def class_counts(self, rows: np.ndarray | slice) -> np.ndarray:
        return np.bincount(self.label_ids[rows], minlength=len(self.labels))

    def has_rows_to_choose_on(self) -> bool:
        """Whether the validation rows are enough to choose among weights or settings."""
        return len(self.splits["validation"]) >= max(_FEWEST_ROWS_TO_CHOOSE_ON, _FEWEST_PER_LABEL * len(self.labels))

    def steps_that_suffice(self) -> int:
        return self.learning_task.enough_steps

    def baseline_makers(self) -> Iterator[tuple[str, Callable[[], Baseline]]]:
        """Each baseline's name, and the call that fits it."""
        yield self.learning_task.constant_baseline, partial(constant_baseline, self.rows_for_baselines())
        for name, estimates in self.baselines().items():
            yield name, partial(Baseline, self.learning_task, estimates)

    def rows_for_baselines(self) -> Rows:
        return Rows(self.learning_task, self.row_targets, self.splits, self.has_rows_to_choose_on())

    def summary(self) -> dict[str, Any]:
        """The value of "data" in result.json."""
        dropped = sum(len(source.dropped) for source in self.sources.values())
        return {
            "task": self.learning_task.name,
            "rows_read": len(self.row_targets) + dropped,
            "rows_dropped": dropped,
            "label_column": self.sources["train"].label_column,
            **self.learning_task.facts(self.row_targets),
            "splits": {split: len(self.splits[split]) for split in SPLITS},
            **self._facts_of_copies,
            **self.facts(),
        }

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
        weights = layout.example_weights(self.learning_task.row_weights(self.row_targets, rows, self._weighting))
        lengths = self.lengths if group_by_length else None
        self.plan = TrainingPlan(layout.examples_of(rows), weights, self.batch_size, accumulation, self._seed, lengths)
        return self.plan

    def train_dataloader(self) -> TrainingLoader:
        assert self.trainer is not None
        return TrainingLoader(self.plan, self._batch, self.trainer)

    def val_dataloader(self) -> EvaluationLoader:
        return self._evaluation_loader(self.splits["validation"])

    def test_dataloader(self) -> EvaluationLoader:
        return self._evaluation_loader(self.splits["test"])

    def _evaluation_loader(self, rows: np.ndarray) -> EvaluationLoader:
        assert self.trainer is not None
        examples = self.row_layout.examples_of(rows)
        if self.lengths is not None:
            examples = examples[np.argsort(self.lengths[examples], kind="stable")]
        return EvaluationLoader(examples, self.batch_size, self._batch, self.trainer)

    def _batch(self, share: Share) -> tuple[Any, ...]:
        assert self.trainer is not None
        on_cpu = self.trainer.strategy.root_device.type == "cpu"
        inputs = self.inputs(share.rows) if on_cpu else self._inputs_in_few_shapes(share.rows)
        return (
            *inputs,
            Target(*map(torch.tensor, (self._loss_targets(share.rows, inputs), share.weights, share.rows))),
        )

    def _loss_targets(self, examples: np.ndarray, inputs: Sequence[torch.Tensor]) -> np.ndarray:
        targets = self.learning_task.loss_targets(self.row_targets[self.row_layout.rows_of(examples)])
        return self.row_layout.aligned(targets, examples, inputs)

    def _inputs_in_few_shapes(self, rows: np.ndarray) -> tuple[torch.Tensor, ...]:
        """`inputs` for an accelerator, which keeps a graph or buffers for each shape that it meets."""
        return self.inputs(rows)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return super().transfer_batch_to_device(upload(batch, device), device, dataloader_idx)

    def _check_copies(self, label_ids: np.ndarray) -> None:
        self._facts_of_copies = {"rows_overlapping": 0}
        keys = [source.keys for source in self.sources.values() if source.keys is not None]
        if len(keys) == len(self.sources):
            copies = Copies(np.concatenate(keys), self.splits, self.describe)
            self._facts_of_copies = {
                "rows_overlapping": copies.count_overlap(warn=self.warn_of_overlap),
                "rows_conflicting": copies.count_conflicts(label_ids, warn=self.warn_of_overlap),
            }
            copies.warn_of_few_distinct_test_rows()

    def _split(self, strata: np.ndarray) -> dict[str, np.ndarray]:
        splits, start = {}, 0
        for split, source in self.sources.items():
            splits[split] = np.arange(start, start + len(source.labels))
            start += len(source.labels)
        pool, source = splits["train"], self.sources["train"]
        fractions = {split: fraction for split, fraction in self._fractions.items() if split not in splits}
        if sum(fractions.values()) >= 1:
            raise ConfigError(
                "data.validation_fraction and data.test_fraction leave no rows to train on. Their sum must be below 1."
            )
        if fractions:
            fractions = {"train": 1 - sum(fractions.values()), **fractions}
            seed = self._seed if self._split_seed is None else self._split_seed
            parts = split_rows(strata, list(fractions.values()), seed=seed, groups=source.keys)
            splits.update({split: pool[part] for split, part in zip(fractions, parts, strict=True)})
        for split in SPLITS:
            if len(splits[split]) == 0 and fractions.get(split) != 0:
                raise DataError(
                    f"{source.name} has too few distinct rows ({len(pool)} in all) to leave any for {split}.\n"
                    "Add rows, set data.validation_fraction=0, or give data.validation_path and data.test_path."
                )
        return splits


def _as_labels(labels: Sequence[Any]) -> Labels:
    """A subclass may give a row's labels as a list."""
    if isinstance(labels, Labels):
        return labels
    return Labels.of(to_cell(list(label)) if isinstance(label, list | tuple | set) else label for label in labels)


def given_paths(path: str | None, validation_path: str | None, test_path: str | None) -> dict[str, str]:
    """The user's files by split."""
    paths = {
        split: str(value) for split, value in zip(SPLITS, (path, validation_path, test_path), strict=True) if value
    }
    if paths and "train" not in paths:
        raise ConfigError(f"data.{next(iter(paths))}_path is given, but no file to train on. Add data.path=FILE.")
    return paths
