"""The sections for one class per row."""

import math
from typing import Any

import numpy as np

from lightning_finetune.markup import Markup, table, tag
from lightning_finetune.tasks import Classification
from lightning_finetune.tasks.sections import Sections, Tested, counts_by_split, mistakes, note, per_label
from lightning_finetune.wording import figure

_MOST_CLASSES_IN_MATRIX = 25


def classification_sections(task: Classification, tested: Tested) -> Sections:
    counts = counts_by_split("rows", tested, task.counts)
    return {
        "Confusion matrix": [*_confusion_matrix(task, tested), _accuracy_interval(tested)],
        "Per class": per_label("class", task.labels, task.tally(tested.targets, tested.estimates), counts),
        "Mistakes that are furthest off" if task.scale else "Most confident mistakes": _mistakes(task, tested),
    }


def _accuracy_interval(tested: Tested) -> Markup:
    count, right = len(tested.targets), np.sum(tested.estimates.argmax(1) == tested.targets)
    # Agresti and Coull's interval, which stays sensible on few rows.
    centre = (right + 2) / (count + 4)
    margin = 1.96 * math.sqrt(centre * (1 - centre) / (count + 4))
    return note(
        f"On more rows like these, the accuracy would lie between {max(0, centre - margin):.3f} and "
        f"{min(1, centre + margin):.3f} (95% interval)."
    )


def _confusion_matrix(task: Classification, tested: Tested) -> list[Markup]:
    shown = np.sort(np.argsort(-task.counts(tested.targets), kind="stable")[:_MOST_CLASSES_IN_MATRIX])
    predicted = tested.estimates.argmax(1)
    counts = np.array([task.counts(predicted[tested.targets == truth])[shown] for truth in shown])

    def cell(row: int, column: int) -> Markup:
        share = counts[row, column] / max(1, counts[row].sum())
        kind = "right" if row == column else "wrong"
        return tag("span", f"{counts[row, column]:,}", class_=kind, style=f"--share: {share:.2f}")

    names = [task.labels[index] for index in shown]
    rows = ([name, *(cell(row, column) for column in range(len(names)))] for row, name in enumerate(names))
    remark = "A row is the true class, a column the predicted one."
    if len(shown) < len(task.labels):
        remark += f" Only the {len(shown)} largest classes are shown."
    return [tag("div", table(["", *names], rows), class_="matrix"), note(remark)]


def _mistakes(task: Classification, tested: Tested) -> list[Markup]:
    predicted, confidence = tested.estimates.argmax(1), tested.estimates.max(1)
    distances = task.distances(tested.targets, tested.estimates) if task.scale else np.zeros(len(predicted))
    order = np.lexsort((-confidence, -distances))

    def cells(at: int) -> list[Any]:
        return [tested.shown(at), task.labels[tested.targets[at]], task.labels[predicted[at]], figure(confidence[at])]

    return mistakes(["row", "label", "predicted", "confidence"], order[(predicted != tested.targets)[order]], cells)
