"""The parts of a classifier's report. `answered` holds the class that each row got."""

import math
from collections.abc import Sequence

import numpy as np

from lightning_finetune.markup import Markup, curve, table, tag
from lightning_finetune.tasks.scores import share
from lightning_finetune.tasks.sections import Tested, note
from lightning_finetune.wording import figure

_MOST_PAIRS = 10
_MOST_CLASSES_IN_MATRIX, _MOST_NAMED_COLUMNS = 25, 5
_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


def confused_pairs(labels: Sequence[str], tested: Tested, answered: np.ndarray) -> list[Markup]:
    targets, wrong = tested.targets, np.flatnonzero(answered != tested.targets)
    if len(labels) == 2 or len(wrong) == 0:  # The matrix says it all.
        return []
    _, first, counts = np.unique(targets[wrong] * len(labels) + answered[wrong], return_index=True, return_counts=True)
    sizes = np.bincount(targets)[targets[wrong[first]]]
    order = np.lexsort((sizes, -counts))[:_MOST_PAIRS]
    rows = (
        [labels[targets[at]], labels[answered[at]], f"{count:,}\xa0of\xa0{size:,}", tested.shown(at)]
        for at, count, size in zip(wrong[first[order]].tolist(), counts[order], sizes[order], strict=True)
    )
    remark = (
        f"These hold {counts[order].sum():,} of the {len(wrong):,} mistakes. Where people would confuse two classes "
        "too, merge them or label them by a clearer rule."
    )
    return [table(["label", "predicted", "rows", "for example"], rows, text_columns=4), note(remark)]


def confusion_matrix(labels: Sequence[str], targets: np.ndarray, answered: np.ndarray) -> list[Markup]:
    shown = _most_confused(len(labels), targets, answered)
    is_numbered, is_whole = len(shown) > _MOST_NAMED_COLUMNS, len(shown) == len(labels)

    def row(at: int) -> list[Markup]:
        counts = np.bincount(answered[targets == shown[at]], minlength=len(labels))
        cells = [*counts[shown], *([] if is_whole else [counts.sum() - counts[shown].sum()])]
        name = labels[shown[at]]
        title = tag("span", f"{at + 1}. " * is_numbered + name, class_="name", title=name)
        return [title, *(cell(count, counts.sum(), column == at) for column, count in enumerate(cells))]

    def cell(count: int, total: int, is_right: bool) -> Markup:
        if is_numbered and not count:
            return tag("span")
        # The root keeps a few mistakes in sight.
        style = f"--share: {math.sqrt(count / max(1, total)):.2f}"
        return tag("span", f"{count:,}", class_="right" if is_right else "wrong", style=style)

    header = [tag("span", at + 1 if is_numbered else labels[each], title=labels[each]) for at, each in enumerate(shown)]
    remark = "A row is the true class, a column the predicted one."
    if not is_whole:
        remark += f" Of {len(labels):,} classes, these {len(shown)} are confused most."
    grid = table(["", *header, *([] if is_whole else ["other"])], map(row, range(len(shown))))
    return [
        tag("div", grid, class_="matrix" + " compact" * is_numbered),
        note(f"{remark} {_accuracy(targets, answered)}"),
    ]


def _most_confused(classes: int, targets: np.ndarray, answered: np.ndarray) -> np.ndarray:
    """All if they fit, and else those of the commonest confusions."""
    if classes <= _MOST_CLASSES_IN_MATRIX:
        return np.arange(classes)
    pairs, counts = np.unique(np.stack([targets, answered], 1)[targets != answered], axis=0, return_counts=True)
    largest = np.argsort(-np.bincount(targets, minlength=classes), kind="stable")
    in_order = dict.fromkeys([*pairs[np.argsort(-counts, kind="stable")].flat, *largest])
    return np.array(list(in_order)[:_MOST_CLASSES_IN_MATRIX])


def _accuracy(targets: np.ndarray, answered: np.ndarray) -> str:
    # Agresti and Coull's interval, which stays sensible on few rows.
    count = len(targets) + 4
    centre = (np.sum(answered == targets) + 2) / count
    margin = 1.96 * math.sqrt(centre * (1 - centre) / count)
    return (
        f"On more rows like these, the accuracy would lie between {max(0, centre - margin):.3f} and "
        f"{min(1, centre + margin):.3f} (95% interval)."
    )


def threshold_tables(labels: Sequence[str], tested: Tested, auc: float | None) -> list[Markup]:
    sides = (_one_side(label, tested.estimates[:, at], tested.targets == at) for at, label in enumerate(labels))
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
