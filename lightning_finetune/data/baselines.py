"""The simple models that a fine-tuned one has to beat. Each is tuned on the validation rows, so it is no straw man."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_finetune.data.scores import score

# More rows would make the baseline take longer than it is worth.
_MOST_ROWS = 100_000


def capped(rows: np.ndarray) -> np.ndarray:
    """At most so many rows, evenly spread."""
    return rows[:: -(-len(rows) // _MOST_ROWS)]


def tfidf_features(texts: Sequence[str], training_rows: np.ndarray) -> Callable[[np.ndarray], Any]:
    """A function from rows to their TF-IDF matrix, of words and pairs of words."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    # Any other visible sign counts as a word too, so that no text is empty.
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+|\S", max_features=20_000)
    vectorizer.fit(texts[row] for row in training_rows)
    return lambda rows: vectorizer.transform(texts[row] for row in rows)


def logistic_regression(
    features: Callable[[np.ndarray], Any],
    label_ids: np.ndarray,
    splits: Mapping[str, np.ndarray],
    candidates: Sequence[Mapping[str, Any]],
    score_name: str,
) -> np.ndarray:
    """Test probabilities of the logistic regression whose settings score best on the validation rows."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    def probabilities(model: Any, matrix: Any) -> np.ndarray:
        result = np.zeros((matrix.shape[0], label_ids.max() + 1))
        result[:, model.classes_] = model.predict_proba(matrix)
        return result

    # With no validation rows, the settings that fit the training rows best are taken.
    train = capped(splits["train"])
    validation = capped(splits["validation"]) if len(splits["validation"]) else train
    train_matrix, validation_matrix = features(train), features(validation)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        models = [LogisticRegression(max_iter=300, **each).fit(train_matrix, label_ids[train]) for each in candidates]
    best = max(
        models, key=lambda model: score(score_name, label_ids[validation], probabilities(model, validation_matrix)) or 0
    )
    return probabilities(best, features(splits["test"]))
