"""The parts from which a task makes its sections of the report, and its share of the model card."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from string import Template
from typing import Any, NamedTuple

import numpy as np

from lightning_finetune.markup import Markup, curve, picture_of, table, tag
from lightning_finetune.tasks.scores import Tally, share
from lightning_finetune.wording import figure

# The parts of each, by its heading.
Sections = dict[str, list[Markup]]

_MOST_MISTAKES, _MOST_CLOSE_CALLS = 20, 5
_MOST_LABELS = 10
_SHARES_TO_ABSTAIN_ON = (0, 0.05, 0.1, 0.2, 0.3, 0.5)
_LONGEST_TEXT = 500
_BANDS = 10
_CODE_FOR_ROWS = """\
from transformers import pipeline

model = pipeline("text-classification", $folder, device="cpu")


def answer(row):
    scores = model([row], truncation=True, top_k=None)[0]
    return $answer


print(answer($row))"""


@dataclass(frozen=True)
class Tested:
    """The test rows. The two functions take a row's place among them."""

    targets: np.ndarray
    estimates: np.ndarray
    describe: Callable[[int], str]
    # The row as the task's `answer` takes it.
    understood: Callable[[int], Any]
    training_targets: np.ndarray | None = None

    def shown(self, at: int) -> Markup:
        text = self.describe(at)
        short = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"
        return tag("span", picture_of(text), short, dir="auto", class_="row")


class Pipeline(NamedTuple):
    """How transformers runs the model of a task, and what the model card says of that."""

    # By this, a pipeline knows whether to apply a softmax, a sigmoid or nothing.
    problem_type: str | None
    # The card's code needs only transformers, and defines `model` and `answer`. This is what `answer` returns.
    answer: str
    code: str = _CODE_FOR_ROWS
    name: str = "text-classification"
    # For sentence-transformers, which would put a sigmoid on any single output, or what the pretrained model named.
    activation: str = "torch.nn.modules.linear.Identity"
    about_labels: str = "The labels: {}."
    limits: Sequence[str] = ()
    # Where the code does more than read the scores: from a task, an estimate and a row to what it must return.
    reference: Callable[[Any, np.ndarray, Any], Any] | None = None

    def card_code(self, folder: str, *, is_pair: bool) -> str:
        row = '{"text": "The first text.", "text_pair": "The second."}' if is_pair else '"A text."'
        return Template(self.code).substitute(
            folder=json.dumps(folder, ensure_ascii=False), answer=self.answer, row=row
        )


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def per_label(
    heading: str, labels: Sequence[str], tally: Tally, more_columns: Mapping[str, Sequence[str]]
) -> list[Markup]:
    """The worst first. Of many, the others are folded away."""
    f1 = tally.f1()
    bars = [tag("span", figure(each), class_="bar", style=f"--share: {np.nan_to_num(each):.2f}") for each in f1]
    shares = ([figure(value) for value in share(tally.right, whole)] for whole in (tally.predicted, tally.true))
    lines = list(zip(labels, bars, *shares, *more_columns.values(), strict=True))
    rows = [lines[at] for at in np.lexsort((-tally.true, f1))]
    header = [heading, "F1", "precision", "recall", *more_columns]
    if len(rows) <= 1.5 * _MOST_LABELS:
        return [table(header, rows)]
    worst, others = rows[:_MOST_LABELS], rows[_MOST_LABELS:]
    return [table(header, worst), tag("details", tag("summary", f"The other {len(others):,}"), table(header, others))]


def counts_by_split(unit: str, tested: Tested, count: Callable[[np.ndarray], np.ndarray]) -> dict[str, list[str]]:
    targets = {"test": tested.targets, "training": tested.training_targets}
    return {f"{split} {unit}": [f"{n:,}" for n in count(each)] for split, each in targets.items() if each is not None}


def mistakes(
    header: Sequence[str],
    worst_first: np.ndarray,
    cells_of: Callable[[int], list[Any]],
    text_columns: int = 3,
    least_sure_first: Sequence[int] = (),
) -> list[Markup]:
    if len(worst_first) == 0:
        closest = list(map(cells_of, least_sure_first[:_MOST_CLOSE_CALLS]))
        shown = [table(header, closest, text_columns=text_columns), note("It was least sure of these.")]
        return [tag("p", "The model made no mistake on the test rows."), *(shown if closest else ())]
    rows = [cells_of(at) for at in worst_first[:_MOST_MISTAKES].tolist()]
    remark = f"{len(rows)} of {len(worst_first):,}. Where the model seems right, the label may be wrong."
    return [table(header, rows, text_columns=text_columns), note(remark)]


def abstaining(measure: str, confidences: np.ndarray, is_right: np.ndarray) -> list[Markup]:
    """What is gained by leaving the least sure rows with no answer."""
    count, order = len(is_right), np.argsort(-confidences, kind="stable")
    accuracies = is_right[order].cumsum() / np.arange(1, count + 1)
    # For each place in that order, the last that is as sure. Such rows are answered together.
    ends = np.searchsorted(-confidences[order], -confidences[order], side="right") - 1
    answered, accuracies = (ends + 1) / count, accuracies[ends]
    places = (count - 1 - int(each * count) for each in _SHARES_TO_ABSTAIN_ON)
    rows = (
        [f"{each:g}", f"{answered[at]:.1%}", figure(accuracies[at])]
        for each, at in zip(_SHARES_TO_ABSTAIN_ON, places, strict=True)
    )
    shown = slice(count // 20, None)  # The first few rows make only noise.
    title, names = f"The {measure} against the share of rows answered", ("share answered", measure)
    drawing = curve(
        title, names, answered[shown], accuracies[shown], lowest=min(0.9, accuracies[shown].min() // 0.1 / 10)
    )
    remark = (
        "With --abstain 0.05, or Predictor(abstain=0.05), a row that is less sure than all but 5% of these gets no "
        "answer. Rows that belong to no label tend to be among them."
    )
    return [tag("div", drawing, table(["abstain", "answered", measure], rows), class_="charts"), note(remark)]


def reliability(subject: str, unit: str, probabilities: np.ndarray, is_true: np.ndarray) -> list[Markup]:
    """Whether probabilities can be taken at their word."""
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
