"""Texts whose words each get an answer. One that is too long for the model goes through it in overlapping windows."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_finetune.data.encoder import Batch
from lightning_finetune.data.layouts import Layout
from lightning_finetune.data.strings import Strings
from lightning_finetune.data.text.columns import trained_words
from lightning_finetune.data.text.encoder import (
    COLUMN_OPTION,
    SEPARATOR,
    TextEncoder,
    TextTokenizer,
    TokenRows,
    Tokens,
    in_chunks,
    truncated,
)
from lightning_finetune.data.text.word_patterns import UNSPACED, Cutter, cutter, spaced
from lightning_finetune.errors import ConfigError
from lightning_finetune.model_folder import COPY_AGAIN
from lightning_finetune.reading.cells import to_cell
from lightning_finetune.reading.rows import Table
from lightning_finetune.reading.sentences import as_sentences, as_untagged_sentences, listed_words
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.base import ragged
from lightning_finetune.tasks.tagging import IGNORED, continuing

# To most tokenizers "@ann" and "@ ann" are the same, so a handle's tag is learned at its "@" alone.
_HANDLE = re.compile(r"@[^\W_]+")
_NO_WORD = -1


class Sentence(NamedTuple):
    """A text, and the characters at which each of its words starts and ends."""

    text: str
    starts: np.ndarray
    ends: np.ndarray

    @property
    def words(self) -> list[str]:
        return [self.text[start:end] for start, end in zip(self.starts.tolist(), self.ends.tolist(), strict=True)]


class _Window(NamedTuple):
    """The characters of a text that the model sees at once, and those among them that it answers for."""

    start: int
    end: int
    own_start: int
    own_end: int


@dataclass
class WordsEncoder(TextEncoder):
    """A parsed row is raw text, or words that each end in the separator."""

    # How a text is cut into words. A tagger of the release c256e4d has none, and goes by its tokens.
    word_pattern: str | None = None

    name = "words"
    unit = "word"

    def __post_init__(self) -> None:
        self._cut = None if self.word_pattern is None else cutter(self.word_pattern)

    @classmethod
    def open(cls, folder: Path, config: Mapping[str, Any]) -> "WordsEncoder":
        encoder: Any = super().open(folder, config)
        try:
            return replace(encoder, word_pattern=config.get("word_pattern"))
        except Exception as error:  # The library raises a bare Exception.
            raise ConfigError(
                f"word_pattern in '{folder / 'config.json'}' is damaged: {error}\n{COPY_AGAIN}"
            ) from error

    def _more_config(self) -> dict[str, Any]:
        return {} if self.word_pattern is None else {"word_pattern": self.word_pattern}

    def _translator(self, task: Task) -> dict[str, str]:
        return {"translatorFactory": "TokenClassificationTranslatorFactory"}

    def _rows_of(self, table: Table) -> Table:
        return as_sentences(table) or as_untagged_sentences(table) or table

    def _places_in(self, table: Table, layout: Layout) -> list[int]:
        return trained_words(layout, table, COLUMN_OPTION)

    def cells(self, row: Any) -> list[str]:
        if isinstance(row, list | tuple) and all(isinstance(word, str) for word in row):
            return [json.dumps(list(row)) if row else ""]
        return super().cells(row)

    @staticmethod
    def parse(cells: Sequence[str]) -> str:
        if not cells[0].strip():
            raise ValueError("the text is blank")
        words = listed_words(cells[0])
        # White space at the ends stays, since the answers count characters.
        return to_cell(cells[0]).replace(SEPARATOR, " ") if words is None else WordsEncoder.joined(words)

    @staticmethod
    def joined(words: Sequence[str]) -> str:
        return to_cell("".join(word.replace(SEPARATOR, " ") + SEPARATOR for word in words))

    @staticmethod
    def shown(row: str) -> str:
        return row.removesuffix(SEPARATOR).replace(SEPARATOR, " ")

    def raw(self, row: str) -> str | list[str]:
        """The sentence as it is written: with no spaces where it needs none."""
        text = self.shown(row)
        if self._cut is None:
            return row.split(SEPARATOR)[:-1]
        words = _cut_words(text, self._cut).words
        if _cut_words("".join(words), self._cut).words == words:
            text = "".join(words)
        # Such a text would be taken for a list.
        return text if listed_words(text) is None else words

    def as_scored(self, rows: Sequence[str], targets: np.ndarray) -> tuple[Sequence[str], np.ndarray]:
        """Sentences with a tag for each given word become texts, with a tag for each word that is found in them."""
        if self._cut is None:
            return rows, targets
        texts, tags_of_texts = Strings(), []
        for row, tags in zip(rows, targets, strict=True):
            given = _given_words(row.split(SEPARATOR)[:-1])
            places = np.searchsorted(given.starts, _cut_words(given.text, self._cut).starts, side="right") - 1
            goes_on = np.diff(places, prepend=_NO_WORD) == 0
            texts.append(given.text)
            tags_of_texts.append(np.where(goes_on, continuing(tags[places]), tags[places]))
        return texts, ragged(tags_of_texts)

    def encode(self, rows: Sequence[str]) -> "WordRows":
        return WordRows(rows, self.tokenizer, self.max_length, self._cut)


@dataclass
class _Alignment:
    """For each token of a window, the word that it answers for, and whether it is that word's first token."""

    words: np.ndarray
    is_first: np.ndarray


class WordRows(TokenRows):
    """An example is a window. A word's answer is that of its first token, in the window where it is most central."""

    def __init__(self, rows: Sequence[str], tokenizer: TextTokenizer, max_length: int, cut: Cutter | None) -> None:
        self._sentences: list[Sentence] = []
        self._alignments: list[_Alignment] = []
        windows_per_row: list[int] = []
        super().__init__(self._tokenized(rows, tokenizer, max_length, cut, windows_per_row), tokenizer.pad_token_id)
        self.truncated = 0
        self._windows_per_row = np.array(windows_per_row)
        self._row_of_example = np.repeat(np.arange(len(rows)), windows_per_row)

    def _tokenized(
        self, rows: Sequence[str], tokenizer: TextTokenizer, max_length: int, cut: Cutter | None, counts: list[int]
    ) -> Iterator[Tokens]:
        """`counts` gets the number of windows of each row."""
        backend = tokenizer.backend
        room = max_length - backend.num_special_tokens_to_add(False)
        for chunk in in_chunks(rows):
            forms = [_forms(row, cut) for row in chunk]
            texts = [row if both is None else both[1].text for row, both in zip(chunk, forms, strict=True)]
            for text, both, whole in zip(texts, forms, backend.encode_batch(texts), strict=True):
                spans = [span for span, part in zip(whole.offsets, whole.sequence_ids, strict=True) if part is not None]
                written, seen = both or (_words_of_tokens(text, spans),) * 2
                windows = _windows(spans, room, len(text))
                self._sentences.append(written)
                counts.append(len(windows))
                for window in windows:
                    encoding = whole if len(windows) == 1 else backend.encode(text[window.start : window.end])
                    tokens = truncated(encoding, max_length)
                    self._alignments.append(_align(encoding, window, seen, tokens.kept))
                    yield tokens

    def understood(self, row: int) -> Sentence:
        return self._sentences[row]

    def examples_of(self, rows: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(self._row_of_example, rows))

    def rows_of(self, examples: np.ndarray) -> np.ndarray:
        return self._row_of_example[examples]

    def example_weights(self, row_weights: np.ndarray) -> np.ndarray:
        """So that a step's loss is the mean over its words."""
        words = np.array([each.is_first.sum() for each in self._alignments])
        return row_weights[self._row_of_example] * np.maximum(words, 1)

    def aligned(self, targets: np.ndarray, examples: np.ndarray, inputs: Sequence[Any]) -> np.ndarray:
        result = np.full(inputs[0].shape, IGNORED, dtype=np.int64)
        for line, target, example in zip(result, targets, examples, strict=True):
            alignment = self._alignments[example]
            tokens = np.flatnonzero(alignment.words != _NO_WORD)
            line[tokens] = target[alignment.words[tokens], np.where(alignment.is_first[tokens], 0, 1)]
        return result

    def by_row(self, batches: Sequence[Batch]) -> tuple[np.ndarray, np.ndarray]:
        windows_of_row = defaultdict(list)
        for examples, outputs in batches:
            for example, output in zip(examples, outputs, strict=True):
                windows_of_row[self._row_of_example[example]].append((self._alignments[example], output))
        rows = sorted(row for row, windows in windows_of_row.items() if len(windows) == self._windows_per_row[row])
        return np.array(rows, dtype=np.int64), ragged([self._per_word(row, windows_of_row[row]) for row in rows])

    def _per_word(self, row: int, windows: list[tuple[_Alignment, np.ndarray]]) -> np.ndarray:
        # A word of which the tokenizer makes nothing keeps equal outputs, and so gets the first label.
        per_word = np.zeros((len(self._sentences[row].starts), windows[0][1].shape[-1]))
        for alignment, output in windows:
            tokens = np.flatnonzero(alignment.is_first)
            per_word[alignment.words[tokens]] = output[tokens]
        return per_word


def _forms(row: str, cut: Cutter | None) -> tuple[Sentence, Sentence] | None:
    """A row's words as they are written, and as the model sees them. None where only the tokens tell the words.

    The model gets a space at every cut, so its tokens are those of training however the text is spaced.
    """
    if row.endswith(SEPARATOR):
        words = row.split(SEPARATOR)[:-1]
        seen = words if cut is None else [spaced(word, cut) for word in words]
        return _given_words(words), _given_words(seen)
    if cut is None:
        return None
    written = _cut_words(row, cut)
    return written, _given_words(written.words)


def _given_words(words: Sequence[str]) -> Sentence:
    lengths = np.array([len(word) for word in words], dtype=np.int64)
    ends = np.cumsum(lengths + 1) - 1
    return Sentence(" ".join(words), ends - lengths, ends)


def _cut_words(text: str, cut: Cutter) -> Sentence:
    return Sentence(text, *np.array(cut(text), dtype=np.int64).reshape(-1, 2).T)


def _words_of_tokens(text: str, token_spans: Sequence[tuple[int, int]]) -> Sentence:
    """A word is a run of tokens that meet between two letters or digits, or after the "@" of a handle."""
    starts: list[int] = []
    ends: list[int] = []
    for start, end in token_spans:
        start = end - len(text[start:end].lstrip())
        if start == end:
            continue
        joint = text[ends[-1] - 1 : start + 1].removeprefix("@") if ends else ""
        if ends and (start < ends[-1] or all(map(_can_be_within_word, joint))):
            ends[-1] = max(end, ends[-1])
        else:
            starts.append(start)
            ends.append(end)
        # A tokenizer that strips accents leaves one that is a character of its own out of its token.
        while ends[-1] < len(text) and unicodedata.category(text[ends[-1]]).startswith("M"):
            ends[-1] += 1
    return Sentence(text, np.array(starts, dtype=np.int64), np.array(ends, dtype=np.int64))


def _can_be_within_word(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN" and not UNSPACED.match(character)


def _windows(token_spans: Sequence[tuple[int, int]], room: int, characters: int) -> list[_Window]:
    """Each has a quarter of its tokens on either side as context only."""
    count, margin = len(token_spans), room // 4
    if count <= room:
        return [_Window(0, characters, 0, characters)]
    step = room - 2 * margin
    # A cut comes after a token, since some take the space before them along, and several can share a character.
    cuts = [0, *(end for _, end in token_spans[:-1]), characters]

    def cut(tokens: int) -> int:
        return cuts[min(max(tokens, 0), count)]

    return [_Window(*map(cut, (own - margin, own + step + margin, own, own + step))) for own in range(0, count, step)]


def _align(encoding: Any, window: _Window, sentence: Sentence, kept: list[int] | None) -> _Alignment:
    words, is_first = np.full(len(encoding), _NO_WORD, dtype=np.int32), np.zeros(len(encoding), dtype=bool)
    spans = np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2) + window.start
    # The last word that starts before the token ends.
    candidates = (np.searchsorted(sentence.starts, spans[:, 1]) - 1).tolist()
    previous = _NO_WORD
    for at, (word, part) in enumerate(zip(candidates, encoding.sequence_ids, strict=True)):
        if part is None or word == _NO_WORD or spans[at, 0] >= sentence.ends[word]:
            continue
        handle = word == previous and _HANDLE.match(sentence.text, sentence.starts[word], sentence.ends[word])
        if handle and spans[at, 0] < handle.end():
            continue
        if window.own_start <= sentence.starts[word] < window.own_end:
            words[at], is_first[at] = word, word != previous
        previous = word
    return _Alignment(words, is_first) if kept is None else _Alignment(words[kept], is_first[kept])
