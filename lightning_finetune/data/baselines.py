"""The simple models that a fine-tuned one has to beat. Each is tuned on the validation rows, so it is no straw man."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_finetune.data.table.encoder import Features, TableRows
from lightning_finetune.data.text.encoder import SEPARATOR
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.base import ragged

# From rows to the matrix of their features.
MatrixOfRows = Callable[[np.ndarray], Any]

# More rows would make the baseline take longer than it is worth.
_MOST_ROWS = 100_000
_MOST_SENTENCES = 10_000
_MOST_CHARACTERS = 20_000_000
# Validation rows times labels.
_MOST_ESTIMATES = 10_000_000


class Rows(NamedTuple):
    """What a baseline learns from."""

    task: Task
    targets: np.ndarray
    splits: Mapping[str, np.ndarray]
    has_rows_to_choose_on: bool


class Baseline(NamedTuple):
    """Estimates for the test rows, and the task with the choices that suit them."""

    task: Task
    estimates: np.ndarray


def capped(rows: np.ndarray, most: int = _MOST_ROWS) -> np.ndarray:
    """At most so many rows, evenly spread."""
    return rows[:: -(-len(rows) // most)]


def constant_baseline(rows: Rows) -> Baseline:
    return Baseline(rows.task.with_choices(_constant_choices(rows)), _constant_estimates(rows, rows.splits["test"]))


def stored_constant(rows: Rows) -> dict[str, Any]:
    """What it takes to score the constant baseline on other rows, as JSON values."""
    (estimate,) = _constant_estimates(rows, rows.splits["train"][:1])
    estimate = np.asarray(estimate[0] if rows.task.tags_words else estimate)
    return {"estimate": estimate.tolist(), "choices": _constant_choices(rows)}


def restored_constant(stored: Mapping[str, Any], task: Task, targets: np.ndarray) -> Baseline:
    """The constant baseline of a finished run, for rows with these targets."""
    one = np.array([stored["estimate"]])
    estimates = (
        ragged([one.repeat(len(words), 0) for words in targets]) if task.tags_words else one.repeat(len(targets), 0)
    )
    return Baseline(task.with_choices(stored["choices"]), estimates)


def _constant_estimates(rows: Rows, some: np.ndarray) -> np.ndarray:
    return rows.task.constant_estimates(rows.targets[rows.splits["train"]], rows.targets[some])


def _constant_choices(rows: Rows) -> dict[str, Any]:
    if not rows.has_rows_to_choose_on:
        return {}
    validation = rows.splits["validation"]
    return rows.task.choices(rows.targets[validation], _constant_estimates(rows, validation))


def linear_baseline(rows: Rows, features: MatrixOfRows, settings: Sequence[Any], most: int = _MOST_ROWS) -> Baseline:
    """The task's linear model, with the settings that score best on the validation rows, or else on its own."""
    train = capped(rows.splits["train"], most)
    validation = rows.splits["validation"] if len(rows.splits["validation"]) else train
    validation = capped(validation, min(most, _MOST_ESTIMATES // max(1, len(rows.task.labels))))
    validation_matrix = features(validation)
    main_score = rows.task.scores[rows.task.score_names[0]]
    best, best_value = None, None
    for model in rows.task.linear_models(features(train), rows.targets[train], settings):
        estimates = model(validation_matrix)
        task = rows.task.with_choices(
            rows.task.choices(rows.targets[validation], estimates) if rows.has_rows_to_choose_on else {}
        )
        value = task.scores[task.score_names[0]].measure(rows.targets[validation], estimates)
        if best is None or (value is not None and main_score.is_better(value, best_value)):
            best, best_value = (task, model), value
    assert best is not None
    return Baseline(best[0], best[1](features(rows.splits["test"])))


def tfidf_baseline(rows: Rows, texts: Sequence[str], is_pair: bool) -> Baseline:
    """On words and pairs of words. Of a pair of texts it also sees what they share, and how much."""
    from scipy import sparse
    from sklearn.feature_extraction.text import TfidfVectorizer

    def sides(some: np.ndarray) -> list[Sequence[str]]:
        return list(zip(*(texts[row].split(SEPARATOR) if is_pair else [texts[row]] for row in some), strict=True))

    # Any other visible sign counts as a word too, so that no text is empty.
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+|\S", max_features=20_000)
    mean_length = np.mean([len(texts[row]) for row in capped(rows.splits["train"], 1000)])
    most = min(_MOST_ROWS, math.ceil(_MOST_CHARACTERS / mean_length))
    train = capped(rows.splits["train"], most)
    fitted = vectorizer.fit_transform(text for side in sides(train) for text in side)

    def features(some: np.ndarray) -> Any:
        if np.array_equal(some, train):  # Splitting the texts into words again would take as long as the fits.
            matrices = [fitted[start : start + len(train)] for start in range(0, fitted.shape[0], len(train))]
        else:
            matrices = [vectorizer.transform(side) for side in sides(some)]
        if not is_pair:
            return matrices[0]
        shared = matrices[0].multiply(matrices[1])
        return sparse.hstack([*matrices, abs(matrices[0] - matrices[1]), shared.sum(axis=1)], format="csr")

    settings = [{"C": c, "class_weight": weight} for c in (1, 10) for weight in (None, "balanced")]
    return linear_baseline(rows, features, settings, most)


def table_baseline(rows: Rows, table: TableRows, columns: Features) -> Baseline:
    """On the model's own inputs, with the ids one-hot."""
    from sklearn.compose import make_column_transformer
    from sklearn.preprocessing import OneHotEncoder

    one_hot = OneHotEncoder(categories=[np.arange(size) for size in columns.vocabulary_sizes])
    transformer = make_column_transformer((one_hot, slice(len(columns.sparse))), remainder="passthrough")
    settings = [{"C": c} for c in (0.03, 0.1, 0.3, 1)]
    return linear_baseline(rows, lambda some: transformer.fit_transform(np.hstack(table.inputs(some))), settings)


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
