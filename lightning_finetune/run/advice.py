"""How the model fares against its best baseline, and what would help most. Each advice names its evidence."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lightning_finetune import console
from lightning_finetune.data.baselines import Baseline, Estimates, Rows
from lightning_finetune.data.task import TaskData
from lightning_finetune.own_files import DOUBTFUL_LABELS_FILE
from lightning_finetune.report.figures import baseline_title
from lightning_finetune.report.result import Comparison
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.base import are_finite
from lightning_finetune.tasks.resampling import Lead, lead
from lightning_finetune.wording import figure, listing

# Of the loss of a guess. A column that tells three rows in four of two classes takes away 19%.
_GAIN_OF_A_GOOD_COLUMN, _GAIN_OF_A_USEFUL_COLUMN = 0.15, 0.02
# Of the way from a guess to a perfect score. Among many classes, the loss falls long before any answer is right.
_GAIN_IN_THE_SCORE = 0.1
# Columns times labels.
_MOST_FITS = 1500
_FEWEST_COLUMNS_TRIED = 5
_FEWEST_ROWS_TO_TRY, _MOST_ROWS_TO_FIT_AGAIN = 40, 20_000
_NEARLY_PERFECT = 0.99
_STRONG_DOUBT, _SHARE_OF_STRONG_DOUBTS, _FEWEST_STRONG_DOUBTS = 0.9, 0.02, 5
_SURE = 0.7
_ROWS_TO_TELL_MODELS_APART = 200


@dataclass(frozen=True)
class Evidence:
    data: TaskData
    scored: Estimates
    # For as many rows as have them, from models that have not trained on the row.
    unseen: Estimates
    # On the scored rows.
    baselines: Mapping[str, Baseline]
    # For some of them, the call that fits it to other rows.
    refits: Mapping[str, Callable[[Rows], Baseline]]

    @property
    def model(self) -> Baseline:
        return Baseline(self.task, self.scored.values)

    @property
    def task(self) -> Task:
        return self.data.learning_task

    @property
    def targets(self) -> np.ndarray:
        return self.data.row_targets[self.scored.rows]

    def headline(self, baseline: Baseline) -> float | None:
        return baseline.task.score(self.targets, baseline.estimates)[self.task.score_names[0]]

    def best_of(self, names: list[str]) -> str | None:
        sign = 1 if self.task.scores[self.task.score_names[0]].higher_is_better else -1
        values = {name: value for name in names if (value := self.headline(self.baselines[name])) is not None}
        return max(values, key=lambda name: sign * values[name], default=None)

    def lead(self, first: Baseline, second: Baseline) -> Lead | None:
        return lead(self.targets, (first.task, first.estimates), (second.task, second.estimates))


def against_the_best_baseline(evidence: Evidence) -> Comparison | None:
    if (name := evidence.best_of(list(evidence.baselines))) is None:
        return None
    scored = evidence.scored
    if not are_finite(scored.values):
        return Comparison("loses", name, len(scored.rows), None, None)
    if (found := evidence.lead(evidence.model, evidence.baselines[name])) is None:
        return None
    margin = found.margin if math.isfinite(found.margin) else None
    return Comparison(found.outcome, name, len(scored.rows), found.value, margin)


def what_would_help(evidence: Evidence, verdict: Comparison | None, *, has_diverged: bool) -> list[str]:
    """What the model cannot see comes first, since neither labels nor training make up for that."""
    if has_diverged:
        return ["A lower optimizer.lr, first a tenth: this training broke down."]
    data, advice = evidence.data, list[str]()
    questions: list[Callable[[], list[str]]] = [data.advice_on_inputs]
    if verdict:
        questions += [
            lambda: _on_unused_columns(data),
            lambda: _on_training(evidence, verdict),
            lambda: _on_wrong_labels(data, evidence.unseen),
            lambda: _on_more_labels(evidence, verdict),
        ]
    for ask in questions:
        with console.warning_if_it_fails("The verdict lacks some advice"):
            advice += ask()
    return advice


def _on_training(evidence: Evidence, verdict: Comparison) -> list[str]:
    if verdict.outcome == "beats":
        return []
    task, guess = evidence.task, evidence.baselines.get(evidence.task.constant_baseline)
    if guess and len(evidence.baselines) > 1:
        # By the loss, since in a mean over classes even answers at random beat a constant one.
        models = [evidence.model, *(each for each in evidence.baselines.values() if each is not guess)]
        if not any(_has_lower_loss(task, evidence.targets, each.estimates, guess.estimates) for each in models):
            return ["Other inputs, or far more rows: no model here surely beats a guess. Check the columns too."]
    if verdict.outcome == "ties":
        return []
    return [
        "Other training: a simpler model does better on the same rows. Train longer (trainer.max_epochs), or try "
        "another optimizer.lr or another model."
    ]


def _has_lower_loss(task: Task, targets: np.ndarray, estimates: np.ndarray, than: np.ndarray) -> bool:
    by_loss = replace(task, score_names=("loss",))
    found = lead(targets, (by_loss, estimates), (by_loss, than))
    return found is not None and found.outcome == "beats"


def _on_wrong_labels(data: TaskData, unseen: Estimates) -> list[str]:
    task = data.learning_task
    # Where equal rows may well end differently, as clicks do, an unlikely label is no wrong one.
    if not data.warns_of_conflicts or (doubts := task.doubts(data.row_targets[unseen.rows], unseen.values)) is None:
        return []
    rows, values = (each[doubts >= _STRONG_DOUBT] for each in unseen)
    # Among many classes, any label of a hard row is unlikely. So the model must also be sure of another.
    count = int(np.sum(~(task.confidences(values, lambda at: data.row_layout.understood(int(rows[at]))) < _SURE)))
    if count < max(_FEWEST_STRONG_DOUBTS, _SHARE_OF_STRONG_DOUBTS * len(doubts)):
        return []
    return [
        f"Checking labels: for {count:,} of {len(doubts):,} rows, a model that has not seen the row finds its label "
        f"very unlikely. See {DOUBTFUL_LABELS_FILE}."
    ]


def _on_more_labels(evidence: Evidence, verdict: Comparison) -> list[str]:
    """Training again would cost as much as the run, so a baseline shows whether the score still rises with the rows."""
    data, name = evidence.data, evidence.best_of([name for name in evidence.refits if name in evidence.baselines])
    score, rows = evidence.headline(evidence.model), data.rows_for_baselines()
    if evidence.task.scores[evidence.task.score_names[0]].higher_is_better and (score or 0) >= _NEARLY_PERFECT:
        return []
    if name and _FEWEST_ROWS_TO_TRY <= len(train := rows.splits["train"]) <= _MOST_ROWS_TO_FIT_AGAIN:
        fewer = rows._replace(splits={**rows.splits, "train": data.folds_of(train, 2)[0]})
        whole, half = evidence.baselines[name], evidence.refits[name](fewer)
        if (gain := evidence.lead(whole, half)) and gain.outcome == "beats":
            title = evidence.task.scores[evidence.task.score_names[0]].title
            return [
                f"More labels: from half of the training rows to all, the {title} of the {baseline_title(name)} "
                f"baseline goes from {figure(evidence.headline(half))} to {figure(evidence.headline(whole))}."
            ]
    if verdict.outcome == "ties" and verdict.margin is not None and verdict.rows < _ROWS_TO_TELL_MODELS_APART:
        return [f"More labels: {verdict.rows:,} scored rows can show only a large gap between two models."]
    return []


class _Trial(NamedTuple):
    """`gain` is the share of a guess's loss that the columns take away."""

    gain: float
    columns: list[str]
    estimates: np.ndarray


def _on_unused_columns(data: TaskData) -> list[str]:
    from scipy import sparse

    task, unused, names = data.learning_task, data.sources["train"].unused, data.unused_columns()
    if not (unused and names and task.has_linear_models() and task.unit == Task.unit):
        return []
    rows, matrices = unused.features()
    if len(rows) < _FEWEST_ROWS_TO_TRY:
        return []
    targets, loss = data.row_targets[rows], task.known_scores()["loss"].measure
    first, second = np.array_split(np.random.default_rng(0).permutation(len(rows)), 2)

    def crosswise(estimate: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        return np.concatenate([estimate(second, first), estimate(first, second)])[np.argsort([*first, *second])]

    guess = crosswise(lambda fit, ask: task.constant_estimates(targets[fit], targets[ask]))
    if not (loss_of_guess := loss(targets, guess)):
        return []

    def trial(columns: list[str]) -> _Trial:
        matrix: Any = sparse.hstack([matrices[name] for name in columns], format="csr")
        estimates = crosswise(
            lambda fit, ask: next(task.linear_models(matrix[fit], targets[fit], [{"C": 1}]))(matrix[ask])
        )
        return _Trial(1 - (loss(targets, estimates) or 0) / loss_of_guess, columns, estimates)

    # One at a time, since many columns of noise would drown a good one.
    tried = [name for name in names if name in matrices][: max(_FEWEST_COLUMNS_TRIED, _MOST_FITS // len(task.labels))]
    singles = sorted((trial([name]) for name in tried), key=lambda each: -each.gain)
    useful = [each.columns[0] for each in singles if each.gain >= _GAIN_OF_A_USEFUL_COLUMN]
    if not useful:
        return []
    best = singles[0]
    if len(useful) > 1 and (together := trial(useful)).gain > best.gain + _GAIN_OF_A_USEFUL_COLUMN:
        best = together
    name, score = next(iter(task.scores.items()))
    ours, theirs = (task.score(targets, each)[name] for each in (best.estimates, guess))
    if ours is None or theirs is None or best.gain < _GAIN_OF_A_GOOD_COLUMN:
        return []
    best_possible = 1 if score.higher_is_better else 0
    is_closer = abs(best_possible - ours) < (1 - _GAIN_IN_THE_SCORE) * abs(best_possible - theirs)
    if not (is_closer and _has_lower_loss(task, targets, best.estimates, guess)):
        return []
    return [
        f"A column that is not used: a simple model on {listing(best.columns)} alone predicts the label well, with "
        f"{score.title} {figure(ours)} against {figure(theirs)} for a guess. If that is known when you "
        f"predict, and does not just repeat the label, let the model read it{data.how_to_read(best.columns)}."
    ]
