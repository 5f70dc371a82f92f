"""Tokenizers, and the tokens of all rows in one flat array."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from lightning_finetune.data.hub import load_pretrained, suggest_encoders, usable_positions
from lightning_finetune.errors import ConfigError, FineTuneWarning
from lightning_finetune.extras import import_extra
from lightning_finetune.model_folder import read_model_config

_ROWS_PER_CHUNK = 2048
_MOST_WORDS = 30_000
# transformers' tokenizers give a number like this where they know no limit.
_NO_LIMIT = 10**9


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


def find_tokenizer(places: Sequence[str], revision: str | None = None) -> TextTokenizer:
    """The tokenizer of the first place that has one: a hub name, a folder, a tokenizer.json, or an archive's folder."""
    for index, place in enumerate(places):
        path = Path(place)
        if path.suffix in (".pt", ".json") and not path.exists():
            raise ConfigError(f"The file {place} does not exist. Check model.name and data.tokenizer.")
        is_archive = path.is_file() and path.suffix != ".json"
        folder = path.parent if path.is_file() else path
        if path.is_file() and not is_archive:
            tokenizer = _from_file(path)
        elif (is_archive or (folder / "serving.properties").is_file()) and (folder / "tokenizer.json").is_file():
            tokenizer = _from_file(folder / "tokenizer.json")
        elif is_archive or (folder / "model.pt").is_file():
            continue
        else:
            tokenizer = _from_pretrained(place, revision)
        if index > 0:
            tokenizer.assumed = True
            warnings.warn(
                f"There is no tokenizer.json beside {places[0]}, so the tokenizer of {place} is used. If the model "
                "was trained with another one, set data.tokenizer to its hub name or its tokenizer.json.",
                FineTuneWarning,
                stacklevel=2,
            )
        return tokenizer
    raise ConfigError(
        f"{places[0]} is a file with no tokenizer.json beside it.\nSet data.tokenizer to a hub name or a "
        "tokenizer.json. For a TorchScript archive, use +experiment=torchscript_reviews."
    )


def _from_file(path: Path) -> TextTokenizer:
    tokenizers = import_extra("tokenizers", "text", "A text model")
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises a bare Exception.
        raise ConfigError(
            f"{path} is not a tokenizer file: {error}\nSet data.tokenizer to a tokenizer.json."
        ) from error
    if (path.parent / "serving.properties").is_file() and (path.parent / "config.json").is_file():
        config = read_model_config(path.parent)
        return TextTokenizer(backend, config.get("pad_token_id", 0), trained_length=config.get("max_length"))
    if backend.padding:
        return TextTokenizer(backend, backend.padding["pad_id"])
    return TextTokenizer(backend, backend.token_to_id("[PAD]") or backend.token_to_id("<pad>") or 0)


def _from_pretrained(name: str, revision: str | None) -> TextTokenizer:
    has_model = not Path(name).is_dir() or (Path(name) / "config.json").is_file()
    config = load_pretrained("AutoConfig", name, revision) if has_model else None
    tokenizer = load_pretrained("AutoTokenizer", name, revision)
    # Given no files, transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ConfigError(
            f"{name} has no tokenizer.json.\nSave the tokenizer there with save_pretrained, or set data.tokenizer."
        )
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(
            f"The tokenizer of {name}, {type(tokenizer).__name__}, runs only in Python, so C++ and Java could not "
            "make this model's inputs.\n"
            + suggest_encoders(
                "Set data.tokenizer to a tokenizer.json that gives the same ids, or model.name to one of"
            )
        )
    longest = (usable_positions(config) if has_model else None) or tokenizer.model_max_length
    return TextTokenizer(
        tokenizer.backend_tokenizer, tokenizer.pad_token_id or 0, longest if longest < _NO_LIMIT else None
    )


def word_tokenizer(texts: Iterable[str]) -> TextTokenizer:
    """A tokenizer of the lower-case words that occur at least twice, for a model that starts from nothing."""
    tokenizers = import_extra("tokenizers", "text", "A text model")
    normalizer = tokenizers.normalizers.BertNormalizer()
    splitter = tokenizers.pre_tokenizers.BertPreTokenizer()
    counts = Counter(word for text in texts for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text)))
    words = ["[PAD]", "[UNK]", "[CLS]", *(word for word, count in counts.most_common(_MOST_WORDS) if count > 1)]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizer, splitter
    # With [CLS] no row is empty, which a packed sequence must not be.
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="[CLS] $A", special_tokens=[("[CLS]", 2)])
    return TextTokenizer(backend, pad_token_id=0)


class TokenRows:
    """Texts tokenized once, and padded only when a batch is asked for."""

    def __init__(self, texts: Sequence[str], tokenizer: TextTokenizer, max_length: int) -> None:
        tokenizer.backend.no_padding()
        tokenizer.backend.enable_truncation(max_length)
        self._pad_token_id = tokenizer.pad_token_id
        self.lengths = np.zeros(len(texts), dtype=np.int64)
        self.truncated = 0
        chunks = []
        for start in range(0, len(texts), _ROWS_PER_CHUNK):
            encodings = tokenizer.backend.encode_batch_fast(list(texts[start : start + _ROWS_PER_CHUNK]))
            # A tokenizer with no special tokens can make nothing of a text, and a model cannot pool nothing.
            ids = [encoding.ids or [self._pad_token_id] for encoding in encodings]
            self.lengths[start : start + len(ids)] = [len(row) for row in ids]
            self.truncated += sum(bool(encoding.overflowing) for encoding in encodings)
            chunks.append(np.fromiter(chain.from_iterable(ids), dtype=np.int32))
        self._tokens = np.concatenate(chunks)
        self._starts = np.cumsum(self.lengths) - self.lengths

    def padded(self, rows: np.ndarray, width: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """`input_ids` and `attention_mask`, by default as wide as the longest of these rows."""
        positions = np.arange(width or self.lengths[rows].max())
        mask = positions < self.lengths[rows, None]
        input_ids = np.full(mask.shape, self._pad_token_id, dtype=np.int64)
        input_ids[mask] = self._tokens[(self._starts[rows, None] + positions)[mask]]
        return input_ids, mask.astype(np.int64)
