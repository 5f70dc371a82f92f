"""Texts whose words each get an answer. One that is too long for the model goes through it in overlapping windows."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_finetune.data.encoders.base import Batch
from lightning_finetune.data.encoders.text import COLUMN_OPTION, SEPARATOR, TextEncoder
from lightning_finetune.data.encoders.tokens import TextTokenizer, TokenRows, in_chunks
from lightning_finetune.data.reading import Table
from lightning_finetune.data.reading.layouts import Layout
from lightning_finetune.data.reading.sentences import as_sentences, as_untagged_sentences, listed_words
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.base import ragged
from lightning_finetune.tasks.tagging import IGNORED

# Thai, Lao, Burmese, Khmer, Chinese and Japanese put no space between words, so there each token is one.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
# To most tokenizers "@ann" and "@ ann" are the same, so a handle's tag is learned at its "@" alone.
_HANDLE = re.compile(r"@[^\W_]+")
_NO_WORD = -1


class Sentence(NamedTuple):
    """A text, and the characters at which each of its words starts and ends."""

    text: str
    starts: np.ndarray
    ends: np.ndarray


class _Window(NamedTuple):
    """The characters of a text that the model sees at once, and those among them that it answers for."""

    start: int
    end: int
    own_start: int
    own_end: int


class WordsEncoder(TextEncoder):
    """A parsed row is raw text, or words that each end in the separator."""

    name = "words"

    def _translator(self, task: Task) -> dict[str, str]:
        return {"translatorFactory": "TokenClassificationTranslatorFactory"}

    def _rows_of(self, table: Table) -> Table:
        return as_sentences(table) or as_untagged_sentences(table) or table

    def _places_in(self, table: Table, layout: Layout) -> list[int]:
        return layout.words(table, COLUMN_OPTION)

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
        return cells[0].replace(SEPARATOR, " ") if words is None else WordsEncoder.joined(words)

    @staticmethod
    def joined(words: Sequence[str]) -> str:
        return "".join(word.replace(SEPARATOR, " ") + SEPARATOR for word in words)

    @staticmethod
    def shown(row: str) -> str:
        return row.removesuffix(SEPARATOR).replace(SEPARATOR, " ")

    def encode(self, rows: Sequence[str]) -> "WordRows":
        return WordRows(rows, self.tokenizer, self.max_length)


@dataclass
class _Alignment:
    """For each token of a window, the word that it answers for, and whether it is that word's first token."""

    words: np.ndarray
    is_first: np.ndarray


class WordRows(TokenRows):
    """An example is a window. A word's answer is that of its first token, in the window where it is most central."""

    def __init__(self, rows: Sequence[str], tokenizer: TextTokenizer, max_length: int) -> None:
        self._sentences: list[Sentence] = []
        self._alignments: list[_Alignment] = []
        windows_per_row: list[int] = []
        super().__init__(self._encodings(rows, tokenizer, max_length, windows_per_row), tokenizer.pad_token_id)
        self.truncated = 0
        self._windows_per_row = np.array(windows_per_row)
        self._row_of_example = np.repeat(np.arange(len(rows)), windows_per_row)

    def _encodings(
        self, rows: Sequence[str], tokenizer: TextTokenizer, max_length: int, windows_per_row: list[int]
    ) -> Iterator[Any]:
        room = max_length - tokenizer.backend.num_special_tokens_to_add(False)
        for chunk in in_chunks(rows):
            texts = [WordsEncoder.shown(row) for row in chunk]
            wholes = tokenizer.cutting_at(None).encode_batch(texts)
            backend = tokenizer.cutting_at(max_length)
            for row, text, whole in zip(chunk, texts, wholes, strict=True):
                spans = [span for span, part in zip(whole.offsets, whole.sequence_ids, strict=True) if part is not None]
                sentence = _given_words(row, text) if row.endswith(SEPARATOR) else _found_words(text, spans)
                windows = _windows(spans, room, len(text))
                self._sentences.append(sentence)
                windows_per_row.append(len(windows))
                for window in windows:
                    encoding = whole if len(windows) == 1 else backend.encode(text[window.start : window.end])
                    self._alignments.append(_align(encoding, window, sentence))
                    yield encoding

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


def _given_words(row: str, text: str) -> Sentence:
    lengths = np.array([len(word) for word in row.split(SEPARATOR)[:-1]])
    ends = np.cumsum(lengths + 1) - 1
    return Sentence(text, ends - lengths, ends)


def _found_words(text: str, token_spans: Sequence[tuple[int, int]]) -> Sentence:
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
    return unicodedata.category(character)[0] in "LMN" and not _UNSPACED.match(character)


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


def _align(encoding: Any, window: _Window, sentence: Sentence) -> _Alignment:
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
    return _Alignment(words, is_first)
