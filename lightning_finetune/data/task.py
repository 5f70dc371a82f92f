"""The base of every task's DataModule: it splits, checks, weighs and batches the rows that a subclass reads."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningDataModule

from lightning_finetune.data import labels as label_rules
from lightning_finetune.data.copies import Copies
from lightning_finetune.data.loaders import EvaluationLoader, TrainingLoader
from lightning_finetune.data.plan import Share, TrainingPlan
from lightning_finetune.data.splits import split_rows
from lightning_finetune.errors import ConfigError, DataError
from lightning_finetune.model_folder import write_model_config
from lightning_finetune.transfers import upload

SPLITS = ("train", "validation", "test")
# On fewer validation rows the best score is mostly luck, and the last weights do better on new rows.
_FEWEST_ROWS_TO_CHOOSE_ON = 30
_FEWEST_PER_LABEL = 2


class Target(NamedTuple):
    """The last item of a batch. A row with weight 0 only keeps its process in step."""

    label_ids: torch.Tensor
    weights: torch.Tensor
    rows: torch.Tensor


@dataclass
class Source:
    """The rows of one file. Rows are numbered through all sources, in the order in which `read` returns them."""

    name: str
    labels: Sequence[str]
    label_column: str = "label"
    # Rows with the same key are copies, and stay on one side of a split.
    keys: np.ndarray | None = None
    # Each with a `line` and a `reason`.
    dropped: Sequence[Any] = field(default_factory=list)


class TaskData(LightningDataModule, ABC):
    """A classification task. A subclass defines `read` and `inputs`; the other methods have defaults."""

    # The first of the scores picks the best weights.
    score_names: tuple[str, ...] = ("macro_f1", "accuracy", "loss")
    # Tokens per row, where rows differ in length.
    lengths: np.ndarray | None = None
    warn_of_overlap = True

    def __init__(
        self,
        *,
        batch_size: int = 32,
        validation_fraction: float = 0.1,
        test_fraction: float = 0.1,
        class_weights: str = "auto",
    ) -> None:
        super().__init__()
        self.batch_size = batch_size
        self._fractions = {"validation": validation_fraction, "test": test_fraction}
        self._weighting = class_weights

    @abstractmethod
    def read(self) -> dict[str, Source]:
        """The rows under "train" and, where they are given apart, under "validation" and "test", in that order."""

    @abstractmethod
    def inputs(self, rows: np.ndarray) -> tuple[torch.Tensor, ...]:
        """The model's arguments for these rows."""

    def encode(self) -> None:
        """Runs once `splits` and `labels` are known. Vocabularies and statistics must come from training rows alone."""

    def baselines(self) -> dict[str, np.ndarray]:
        """Class probabilities of simpler models for the test rows, by name."""
        return {}

    def describe(self, row: int) -> str:
        """The row as the report shows it."""
        return f"row {row}"

    def facts(self) -> dict[str, Any]:
        """More keys for "data" in result.json."""
        return {}

    def write_model_files(self, folder: Path) -> None:
        """Write what a client needs beside the exported model."""
        write_model_config(folder, task="classification", labels=self.labels)

    def load(self, seed: int) -> None:
        """Read, split, check and encode."""
        self._seed = seed
        self.sources = self.read()
        self.labels = label_rules.in_order(label for source in self.sources.values() for label in source.labels)
        id_of_label = {label: index for index, label in enumerate(self.labels)}
        self.label_ids = np.fromiter(
            (id_of_label[label] for source in self.sources.values() for label in source.labels), dtype=np.int64
        )
        self.splits = self._split()
        label_rules.check_coverage(self.labels, {split: self.class_counts(self.splits[split]) for split in SPLITS})
        self.encode()
        self._rows_overlapping = 0
        keys = [source.keys for source in self.sources.values() if source.keys is not None]
        if len(keys) == len(self.sources):
            copies = Copies(np.concatenate(keys), self.splits, self.describe)
            self._rows_overlapping = copies.count_overlap(warn=self.warn_of_overlap)
            copies.warn_of_few_distinct_test_rows()

    def class_counts(self, rows: np.ndarray | slice) -> np.ndarray:
        return np.bincount(self.label_ids[rows], minlength=len(self.labels))

    def has_rows_to_choose_on(self) -> bool:
        """Whether the validation rows are enough to choose among weights or settings."""
        return len(self.splits["validation"]) >= max(_FEWEST_ROWS_TO_CHOOSE_ON, _FEWEST_PER_LABEL * len(self.labels))

    def summary(self) -> dict[str, Any]:
        """The value of "data" in result.json."""
        dropped = sum(len(source.dropped) for source in self.sources.values())
        return {
            "rows_read": len(self.label_ids) + dropped,
            "rows_dropped": dropped,
            "label_column": self.sources["train"].label_column,
            "classes": dict(zip(self.labels, self.class_counts(slice(None)).tolist(), strict=True)),
            "splits": {split: len(self.splits[split]) for split in SPLITS},
            "rows_overlapping": self._rows_overlapping,
            **self.facts(),
        }

    def fingerprint(self) -> str:
        """Changes with anything that the model would see in training or validation."""
        digest = hashlib.sha256(repr(self.labels).encode())
        for split in ("train", "validation"):
            for start in range(0, len(self.splits[split]), 1024):
                rows = self.splits[split][start : start + 1024]
                for values in (self.label_ids[rows], *(tensor.numpy() for tensor in self.inputs(rows))):
                    digest.update(values.tobytes())
        return digest.hexdigest()

    def plan_training(self, accumulation: int, group_by_length: bool) -> TrainingPlan:
        rows = self.splits["train"]
        weights = label_rules.class_weights(self.class_counts(rows), self._weighting)[self.label_ids]
        lengths = self.lengths if group_by_length else None
        self.plan = TrainingPlan(rows, weights, self.batch_size, accumulation, self._seed, lengths)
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
        if self.lengths is not None:
            rows = rows[np.argsort(self.lengths[rows], kind="stable")]
        return EvaluationLoader(rows, self.batch_size, self._batch, self.trainer)

    def _batch(self, share: Share) -> tuple[Any, ...]:
        target = Target(*map(torch.tensor, (self.label_ids[share.rows], share.weights, share.rows)))
        assert self.trainer is not None
        on_cpu = self.trainer.strategy.root_device.type == "cpu"
        return (*(self.inputs if on_cpu else self._inputs_in_few_shapes)(share.rows), target)

    def _inputs_in_few_shapes(self, rows: np.ndarray) -> tuple[torch.Tensor, ...]:
        """`inputs` for an accelerator, which keeps a graph or buffers for each shape that it meets."""
        return self.inputs(rows)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return super().transfer_batch_to_device(upload(batch, device), device, dataloader_idx)

    def _split(self) -> dict[str, np.ndarray]:
        splits, start = {}, 0
        for split, source in self.sources.items():
            splits[split] = np.arange(start, start + len(source.labels))
            start += len(source.labels)
        pool, source = splits["train"], self.sources["train"]
        label_rules.require_classes(
            self.labels, self.class_counts(pool), f"The column {source.label_column!r} of {source.name}"
        )
        fractions = {split: fraction for split, fraction in self._fractions.items() if split not in splits}
        if sum(fractions.values()) >= 1:
            raise ConfigError(
                "data.validation_fraction and data.test_fraction leave no rows to train on. Their sum must be below 1."
            )
        if fractions:
            fractions = {"train": 1 - sum(fractions.values()), **fractions}
            parts = split_rows(self.label_ids[pool], list(fractions.values()), seed=self._seed, groups=source.keys)
            splits.update({split: pool[part] for split, part in zip(fractions, parts, strict=True)})
        for split in SPLITS:
            if len(splits[split]) == 0 and fractions.get(split) != 0:
                raise DataError(
                    f"{source.name} has too few distinct rows ({len(pool)} in all) to leave any for {split}.\n"
                    "Add rows, set data.validation_fraction=0, or give data.validation_path and data.test_path."
                )
        return splits


def given_paths(path: str | None, validation_path: str | None, test_path: str | None) -> dict[str, str]:
    """The user's files by split."""
    paths = {
        split: str(value) for split, value in zip(SPLITS, (path, validation_path, test_path), strict=True) if value
    }
    if paths and "train" not in paths:
        raise ConfigError(f"data.{next(iter(paths))}_path is given, but no file to train on. Add data.path=FILE.")
    return paths
