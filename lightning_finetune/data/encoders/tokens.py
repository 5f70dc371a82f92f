"""A tokenizer, and the tokens of all rows in one flat array."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from lightning_finetune.data.encoders.base import Encoded
from lightning_finetune.errors import ConfigError
from lightning_finetune.extras import import_extra

Item = TypeVar("Item")

_ROWS_PER_CHUNK = 2048
_TOKENS_PER_BATCH = 4096


@dataclass
class TextTokenizer:
    """A `tokenizers.Tokenizer`, and what its model expects."""

    backend: Any
    pad_token_id: int
    longest: int | None = None
    trained_length: int | None = None
    # True where the model came with no tokenizer, and this is the usual one.
    assumed: bool = False

    @property
    def vocabulary_size(self) -> int:
        return int(max(self.backend.get_vocab().values())) + 1

    def cutting_at(self, max_length: int | None) -> Any:
        """The backend, set to truncate there and not to pad."""
        self.backend.no_padding()
        if max_length is None:
            self.backend.no_truncation()
        else:
            self.backend.enable_truncation(max_length)
        return self.backend


def load_backend(path: Path, advice: str) -> Any:
    tokenizers = import_extra("tokenizers", "text", "A text model")
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises a bare Exception.
        raise ConfigError(f"{path} is not a tokenizer file: {error}\n{advice}") from error


def in_chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    """An encoding is large, so only so many exist at a time."""
    rest = iter(items)
    while chunk := list(islice(rest, _ROWS_PER_CHUNK)):
        yield chunk


class TokenRows(Encoded):
    """Texts or pairs, tokenized once, and padded only when a batch is asked for."""

    lengths: np.ndarray

    def __init__(self, encodings: Iterable[Any], pad_token_id: int, *, with_segments: bool = False) -> None:
        self._pad_token_id = pad_token_id
        self.truncated = 0
        lengths, tokens, segments = [], [], []
        for chunk in in_chunks(encodings):
            # A tokenizer with no special tokens can make nothing of a text, and a model cannot pool nothing.
            ids = [encoding.ids or [pad_token_id] for encoding in chunk]
            lengths.append(np.array([len(row) for row in ids], dtype=np.int64))
            tokens.append(_flat(ids, np.int32))
            if with_segments:
                segments.append(_flat([encoding.type_ids or [0] for encoding in chunk], np.int8))
            self.truncated += sum(bool(encoding.overflowing) for encoding in chunk)
        self.lengths, self._tokens = np.concatenate(lengths), np.concatenate(tokens)
        self.segments = np.concatenate(segments) if with_segments else None
        self._starts = np.cumsum(self.lengths) - self.lengths

    def inputs(self, examples: np.ndarray, width: int | None = None) -> tuple[np.ndarray, ...]:
        """`input_ids`, `attention_mask` and maybe `token_type_ids`, by default as wide as the longest example."""
        width = width or int(self.lengths[examples].max())
        mask = np.arange(width) < self.lengths[examples, None]
        inputs = (self.padded(self._tokens, examples, width, self._pad_token_id), mask.astype(np.int64))
        return inputs if self.segments is None else (*inputs, self.padded(self.segments, examples, width, 0))

    def padded(self, per_token: np.ndarray, examples: np.ndarray, width: int, filler: int) -> np.ndarray:
        positions = np.arange(width)
        mask = positions < self.lengths[examples, None]
        result = np.full(mask.shape, filler, dtype=np.int64)
        result[mask] = per_token[(self._starts[examples, None] + positions)[mask]]
        return result

    def batches(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Examples of equal length go together, so no time is spent on padding."""
        examples_of_length = defaultdict(list)
        for example in self.examples_of(rows).tolist():
            examples_of_length[int(self.lengths[example])].append(example)
        for length, examples in examples_of_length.items():
            count = -(-len(examples) * length // _TOKENS_PER_BATCH)
            yield from np.array_split(np.array(examples), min(len(examples), count))


def _flat(rows: Sequence[Sequence[int]], dtype: type) -> np.ndarray:
    return np.fromiter(chain.from_iterable(rows), dtype=dtype)
