"""The DataModule of texts: single ones, pairs, and tagged words."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from lightning_finetune.data.baselines import Baseline, Rows, capped
from lightning_finetune.data.batches import EvaluationLoader
from lightning_finetune.data.labelled_rows import Paths, read_and_settle, split_of
from lightning_finetune.data.samples import sample_columns
from lightning_finetune.data.strings import Strings
from lightning_finetune.data.task import FileData, Source
from lightning_finetune.data.text.baselines import tfidf_baseline, word_baseline
from lightning_finetune.data.text.encoder import SEPARATOR, TextEncoder
from lightning_finetune.data.text.files import TextFile, TextReader, warn_of_text_left_out
from lightning_finetune.data.text.hashes import exact_text_hashes, text_hashes
from lightning_finetune.data.text.tokenizers import find_tokenizer, warn_of_foreign_texts, word_tokenizer
from lightning_finetune.data.text.word_patterns import cutter, find_pattern, spaced
from lightning_finetune.data.text.words import WordsEncoder
from lightning_finetune.errors import ConfigError, FineTuneWarning
from lightning_finetune.old_runs import old_run
from lightning_finetune.reading.columns import Columns
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.detection import DEFAULT_TASK
from lightning_finetune.tasks.labels import LabelStyle

# Most encoders have learned on texts no longer than this, and attention makes a token of a longer window dearer.
_WINDOW_LENGTH = 256
# Even where a model has room for more: the memory of attention grows with the square of the length.
_LONGEST_READ_AT_ONCE = 512
_TRUNCATED_SHARE_TO_WARN = 0.1
_WIDTH_STEP = 32
_TEXTS_TO_JUDGE_LANGUAGE = 300
_SENTENCES_TO_SETTLE_WORDS = 20_000
# How two texts relate is further from what an encoder has learned than what one text says.
_ENOUGH_STEPS_FOR_PAIRS = 400


class TextData(FileData):
    """Labelled texts from the user's files, or the Amazon fine-food reviews."""

    row_encoder: TextEncoder
    rows_are_hard_to_guess = True
    _foreign: str | None = None

    def __init__(
        self,
        *,
        path: Paths = None,
        validation_path: Paths = None,
        test_path: Paths = None,
        label_column: Columns = None,
        encoding: str | None = None,
        max_rows: int | None = None,
        text_column: Columns = None,
        tag_names: Sequence[str] | None = None,
        max_length: int | None = None,
        tokenizer: str | Sequence[str | None] | None = None,
        tokenizer_revision: str | None = None,
        **options: Any,
    ) -> None:
        options |= {"path": path, "validation_path": validation_path, "test_path": test_path}
        super().__init__(label_column=label_column, encoding=encoding, max_rows=max_rows, **options)
        self._reader = TextReader(text_column, self._label_column, self._encoding, self._max_rows, tag_names)
        self._max_length = max_length
        places = [tokenizer] if isinstance(tokenizer, str) else tokenizer or []
        self._tokenizer_places = [place for place in places if place]
        self._tokenizer_revision = tokenizer_revision
        # Otherwise the vocabulary is that of the training rows.
        self.can_cross_validate = bool(self._tokenizer_places)
        # The sample's faults are not the user's to mend.
        self.warns_of_conflicts = bool(self._paths)

    def read(self) -> dict[str, Source]:
        return self._read_files() if self._paths else self._read_sample()

    def _read_files(self) -> dict[str, Source]:
        settled = read_and_settle(self._read_each_file, self._task_class, self._style)
        first, *others = settled.files.values()
        self._layout = first.layout
        self._encoder_class, self._text_columns, self._left_out = first.encoder, first.text_columns, first.left_out
        if self._reader.text_column is None:
            together = ",".join([*first.left_out[:1], *first.text_columns])
            warn_of_text_left_out(
                first, f"To read it too: 'data.text_column=[{together}]'. To do without: name the text column."
            )
        sources = self._sources_of(settled)
        for split, source in sources.items():
            texts = (text for part, file in settled.files.items() if split_of(part) == split for text in file.texts)
            sources[split] = _with_keys(source, texts)
        for file in others:
            first.texts.extend(file.texts)
        self.texts = first.texts
        return sources

    def _read_each_file(self, task: type[Task] | None, style: LabelStyle) -> dict[str, TextFile]:
        by_time = self._times_wanted(by_default=False)
        reader = replace(self._reader, style=style, by_time=by_time, time_column=self._time_column)
        files = {"train": (first := reader.read(self._paths["train"], task))}
        for part, path in list(self._paths.items())[1:]:
            files[part] = reader.read(path, first.task, like=first, adds_to_it=split_of(part) == "train")
        return files

    def _read_sample(self) -> dict[str, Source]:
        for key, column in (("text_column", "review"), ("label_column", "score")):
            if (named := getattr(self._reader, key)) is not None and str(named).casefold() != column:
                raise ConfigError(f"data.{key}={named} names a column of your file, but data.path=FILE is missing.")
        if self._task_class and not issubclass(self._task_class, DEFAULT_TASK):
            raise ConfigError(f"The sample has classes, so data.task={self._task_class.name} needs data.path=FILE.")
        self._encoder_class, self._text_columns, self._left_out = TextEncoder, ["review"], []
        self._layout = None
        sources = {}
        self.texts = Strings()
        for split in ("train", "test"):
            columns = sample_columns(f"fine_foods_{split}")
            texts, labels = columns["review"][: self._max_rows], columns["score"][: self._max_rows]
            sources[split] = _with_keys(
                Source("the Amazon fine-food reviews", labels, "score", hashes=text_hashes(texts)), texts
            )
            self.texts.extend(texts)
        return sources

    def _exact_keys(self, rows: np.ndarray) -> np.ndarray:
        return exact_text_hashes(self.texts[row] for row in rows)

    def encode(self) -> None:
        kind, pattern = self._encoder_class, self._word_pattern()
        if self._tokenizer_places:
            self.tokenizer = find_tokenizer(self._tokenizer_places, self._tokenizer_revision, for_words=self.per_token)
            some = capped(self.splits["train"], _TEXTS_TO_JUDGE_LANGUAGE)
            self._foreign = warn_of_foreign_texts(
                self.tokenizer, self._tokenizer_places[0], [*map(self.describe, some)]
            )
        else:
            texts = (self.describe(row) for row in self.splits["train"])
            self.tokenizer = word_tokenizer(map(partial(spaced, cut=cutter(pattern)), texts) if pattern else texts)
        # A tagger has windows of its own.
        reads_on = self._max_length is None and not (self.per_token or old_run())
        self.max_length = self._choose_max_length(reads_on)
        own: dict[str, Any] = {"word_pattern": pattern} if pattern else {"with_segments": kind.is_pair}
        self.row_encoder = kind(self.tokenizer, self.max_length, self._text_columns, **own)
        self.row_encoder.layout = self._layout
        self.row_encoder.window_length = min(_WINDOW_LENGTH, self.max_length) if reads_on else None
        rows, self.row_targets = self.row_encoder.as_scored(self.texts, self.row_targets)
        self.row_layout = self._tokens = self.row_encoder.encode(rows)
        self.lengths = self._tokens.lengths
        if self._tokens.truncated > _TRUNCATED_SHARE_TO_WARN * len(self.texts):
            warnings.warn(
                f"{self._tokens.truncated:,} of {len(self.texts):,} texts are truncated to {self.max_length} tokens, "
                "so the model never sees their ends. A new run with data.max_length=null reads them whole.",
                FineTuneWarning,
                stacklevel=2,
            )

    def _word_pattern(self) -> str | None:
        if not self.per_token or old_run():
            return None
        some = capped(self.splits["train"], _SENTENCES_TO_SETTLE_WORDS)
        return find_pattern(map(self.describe, some))

    @property
    def per_token(self) -> bool:
        """Whether the model must answer at each token."""
        return self._encoder_class is WordsEncoder

    def drop_segments(self) -> None:
        """For a model that takes no `token_type_ids`. It tells the texts of a pair apart by the token between them."""
        self.row_encoder.with_segments = False
        self._tokens.segments = None

    def _choose_max_length(self, reads_on: bool) -> int:
        longest = self.tokenizer.longest
        shortest = self._encoder_class.shortest_length(self.tokenizer)
        if self._max_length is None:
            most = _LONGEST_READ_AT_ONCE if reads_on and not self.tokenizer.assumed else _WINDOW_LENGTH
            length = self.tokenizer.trained_length or min(most, longest or _WINDOW_LENGTH)
            if shortest > min(length, _WINDOW_LENGTH):
                raise ConfigError("The tokenizer's marks and prompt leave no room for a text. Set data.max_length.")
            return length
        if self._max_length < shortest or (longest and self._max_length > longest):
            allowed = f"from {shortest} to {longest}" if longest else f"at least {shortest}"
            raise ConfigError(f"data.max_length is {self._max_length}, but for this model it must be {allowed}.")
        return self._max_length

    def inputs(self, rows: np.ndarray) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.from_numpy, self._tokens.inputs(rows)))

    def _inputs_in_few_shapes(self, rows: np.ndarray) -> tuple[torch.Tensor, ...]:
        if self.is_scored_unpadded:
            return self.inputs(rows)
        longest = int(self._tokens.lengths[rows].max())
        width = longest + -longest % _WIDTH_STEP
        if self.plan.lengths is None:  # The model skips padding, so a wide batch costs next to nothing.
            width = 2 ** (width - 1).bit_length()
        return tuple(map(torch.from_numpy, self._tokens.inputs(rows, min(width, self.max_length))))

    def _evaluation_loader(self, rows: np.ndarray) -> EvaluationLoader:
        loader = super()._evaluation_loader(rows)
        if self.is_scored_unpadded:
            loader.batch_size = loader.trainer.world_size  # Each process gets one row at a time.
        return loader

    def steps_that_suffice(self) -> int:
        return max(super().steps_that_suffice(), _ENOUGH_STEPS_FOR_PAIRS if self.row_encoder.is_pair else 0)

    def linear_baseline_maker(self) -> tuple[str, Callable[[Rows], Baseline]] | None:
        if not self.learning_task.has_linear_models():
            return None
        if self.per_token:
            return "word_features", partial(word_baseline, words_of=lambda row: self._tokens.understood(row).words)
        return "tfidf", partial(tfidf_baseline, texts=self.texts, is_pair=self.row_encoder.is_pair)

    def describe(self, row: int) -> str:
        return self._encoder_class.shown(self.texts[row])

    def row_cells(self, row: int) -> dict[str, str]:
        *first, last = (f"column_{name}" if name.isdecimal() else name for name in self._text_columns)
        if not first:
            return {last: self.describe(row)}
        return dict(zip((" + ".join(first), last), self.texts[row].split(SEPARATOR), strict=True))

    def raw_row(self, row: int) -> Any:
        return self.row_encoder.raw(self.texts[row])

    def advice_on_inputs(self) -> list[str]:
        return [f"Another language's encoder: {self._foreign}"] if self._foreign else []

    def how_to_read(self, columns: Sequence[str]) -> str:
        return f": 'data.text_column=[{','.join([*columns, *self._text_columns])}]'"

    def facts(self) -> dict[str, Any]:
        windows = self._tokens.windows
        return {
            "text_column": self.row_encoder.column_names,
            "text_columns_left_out": self._left_out,
            "rows_truncated": self._tokens.truncated,
            "rows_in_windows": int((windows.counts > 1).sum()) if windows else 0,
            "max_length": self.max_length,
        }


def _with_keys(source: Source, texts: Iterable[str]) -> Source:
    return replace(source, keys=exact_text_hashes(texts) if old_run() else source.hashes)
