"""The parts from which a task makes its sections of the report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_finetune.markup import Markup, curve, table, tag
from lightning_finetune.tasks import Classification, MultiLabel, Tagging, Task
from lightning_finetune.tasks.multi_label import UNJUDGED
from lightning_finetune.tasks.scores import Tally, share
from lightning_finetune.wording import figure

# The parts of each, by its heading.
Sections = dict[str, list[Markup]]

MOST_MISTAKES = 20
_LONGEST_TEXT = 500
_BANDS = 10
_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


@dataclass(frozen=True)
class Tested:
    """The test rows. The two functions take a row's place among them."""

    targets: np.ndarray
    estimates: np.ndarray
    describe: Callable[[int], str]
    # The row as the task's `answer` takes it.
    understood: Callable[[int], Any]
    training_targets: np.ndarray | None = None
    # Each class's weight in the training loss, where that is known.
    class_weights: Sequence[float] | None = None

    def shown(self, at: int) -> Markup:
        text = self.describe(at)
        return tag("span", text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…", dir="auto", class_="row")


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def per_label(
    heading: str, labels: Sequence[str], tally: Tally, more_columns: Mapping[str, Sequence[str]]
) -> list[Markup]:
    figures = share(tally.right, tally.predicted), share(tally.right, tally.true), tally.f1()
    columns = [labels, *([figure(value) for value in each] for each in figures), *more_columns.values()]
    return [table([heading, "precision", "recall", "F1", *more_columns], zip(*columns, strict=True))]


def counts_by_split(unit: str, tested: Tested, count: Callable[[np.ndarray], np.ndarray]) -> dict[str, list[str]]:
    targets = {"test": tested.targets, "training": tested.training_targets}
    return {f"{split} {unit}": [f"{n:,}" for n in count(each)] for split, each in targets.items() if each is not None}


def mistakes(
    header: Sequence[str], worst_first: np.ndarray, cells_of: Callable[[int], list[Any]], text_columns: int = 3
) -> list[Markup]:
    if len(worst_first) == 0:
        return [tag("p", "The model made no mistake on the test rows.")]
    rows = [cells_of(at) for at in worst_first[:MOST_MISTAKES].tolist()]
    remark = f"{len(rows)} of {len(worst_first):,}. Where the model seems right, the label may be wrong."
    return [table(header, rows, text_columns=text_columns), note(remark)]


def probability_sections(task: Task, tested: Tested) -> Sections:
    targets, estimates = tested.targets, tested.estimates
    if isinstance(task, MultiLabel):
        parts = _reliability("a label", "labels", estimates[targets != UNJUDGED], targets[targets != UNJUDGED])
    elif isinstance(task, Tagging):
        tags, lines = np.concatenate(list(targets)), np.concatenate(list(estimates))
        parts = _reliability("a word's likeliest tag", "words", lines.max(1), lines.argmax(1) == tags)
    elif not isinstance(task, Classification):
        return {}
    elif len(task.labels) == 2:
        parts = _reliability(f"{task.labels[1]!r:.40}", "rows", estimates[:, 1], targets == 1)
    else:
        parts = _reliability("the likeliest class", "rows", estimates.max(1), estimates.argmax(1) == targets)
    sections = {"Probabilities": parts}
    if isinstance(task, Classification):
        parts.append(note(_shift(task.labels, tested.class_weights)))
        if len(task.labels) == 2 and np.ptp(targets):
            sections["Choosing a threshold"] = _thresholds(task, tested)
    return sections


def _reliability(subject: str, unit: str, probabilities: np.ndarray, is_true: np.ndarray) -> list[Markup]:
    bands = np.minimum(probabilities * _BANDS, _BANDS - 1).astype(np.int64)
    filled = np.unique(bands)
    counts = np.bincount(bands)[filled]
    stated, observed = (np.bincount(bands, each)[filled] / counts for each in (probabilities, is_true))
    rows = (
        [f"{band / _BANDS:.1f} to {(band + 1) / _BANDS:.1f}", f"{count:,}", figure(mean), figure(true)]
        for band, count, mean, true in zip(filled, counts, stated, observed, strict=True)
    )
    title = f"Reliability diagram: the probability of {subject}"
    drawing = curve(title, ("probability", "share that is true"), stated, observed, is_reliability=True)
    gap = np.average(np.abs(stated - observed), weights=counts)
    remark = f"On the diagonal, a probability means what it says. The mean gap, or calibration error, is {gap:.3f}."
    return [
        tag("div", drawing, table(["probability", unit, "mean", "share true"], rows), class_="charts"),
        note(remark),
    ]


def _shift(labels: Sequence[str], weights: Sequence[float] | None) -> str:
    if weights is None:
        return "Class weights, if the run used them, raise the probabilities of rare classes above their true rates."
    if min(weights) == max(weights):
        return "Training used no class weights, so nothing shifts these probabilities toward rare classes."
    most, least = labels[int(np.argmax(weights))], labels[int(np.argmin(weights))]
    return (
        f"Training used class weights, which raise the odds of {most!r:.40} against {least!r:.40} up to "
        f"{max(weights) / min(weights):.1f} times. To undo that, divide each probability by its weight, which is under "
        "class_weights in config.json, and scale each row to a sum of 1. Or train with data.class_weights=none."
    )


def _thresholds(task: Classification, tested: Tested) -> list[Markup]:
    auc = task.known_scores()["auc"].measure(tested.targets, tested.estimates)
    sides = (_one_side(label, tested.estimates[:, at], tested.targets == at) for at, label in enumerate(task.labels))
    remark = (
        "Flag the rows whose probability of a class reaches a threshold. Precision is the share of flagged rows that "
        "have the class, and recall the share of its rows that are flagged. A threshold that is chosen on these rows "
        "does a little worse on new ones."
    )
    return [tag("p", f"AUC: {figure(auc)}"), tag("div", *sides, class_="charts"), note(remark)]


def _one_side(label: str, probabilities: np.ndarray, is_true: np.ndarray) -> Markup:
    everyone, members = np.sort(probabilities), np.sort(probabilities[is_true])

    def figures_at(thresholds: np.ndarray) -> tuple[np.ndarray, ...]:
        flagged, right = (len(each) - np.searchsorted(each, thresholds) for each in (everyone, members))
        return flagged, share(right, flagged), right / len(members), 2 * right / (flagged + len(members))

    _, precisions, recalls, _ = figures_at(np.unique(members))
    drawing = curve(f"Precision-recall curve of {label!r:.40}", ("recall", "precision"), recalls, precisions)
    rows = (
        [f"{threshold:.2f}", f"{flagged:,}", *map(figure, scores)]
        for threshold, flagged, *scores in zip(_THRESHOLDS, *figures_at(np.array(_THRESHOLDS)), strict=True)
    )
    return tag("div", drawing, table(["threshold", "flagged", "precision", "recall", "F1"], rows))
