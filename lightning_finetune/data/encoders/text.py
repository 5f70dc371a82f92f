"""One text for each row, or a pair of texts."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from lightning_finetune.data.encoders.base import Encoder
from lightning_finetune.data.encoders.tokens import TextTokenizer, TokenRows, Tokens, in_chunks, load_backend, truncated
from lightning_finetune.errors import ConfigError, FineTuneWarning
from lightning_finetune.model_folder import COPY_AGAIN, write_model_config, write_tokenizer_files
from lightning_finetune.reading.cells import to_cell
from lightning_finetune.reading.columns import Columns, as_list, find_columns
from lightning_finetune.reading.layouts import Layout
from lightning_finetune.reading.rows import Table
from lightning_finetune.tasks import Task
from lightning_finetune.wording import listing

# A parsed row is one string, so that millions fit in one buffer. This stands between its parts.
SEPARATOR = "\0"
COLUMN_OPTION = "--text-column"


@dataclass
class TextEncoder(Encoder):
    tokenizer: TextTokenizer
    max_length: int
    # Their names in the training file.
    columns: list[str]
    # Whether the model tells the two texts of a pair apart by `token_type_ids`.
    with_segments: bool = False
    # Of the training file. The sample has none, and neither has a model folder of an earlier release.
    layout: Layout | None = field(default=None, kw_only=True)

    name: ClassVar[str] = "text"
    is_pair: ClassVar[bool] = False

    @classmethod
    def open(cls, folder: Path, config: Mapping[str, Any]) -> "TextEncoder":
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise ConfigError(f"{folder} has no tokenizer.json. Copy the run's whole model folder.")
        max_length = config.get("max_length")
        if type(max_length) is not int or max_length < 1:
            raise ConfigError(f"max_length in '{folder / 'config.json'}' must be a number of tokens.\n{COPY_AGAIN}")
        tokenizer = TextTokenizer(load_backend(path, COPY_AGAIN), config.get("pad_token_id", 0))
        columns = [str(name) for name in as_list(config.get("text_column", ""))]
        return cls(
            tokenizer, max_length, columns, bool(config.get("token_type_ids")), layout=Layout.from_config(config)
        )

    @property
    def column_names(self) -> str | list[str]:
        return self.columns if self.is_pair else self.columns[0]

    def save(self, folder: Path, task: Task) -> None:
        settings = {"max_length": self.max_length, "pad_token_id": self.tokenizer.pad_token_id}
        translator = self._translator(task)
        write_tokenizer_files(folder, self.tokenizer.backend, translator=translator, **settings)
        more = {**task.config(), **settings, "text_column": self.column_names, **self._more_config()}
        more |= self.layout.config() if self.layout else {}
        write_model_config(folder, task=task.name, inputs=self.name, labels=task.labels, **more)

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
        return layout.texts(table, COLUMN_OPTION)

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
        return TokenRows(self._tokens(rows), self.tokenizer.pad_token_id, with_segments=self.with_segments)

    def _tokens(self, rows: Sequence[str]) -> Iterator[Tokens]:
        for chunk in in_chunks(rows):
            texts = [tuple(row.split(SEPARATOR)) for row in chunk] if self.is_pair else chunk
            yield from (truncated(each, self.max_length) for each in self.tokenizer.backend.encode_batch_fast(texts))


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
