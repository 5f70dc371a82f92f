"""The DataModule of text classification."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_finetune.data import baselines
from lightning_finetune.data.labelled_text import read_labelled_text
from lightning_finetune.data.samples import sample_columns
from lightning_finetune.data.splits import text_keys
from lightning_finetune.data.strings import Strings
from lightning_finetune.data.task import Source, TaskData, given_paths
from lightning_finetune.data.tokens import TokenRows, find_tokenizer, word_tokenizer
from lightning_finetune.errors import ConfigError, FineTuneWarning
from lightning_finetune.model_folder import write_text_model_files

_USUAL_MAX_LENGTH = 256
_TRUNCATED_SHARE_TO_WARN = 0.1
_WIDTH_STEP = 32


class TextData(TaskData):
    """Labelled texts from the user's files, or the Amazon fine-food reviews."""

    def __init__(
        self,
        *,
        path: str | None = None,
        validation_path: str | None = None,
        test_path: str | None = None,
        text_column: str | int | None = None,
        label_column: str | int | None = None,
        encoding: str | None = None,
        max_rows: int | None = None,
        max_length: int | None = None,
        tokenizer: str | Sequence[str | None] | None = None,
        tokenizer_revision: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._paths = given_paths(path, validation_path, test_path)
        self._reading: dict[str, Any] = {"text_column": text_column, "label_column": label_column, "encoding": encoding}
        self._max_rows = max_rows
        self._max_length = max_length
        places = [tokenizer] if isinstance(tokenizer, str) else tokenizer or []
        self._tokenizer_places = [place for place in places if place]
        self._tokenizer_revision = tokenizer_revision
        # The sample's published test split shares 7 texts with its training split. That is not the user's to mend.
        self.warn_of_overlap = bool(self._paths)

    def read(self) -> dict[str, Source]:
        return self._read_files() if self._paths else self._read_sample()

    def _read_files(self) -> dict[str, Source]:
        sources = {}
        for split, path in self._paths.items():
            rows = read_labelled_text(path, max_rows=self._max_rows, **self._reading)
            sources[split] = Source(path, rows.labels, str(rows.label_column), text_keys(rows.texts), rows.dropped)
            if split == "train":
                self.texts, self._text_column = rows.texts, str(rows.text_column)
            else:
                self.texts.extend(rows.texts)
        return sources

    def _read_sample(self) -> dict[str, Source]:
        for key, column in (("text_column", "review"), ("label_column", "score")):
            if (named := self._reading[key]) is not None and str(named).casefold() != column:
                raise ConfigError(f"data.{key}={named} names a column of your file, but data.path=FILE is missing.")
        sources = {}
        self.texts, self._text_column = Strings(), "review"
        for split in ("train", "test"):
            columns = sample_columns(f"fine_foods_{split}")
            texts, labels = columns["review"][: self._max_rows], columns["score"][: self._max_rows]
            sources[split] = Source("the Amazon fine-food reviews", labels, "score", text_keys(texts))
            self.texts.extend(texts)
        return sources

    def encode(self) -> None:
        if self._tokenizer_places:
            self.tokenizer = find_tokenizer(self._tokenizer_places, self._tokenizer_revision)
        else:
            self.tokenizer = word_tokenizer(self.texts[row] for row in self.splits["train"])
        self.max_length = self._choose_max_length()
        self._tokens = TokenRows(self.texts, self.tokenizer, self.max_length)
        self.lengths = self._tokens.lengths
        if self._tokens.truncated > _TRUNCATED_SHARE_TO_WARN * len(self.texts):
            warnings.warn(
                f"{self._tokens.truncated:,} of {len(self.texts):,} texts are truncated to {self.max_length} tokens, "
                "so the model never sees their ends. Raise data.max_length, if the model allows it.",
                FineTuneWarning,
                stacklevel=2,
            )

    def _choose_max_length(self) -> int:
        longest = self.tokenizer.longest
        if self._max_length is None:
            return self.tokenizer.trained_length or min(_USUAL_MAX_LENGTH, longest or _USUAL_MAX_LENGTH)
        shortest = self.tokenizer.backend.num_special_tokens_to_add(False) + 1
        if self._max_length < shortest or (longest and self._max_length > longest):
            allowed = f"from {shortest} to {longest}" if longest else f"at least {shortest}"
            raise ConfigError(f"data.max_length is {self._max_length}, but for this model it must be {allowed}.")
        return self._max_length

    def inputs(self, rows: np.ndarray) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.from_numpy, self._tokens.padded(rows)))

    def _inputs_in_few_shapes(self, rows: np.ndarray) -> tuple[torch.Tensor, ...]:
        longest = int(self._tokens.lengths[rows].max())
        width = longest + -longest % _WIDTH_STEP
        if self.plan.lengths is None:  # The model skips padding, so a wide batch costs next to nothing.
            width = 2 ** (width - 1).bit_length()
        return tuple(map(torch.from_numpy, self._tokens.padded(rows, min(width, self.max_length))))

    def baselines(self) -> dict[str, np.ndarray]:
        features = baselines.tfidf_features(self.texts, baselines.capped(self.splits["train"]))
        candidates = [{"C": c, "class_weight": weight} for c in (1, 10) for weight in (None, "balanced")]
        return {"tfidf": baselines.logistic_regression(features, self.label_ids, self.splits, candidates, "macro_f1")}

    def describe(self, row: int) -> str:
        return self.texts[row]

    def facts(self) -> dict[str, Any]:
        return {
            "text_column": self._text_column,
            "rows_truncated": self._tokens.truncated,
            "max_length": self.max_length,
        }

    def write_model_files(self, folder: Path) -> None:
        write_text_model_files(
            folder,
            tokenizer=self.tokenizer.backend,
            labels=self.labels,
            max_length=self.max_length,
            pad_token_id=self.tokenizer.pad_token_id,
            text_column=self._text_column,
        )
