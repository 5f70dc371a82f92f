"""How a text or a pair of texts becomes tokens, in training and in prediction alike."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from lightning_finetune.data.encoder import Batch, Encoded, Encoder
from lightning_finetune.data.layouts import Layout
from lightning_finetune.data.text.columns import trained_texts
from lightning_finetune.data.windows import Windows
from lightning_finetune.errors import ConfigError, FineTuneWarning
from lightning_finetune.extras import import_extra
from lightning_finetune.model_folder import COPY_AGAIN
from lightning_finetune.own_files import write_text
from lightning_finetune.reading.cells import to_cell
from lightning_finetune.reading.columns import Columns, as_list, find_columns
from lightning_finetune.reading.rows import Table
from lightning_finetune.tasks import Task
from lightning_finetune.wording import listing

Item = TypeVar("Item")

_ROWS_PER_CHUNK = 2048
# In characters or in tokens.
_LENGTH_OF_CHUNK = 1_000_000
_TOKENS_PER_BATCH = 4096
# Fewer are too little work for two threads, and more no longer fit the cache.
_TOKENS_PER_PADDED_BATCH = 1024
# A call of the model costs about as much as this many more tokens in it.
_TOKENS_WORTH_A_CALL = 32
_USUAL_PAD_TOKENS = ("[PAD]", "<pad>")
# A parsed row is one string, so that millions fit in one buffer. This stands between its parts.
SEPARATOR = "\0"
COLUMN_OPTION = "--text-column"
_DJL_TRANSLATORS = "ai.djl.huggingface.translator"
_DJL_ENGINE_OF_FILE = {
    "model.pt": {"engine": "PyTorch", "option.modelName": "model", "option.mapLocation": "true"},
    "model.onnx": {"engine": "OnnxRuntime", "option.modelName": "model"},
}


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
    # What it puts before each text, for an encoder of sentence-transformers that it was loaded from.
    prompt: str = ""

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
    marks, shorter, longer = _places(encoding)
    room = max_length - len(marks)
    shorter = shorter[: room // 2]
    kept = sorted([*marks, *shorter, *longer[: room - len(shorter)]])
    return Tokens([ids[at] for at in kept], [type_ids[at] for at in kept], kept)


def in_windows(encoding: Any, max_length: int, window_length: int) -> list[Tokens]:
    """What fits `max_length` stays whole. All else is parted evenly, and each part has the tokenizer's marks around it.

    The shorter text of a pair is whole in each window if it takes at most half of the room. The clients do the same.
    """
    ids, type_ids = encoding.ids, encoding.type_ids
    if len(ids) <= max_length:
        return [Tokens(ids, type_ids, None)]
    in_each, shorter, longer = _places(encoding)
    room = window_length - len(in_each)
    if len(shorter) <= room // 2:
        in_each, parted, room = in_each + shorter, [longer], room - len(shorter)
    else:
        parted, room = [shorter, longer], room // 2
    count, windows = -(-len(longer) // room), []
    for part in range(count):
        pieces = (text[len(text) * part // count : len(text) * (part + 1) // count] for text in parted)
        places = sorted(chain(in_each, *pieces))
        windows.append(Tokens([ids[at] for at in places], [type_ids[at] for at in places], None))
    return windows


def _places(encoding: Any) -> tuple[list[int], list[int], list[int]]:
    """Those of the marks, of the shorter text, which is empty unless it is a pair, and of the longer one."""
    texts = encoding.sequence_ids
    marks, first, second = ([at for at, text in enumerate(texts) if text == each] for each in (None, 0, 1))
    return (marks, first, second) if len(first) <= len(second) else (marks, second, first)


def load_backend(path: Path, advice: str) -> Any:
    tokenizers = import_extra("tokenizers", "text", "A text model")
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises a bare Exception.
        raise ConfigError(f"{path} is not a tokenizer file: {error}\n{advice}") from error


def in_chunks(items: Iterable[Item], length_of: Callable[[Any], int] = len) -> Iterator[list[Item]]:
    """An encoding is large, so only so many exist at a time, and fewer of long texts."""
    chunk, length = list[Item](), 0
    for item in items:
        chunk.append(item)
        length += length_of(item)
        if len(chunk) == _ROWS_PER_CHUNK or length >= _LENGTH_OF_CHUNK:
            yield chunk
            chunk, length = [], 0
    if chunk:
        yield chunk


class TokenRows(Encoded):
    """Texts or pairs, tokenized once, and padded only when a batch is asked for."""

    lengths: np.ndarray

    def __init__(self, examples: Iterable[Tokens], pad_token_id: int, *, with_segments: bool = False) -> None:
        self._pad_token_id = pad_token_id
        lengths, tokens, segments = [], [], []
        for chunk in in_chunks(examples, lambda each: len(each.ids)):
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
        examples_of_length = defaultdict(list)
        for example in self.examples_of(rows).tolist():
            examples_of_length[int(self.lengths[example])].append(example)
        for length, examples in examples_of_length.items():
            count = -(-len(examples) * length // _TOKENS_PER_BATCH)
            yield from np.array_split(np.array(examples), min(len(examples), count))

    def padded_batches(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """From short to long, small batches are joined where the padding costs less than another call."""
        joined, width = list[int](), 0
        for batch in sorted(self.batches(rows), key=lambda batch: self.lengths[batch[0]]):
            length = int(self.lengths[batch[0]])
            is_full = (len(joined) + len(batch)) * length > _TOKENS_PER_PADDED_BATCH
            if joined and (is_full or len(joined) * (length - width) > _TOKENS_WORTH_A_CALL):
                yield np.array(joined)
                joined = []
            joined, width = joined + batch.tolist(), length
        if joined:
            yield np.array(joined)


class WindowRows(TokenRows):
    """An example is a window, and most rows have one."""

    windows: Windows

    def __init__(self, rows: Iterable[list[Tokens]], window_length: int, pad_token_id: int, **options: bool) -> None:
        counts = []

        def examples() -> Iterator[Tokens]:
            for windows in rows:
                counts.append(len(windows))
                yield from windows

        super().__init__(examples(), pad_token_id, **options)
        self.windows = Windows(np.array(counts), self.lengths, window_length)

    def examples_of(self, rows: np.ndarray) -> np.ndarray:
        return self.windows.of(rows)

    def rows_of(self, examples: np.ndarray) -> np.ndarray:
        return self.windows.rows[examples]

    def by_row(self, batches: Sequence[Batch]) -> tuple[np.ndarray, np.ndarray]:
        return self.windows.pooled(batches)


def _flat(rows: Sequence[Sequence[int]], dtype: type) -> np.ndarray:
    return np.fromiter(chain.from_iterable(rows), dtype=dtype)


@dataclass
class TextEncoder(Encoder):
    tokenizer: TextTokenizer
    max_length: int
    # Their names in the training file.
    columns: list[str]
    # Whether the model tells the two texts of a pair apart by `token_type_ids`.
    with_segments: bool = False
    layout: Layout | None = field(default=None, kw_only=True)
    # A row over `max_length` is read in windows of at most this many tokens. With None it is cut.
    window_length: int | None = field(default=None, kw_only=True)

    name = "text"
    file = "tokenizer.json"
    is_pair: ClassVar[bool] = False

    @classmethod
    def open(cls, folder: Path, config: Mapping[str, Any]) -> "TextEncoder":
        path = folder / cls.file
        if not path.is_file():
            raise ConfigError(f"{folder} has no tokenizer.json. Copy the run's whole model folder.")
        max_length = config.get("max_length")
        if type(max_length) is not int or max_length < 1:
            raise ConfigError(f"max_length in '{folder / 'config.json'}' must be a number of tokens.\n{COPY_AGAIN}")
        tokenizer = TextTokenizer(load_backend(path, COPY_AGAIN), config.get("pad_token_id", 0))
        columns = [str(name) for name in as_list(config.get("text_column", ""))]
        window, lengths = config.get("window_length"), range(cls.shortest_length(tokenizer), max_length + 1)
        if window is not None and (type(window) is not int or window not in lengths):
            raise ConfigError(f"window_length in '{folder / 'config.json'}' must be a number of tokens.\n{COPY_AGAIN}")
        with_segments, layout = bool(config.get("token_type_ids")), Layout.from_config(config)
        return cls(tokenizer, max_length, columns, with_segments, layout=layout, window_length=window)

    @classmethod
    def shortest_length(cls, tokenizer: TextTokenizer) -> int:
        """That of a row with one token of each text."""
        return int(tokenizer.backend.num_special_tokens_to_add(cls.is_pair)) + (2 if cls.is_pair else 1)

    @property
    def column_names(self) -> str | list[str]:
        return self.columns if self.is_pair else self.columns[0]

    def _write_files(self, folder: Path, task: Task) -> dict[str, Any]:
        settings = {"max_length": self.max_length, "pad_token_id": self.tokenizer.pad_token_id}
        write_tokenizer_files(folder, self.tokenizer.backend, translator=self._translator(task), **settings)
        windows = {"window_length": self.window_length} if self.window_length else {}
        return {**settings, **windows, "text_column": self.column_names, **self._more_config()}

    def _more_config(self) -> dict[str, Any]:
        return {}

    def _translator(self, task: Task) -> dict[str, str]:
        """For DJL. Its classifier would squash a single output, which its embedder can be told to pass on."""
        if len(task.labels) == 1 and "problem_type" not in task.config():
            return {"translatorFactory": "TextEmbeddingTranslatorFactory", "pooling": "cls", "normalize": "false"}
        return {"translatorFactory": "TextClassificationTranslatorFactory"}

    def locate(self, table: Table, text_column: Columns) -> tuple[Table, list[int]]:
        named, count = as_list(text_column), len(self.columns)
        if named and len(named) != count:
            advice = f"{count} texts. Give {COLUMN_OPTION} once for each, in order."
            raise ConfigError(f"This model takes {advice if self.is_pair else 'one text, but several are named.'}")
        layout = self.layout or Layout.by_names(self.columns)
        table = self._rows_of(layout.with_header(table))
        places = find_columns(table, named, COLUMN_OPTION) or self._places_in(table, layout)
        at, named = places[0], named or (list(self.columns) if layout.settled(table, layout.inputs) else [])
        if header := table.unconfirmed_header(*named):
            warnings.warn(
                f"{table.path}, line {header.line}: {table.columns[at]!r:.60} is taken for the name of the column, so "
                "it gets no prediction. If it is a text, add a header as the first line. If not, pass it as "
                f"{COLUMN_OPTION}.",
                FineTuneWarning,
                stacklevel=3,
            )
        return table, places

    def _rows_of(self, table: Table) -> Table:
        return table

    def _places_in(self, table: Table, layout: Layout) -> list[int]:
        return trained_texts(layout, table, COLUMN_OPTION)

    def cells(self, row: Any) -> list[str]:
        if not isinstance(row, str):
            raise ValueError(f"this model takes texts, and this is a {type(row).__name__}")
        return [row]

    @staticmethod
    def parse(cells: Sequence[str]) -> str:
        if text := to_cell(cells[0]).strip():
            return text
        raise ValueError("the text is blank")

    @staticmethod
    def shown(row: str) -> str:
        """A parsed row for people to read."""
        return row

    def raw(self, row: str) -> Any:
        """A parsed row as a program would pass it."""
        return row

    def encode(self, rows: Sequence[str]) -> TokenRows:
        encodings, longest, pad_token_id = self._encodings(rows), self.max_length, self.tokenizer.pad_token_id
        if self.window_length is None:
            cut = (truncated(each, longest) for each in encodings)
            return TokenRows(cut, pad_token_id, with_segments=self.with_segments)
        parted = (in_windows(each, longest, self.window_length) for each in encodings)
        return WindowRows(parted, self.window_length, pad_token_id, with_segments=self.with_segments)

    def _encodings(self, rows: Sequence[str]) -> Iterator[Any]:
        for chunk in in_chunks(rows):
            texts = [tuple(row.split(SEPARATOR)) for row in chunk] if self.is_pair else chunk
            yield from self.tokenizer.backend.encode_batch_fast(texts)


class PairEncoder(TextEncoder):
    """The last column is the second text, and those before it are joined into the first."""

    name = "pair"
    is_pair = True

    def _more_config(self) -> dict[str, Any]:
        return {"token_type_ids": self.with_segments}

    def _translator(self, task: Task) -> dict[str, str]:
        return {
            "translatorFactory": "TextClassificationTranslatorFactory",
            "reranking": "true",
            "sigmoid": "false",
            "includeTokenTypes": str(self.with_segments).lower(),
        }

    def cells(self, row: Any) -> list[str]:
        texts = row
        if isinstance(row, Mapping):
            texts = [row[name] for name in self.columns if name in row]
        is_sequence = isinstance(texts, list | tuple) and len(texts) == len(self.columns)
        if not (is_sequence and all(text is None or isinstance(text, str) for text in texts)):
            raise ValueError(f"this model takes the texts {listing(self.columns)}, as a tuple or as a mapping")
        return [text or "" for text in texts]

    @staticmethod
    def parse(cells: Sequence[str]) -> str:
        *first, second = (to_cell(cell).replace(SEPARATOR, " ").strip() for cell in cells)
        if not (any(first) or second):
            raise ValueError("the texts are blank")
        return " ".join(filter(None, first)) + SEPARATOR + second

    @staticmethod
    def shown(row: str) -> str:
        return row.replace(SEPARATOR, " | ")

    def raw(self, row: str) -> tuple[str, ...]:
        return (*[""] * (len(self.columns) - 2), *row.split(SEPARATOR))


def write_tokenizer_files(
    folder: Path, tokenizer: Any, *, max_length: int, pad_token_id: int, translator: Mapping[str, str]
) -> None:
    """Write what a client needs to make the inputs from raw text. `tokenizer` is left as it is.

    `translator` has DJL's `translatorFactory` and its options, which are written where DJL has a file to load.
    """
    pad_token = tokenizer.id_to_token(pad_token_id)
    if pad_token is None:
        raise ValueError(f"The tokenizer has no token with pad_token_id={pad_token_id}.")
    served = type(tokenizer).from_str(tokenizer.to_str())
    served.enable_truncation(max_length, direction=(tokenizer.truncation or {}).get("direction", "right"))
    served.enable_padding(pad_id=pad_token_id, pad_token=pad_token)

    write_text(folder / "tokenizer.json", served.to_str())
    engines = [engine for name, engine in _DJL_ENGINE_OF_FILE.items() if (folder / name).is_file()]
    if not engines:
        return
    properties = {
        **engines[0],
        **translator,
        "translatorFactory": f"{_DJL_TRANSLATORS}.{translator['translatorFactory']}",
        "maxLength": max_length,
        # Without this, DJL cuts texts at 512 tokens whatever maxLength says.
        "modelMaxLength": max_length,
    }
    write_text(folder / "serving.properties", "".join(f"{key}={value}\n" for key, value in properties.items()))
