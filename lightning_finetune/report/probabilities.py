"""Whether probabilities can be taken at their word, and where to draw the line between two classes."""

from collections.abc import Sequence

import numpy as np

from lightning_finetune.report.figures import figure
from lightning_finetune.report.markup import Markup, curve, table, tag
from lightning_finetune.report.sections import Sections, Tested, note
from lightning_finetune.tasks import Classification, MultiLabel, Tagging, Task
from lightning_finetune.tasks.multi_label import UNJUDGED
from lightning_finetune.tasks.scores import share

_BANDS = 10
_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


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
