"""The features of texts that the linear baselines learn from."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lightning_finetune.data.baselines import MOST_ROWS, Baseline, Rows, capped, linear_baseline
from lightning_finetune.data.text.encoder import SEPARATOR

# More would make a baseline take longer than it is worth.
_MOST_SENTENCES = 10_000
_MOST_CHARACTERS = 20_000_000


def tfidf_baseline(rows: Rows, texts: Sequence[str], is_pair: bool) -> Baseline:
    """On words and pairs of words. Of a pair of texts it also sees what they share, and how much."""
    from scipy import sparse
    from sklearn.feature_extraction.text import TfidfVectorizer

    def sides(some: np.ndarray) -> list[Sequence[str]]:
        return list(zip(*(texts[row].split(SEPARATOR) if is_pair else [texts[row]] for row in some), strict=True))

    # Any other visible sign counts as a word too, so that no text is empty.
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+|\S", max_features=20_000)
    mean_length = np.mean([len(texts[row]) for row in capped(rows.splits["train"], 1000)])
    most = min(MOST_ROWS, math.ceil(_MOST_CHARACTERS / mean_length))
    train = capped(rows.splits["train"], most)
    fitted = vectorizer.fit_transform(text for side in sides(train) for text in side)
    order = train.argsort()

    def features(some: np.ndarray) -> Any:
        if np.isin(some, train).all():  # Splitting the texts into words again would take as long as the fits.
            places = order[np.searchsorted(train, some, sorter=order)]
            matrices = [fitted[start + places] for start in range(0, fitted.shape[0], len(train))]
        else:
            matrices = [vectorizer.transform(side) for side in sides(some)]
        if not is_pair:
            return matrices[0]
        shared = matrices[0].multiply(matrices[1])
        return sparse.hstack([*matrices, abs(matrices[0] - matrices[1]), shared.sum(axis=1)], format="csr")

    settings = [{"C": c, "class_weight": weight} for c in (1, 10) for weight in (None, "balanced")]
    return linear_baseline(rows, features, settings, most)


def word_baseline(rows: Rows, words_of: Callable[[int], list[str]]) -> Baseline:
    """Tags each word by its spelling and its neighbours."""
    from sklearn.feature_extraction import FeatureHasher

    hasher = FeatureHasher(2**15, input_type="string", alternate_sign=False)

    def features(some: np.ndarray) -> tuple[Any, list[int]]:
        words = list(map(words_of, some))
        return hasher.transform(traits for each in words for traits in _word_traits(each)), list(map(len, words))

    return linear_baseline(rows, features, [{"C": 10}], _MOST_SENTENCES)


def _word_traits(words: list[str]) -> Iterator[list[str]]:
    lower = ["", *map(str.lower, words), ""]
    shapes = ["", *map(_shape, words), ""]
    for at in range(1, len(words) + 1):
        near = [f"{step} {trait[at + step]}" for step in (-1, 0, 1) for trait in (lower, shapes)]
        yield [*near, f"start {lower[at][:3]}", f"end {lower[at][-3:]}"]


def _shape(word: str) -> str:
    kinds = ("A" if sign.isupper() else "a" if sign.isalpha() else "0" if sign.isdigit() else sign for sign in word)
    return "shape " + re.sub(r"(.)\1+", r"\1", "".join(kinds))
