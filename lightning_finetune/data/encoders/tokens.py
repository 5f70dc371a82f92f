"""A tokenizer, and the tokens of all rows in one flat array."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lightning_finetune.data.encoders.base import Encoded
from lightning_finetune.errors import ConfigError
from lightning_finetune.extras import import_extra

Item = TypeVar("Item")

_ROWS_PER_CHUNK = 2048
_TOKENS_PER_BATCH = 4096
_USUAL_PAD_TOKENS = ("[PAD]", "<pad>")


@dataclass
class TextTokenizer:
    """A `tokenizers.Tokenizer`, and what its model expects.

    The backend neither truncates nor pads, and nothing changes its settings later, so threads can share it.
    """

    backend: Any
    pad_token_id: int
    longest: int | None = None
    trained_length: int | None = None
    # True where the model came with no tokenizer, and this is the usual one.
    assumed: bool = False

    def __post_init__(self) -> None:
        self.backend.no_padding()
        self.backend.no_truncation()

    @property
    def vocabulary_size(self) -> int:
        return int(max(self.backend.get_vocab().values())) + 1

    def marks(self) -> dict[str, int]:
        """The id of each token that stands for no text, with those that are meant for padding first."""
        special = [token.content for token in self.backend.get_added_tokens_decoder().values() if token.special]
        ids = {token: self.backend.token_to_id(token) for token in (*_USUAL_PAD_TOKENS, *sorted(special))}
        return {token: number for token, number in ids.items() if number is not None}


class Tokens(NamedTuple):
    """What the model gets of an encoding. `kept` are their places in it, or None if they are all."""

    ids: list[int]
    type_ids: list[int]
    kept: list[int] | None


def truncated(encoding: Any, max_length: int) -> Tokens:
    """As the tokenizer's own truncation, which also keeps each cut piece of one text with each of the other."""
    ids, type_ids = encoding.ids, encoding.type_ids
    if len(ids) <= max_length:
        return Tokens(ids, type_ids, None)
    texts = encoding.sequence_ids
    marks, first, second = ([at for at, text in enumerate(texts) if text == each] for each in (None, 0, 1))
    shorter, longer = sorted((first, second), key=len)
    room = max_length - len(marks)
    shorter = shorter[: room // 2]
    kept = sorted([*marks, *shorter, *longer[: room - len(shorter)]])
    return Tokens([ids[at] for at in kept], [type_ids[at] for at in kept], kept)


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

    def __init__(self, examples: Iterable[Tokens], pad_token_id: int, *, with_segments: bool = False) -> None:
        self._pad_token_id = pad_token_id
        self.truncated = 0
        lengths, tokens, segments = [], [], []
        for chunk in in_chunks(examples):
            # A tokenizer with no special tokens can make nothing of a text, and a model cannot pool nothing.
            ids = [each.ids or [pad_token_id] for each in chunk]
            lengths.append(np.array([len(row) for row in ids], dtype=np.int64))
            tokens.append(_flat(ids, np.int32))
            if with_segments:
                segments.append(_flat([each.type_ids or [0] for each in chunk], np.int8))
            self.truncated += sum(each.kept is not None for each in chunk)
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
