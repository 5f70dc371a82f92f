"""What the sections of all tasks are made from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_finetune.report.figures import figure
from lightning_finetune.report.markup import Markup, table, tag
from lightning_finetune.tasks.scores import Tally, share

# The parts of each, by its heading.
Sections = dict[str, list[Markup]]

MOST_MISTAKES = 20
_LONGEST_TEXT = 500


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
