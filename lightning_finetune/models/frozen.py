"""The pretrained encoder as it is, under a linear head: where training starts, and the baseline that it has to beat.

A model takes part by having a linear `head`, and `vectors(*inputs)`, which gives what the head gets.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_finetune.data.baselines import Baseline, Estimates, Rows, linear_baseline
from lightning_finetune.data.encoder import Batch, Encoded
from lightning_finetune.data.holding_out import FOLDS
from lightning_finetune.data.splits import split_rows
from lightning_finetune.data.task import TaskData
from lightning_finetune.models.classifiers import NativeClassifier, TextClassifier
from lightning_finetune.models.heads import linear_head
from lightning_finetune.tasks.calibration import NO_CALIBRATION, Calibration, Learned
from lightning_finetune.tasks.linear_heads import Fitting, LinearHead, fit_head, squared_loss

# Weights times tokens. This much takes a CPU core about a minute. Folds train for longer than any such pass takes.
_MOST_WORK, _MOST_WORK_WITH_FOLDS = 4e12, 4e13
# For inputs that have no length, such as pictures.
_USUAL_TOKENS = 256
# Of a large file, so many rows give the head its start, for this share of the work.
_ROWS_OF_A_SAMPLE, _SHARE_OF_WORK_FOR_A_SAMPLE = 3000, 0.4
# With few labels, training soon makes up for a smaller one.
_ROWS_FOR_EACH_LABEL, _FEWEST_ROWS_OF_A_SAMPLE = 150, 300
# For one fit of a head: rows, rows times outputs, and that times the width of a vector.
_MOST_ROWS, _MOST_OUTPUTS, _MOST_PRODUCTS = 10_000, 2e6, 4e8
_MOST_ROWS_WITH_NO_START = 2000
# Of the vectors around their mean, as a share of their length.
_LEAST_SPREAD = 0.03
_STRENGTHS = (0.1, 1, 10, 100)
_ROWS_TO_CHOOSE_ON = 300
# Of two heads that are about as good, the one with the stronger penalty is the better start.
_WORTH_A_WEAKER_PENALTY = 0.99
# A regularized head may be far less sure than it should be.
_DOUBT_OF_THE_SCALE = 2.0


def offers_vectors(model: nn.Module, data: TaskData) -> bool:
    is_encoded = isinstance(data.row_layout, Encoded)
    return is_encoded and callable(getattr(model, "vectors", None)) and linear_head(model) is not None


def can_start(model: nn.Module, data: TaskData) -> bool:
    """Whether a head can be fitted to its vectors."""
    return offers_vectors(model, data) and data.learning_task.has_linear_heads() and not data.is_old_run


def trains_only_its_head(model: nn.Module) -> bool:
    return all(name.startswith("head.") for name, weight in model.named_parameters() if weight.requires_grad)


def rows_to_freeze(model: nn.Module, data: TaskData, *, at_any_cost: bool) -> np.ndarray:
    """All that the run uses where their vectors are cheap, and else a sample of the training rows, or none."""
    train, layout = data.splits["train"], data.row_layout
    every = np.unique(np.concatenate(list(data.splits.values())))
    if at_any_cost:
        return every
    weights = sum(weight.numel() for weight in model.parameters())

    def work(rows: np.ndarray) -> float:
        examples = layout.examples_of(rows)
        return weights * float(len(examples) * _USUAL_TOKENS if data.lengths is None else data.lengths[examples].sum())

    most_rows = _most_rows(model, data) if can_start(model, data) else _MOST_ROWS_WITH_NO_START
    if len(train) <= most_rows and work(every) <= (_MOST_WORK_WITH_FOLDS if data.folds else _MOST_WORK):
        return every
    affordable = len(train) * _SHARE_OF_WORK_FOR_A_SAMPLE * _MOST_WORK / work(train)
    count = min(most_rows, _ROWS_OF_A_SAMPLE, affordable) if can_start(model, data) else 0
    if count < len(train):
        count = min(count, max(_FEWEST_ROWS_OF_A_SAMPLE, _ROWS_FOR_EACH_LABEL * len(data.labels)))
    return _sample(train, data, count)


def _most_rows(model: Any, data: TaskData) -> int:
    return int(min(_MOST_ROWS, _MOST_OUTPUTS / len(data.labels), _MOST_PRODUCTS / model.head.weight.numel()))


def _sample(rows: np.ndarray, data: TaskData, count: float) -> np.ndarray:
    """With every class in it. It is empty where so few rows could teach nothing."""
    if count >= len(rows):
        return rows
    if count < 2 * max(len(data.labels), FOLDS):
        return rows[:0]
    strata = data.learning_task.strata(data.row_targets[rows])
    return rows[split_rows(strata, [count, len(rows) - count], seed=data.holding_out.seed)[0]]


def vectors_of(model: Any, data: TaskData, groups: Sequence[np.ndarray], device: torch.device) -> Iterator[Batch]:
    """For each group of examples. The model is on `device`, and in eval mode."""
    if isinstance(model, NativeClassifier) and not can_start(model, data):
        # With no start to match, the baseline gets the better vectors.
        with torch.random.fork_rng(devices=[]):
            model = TextClassifier(model.encoder, 1, 1, 0, model.per_token)
    for examples, inputs in zip(groups, data.inputs_of_each(groups), strict=True):
        with torch.no_grad():
            vectors = model.vectors(*(tensor.to(device) for tensor in inputs))
        yield examples, vectors.float().cpu().numpy()


def plain_baseline(rows: Rows, vectors: Estimates) -> Baseline:
    """For tags, which have a vector for each word, and for the runs of earlier releases."""

    def features(some: np.ndarray) -> Any:
        found = vectors.of(some)
        return (np.concatenate(list(found)), list(map(len, found))) if found.dtype == object else found

    # Where the validation rows cannot choose, the first is taken.
    return linear_baseline(rows, features, [{"C": c} for c in ((1, 0.1, 10) if rows.has_rows_to_choose_on else (1,))])


class FrozenHeads:
    """Linear heads on the rows' vectors. Some folds of the training rows settle the strength and the scale of all."""

    def __init__(self, model: nn.Module, data: TaskData, vectors: Estimates) -> None:
        self._data, self._task, self._vectors = data, data.learning_task, vectors
        self._rows = _sample(np.intersect1d(data.splits["train"], vectors.rows), data, _most_rows(model, data))
        self._encoder_trains = not trains_only_its_head(model)
        self._fits: dict[tuple[bytes, float], LinearHead] = {}

    @property
    def has_rows(self) -> bool:
        return len(self._rows) > 1

    @property
    def can_be_trained_on(self) -> bool:
        """Where the vectors hardly differ, as those of a random encoder, a new head learns faster than a fitted one."""
        vectors = self._vectors.of(self._rows)
        return not self._encoder_trains or bool(vectors.var(0).sum() > _LEAST_SPREAD**2 * (vectors**2).sum(1).mean())

    def has_vectors_for(self, rows: np.ndarray) -> bool:
        return bool(np.isin(rows, self._vectors.rows).all())

    def head(self, training_rows: np.ndarray) -> LinearHead:
        """One that gives true rates, from those of these rows that have a vector."""
        strength, scale = self._settled
        return self._fit(np.intersect1d(self._rows, training_rows), strength).calibrated(scale)

    def starting_head(self, training_rows: np.ndarray) -> LinearHead:
        """The head of the baseline, unless its weights are too large to train under.

        They are where all vectors point nearly one way. Then the encoder's first step would overturn every answer.
        """
        head, vectors = self._weighted_head(training_rows), self._vectors.of(self._rows)
        reach = float(np.sqrt((head.weight**2).sum(1).mean() * (vectors**2).sum(1).mean()))
        if not self._encoder_trains or reach <= self._task.largest_reach:
            return head
        return self._task.shrunk(head, self._task.largest_reach / reach, head.outputs(vectors.mean(0)))

    def _weighted_head(self, training_rows: np.ndarray) -> LinearHead:
        """With the run's class weights in it, and made less sure if calibration can make up for that."""
        head = self.head(training_rows).calibrated(as_trained(self._data))
        if not (self._encoder_trains and self._data.has_rows_to_calibrate_on()):
            return head
        rows = np.intersect1d(self._rows, training_rows)
        outputs = head.outputs(self._vectors.of(rows))
        return head.calibrated(Calibration(self._task.softening(self._data.row_targets[rows], outputs)))

    def beside(self, kept: LinearHead, new_labels: Sequence[int], training_rows: np.ndarray) -> LinearHead:
        """`kept` with the rows of a fitted head for the labels that it does not know."""
        fitted, new = self.head(training_rows), list(new_labels)
        vectors = self._vectors.of(np.intersect1d(self._rows, training_rows))
        ours, theirs = (self._task.levels(np.delete(each.outputs(vectors), new, axis=1)) for each in (kept, fitted))
        # A new label must stand as far from the kept outputs as it does from the fitted ones.
        gap = fit_head(squared_loss, vectors, (ours - theirs)[:, None], np.array([np.mean(ours - theirs)]), Fitting(1))
        weight, bias = kept.weight.copy(), kept.bias.copy()
        weight[new], bias[new] = fitted.weight[new] + gap.weight, fitted.bias[new] + gap.bias
        return LinearHead(weight, bias)

    def out_of_fold(self) -> Estimates | None:
        """For all training rows, if they have vectors."""
        if not self.has_vectors_for(train := self._data.splits["train"]) or len(self._folds) < 2:
            return None
        rows, outputs = self._held_out(self._data.folds_of(train, FOLDS), self.head)
        return Estimates(rows, self._task.estimates(outputs))

    def baseline(self, rows: Rows) -> Baseline:
        """Calibrated and scored as the run's own model is."""
        train = rows.splits["train"]
        if rows.folds:
            unseen = scored = self._held_out(rows.folds, lambda rest: self._weighted_head(np.intersect1d(rest, train)))
        else:
            head = self._weighted_head(train)
            unseen, scored = (self._outputs(head, np.sort(rows.splits[split])) for split in ("validation", "test"))
        return self._data.as_baseline(scored, unseen)

    @cached_property
    def _folds(self) -> list[np.ndarray]:
        return self._data.folds_of(self._rows, FOLDS)

    @cached_property
    def _settled(self) -> tuple[float, Calibration]:
        if len(self._folds) < 2:
            return 1, NO_CALIBRATION
        folds = self._folds[: np.searchsorted(np.cumsum(list(map(len, self._folds))), _ROWS_TO_CHOOSE_ON) + 1]
        learned = Learned(
            self._data.row_targets[self._rows], None, self._data.outputs_take_offsets, _DOUBT_OF_THE_SCALE, False
        )
        best, least = (_STRENGTHS[0], NO_CALIBRATION), np.inf
        for strength in _STRENGTHS:
            rows, outputs = self._held_out(folds, lambda rest, strength=strength: self._fit(rest, strength))  # type: ignore[misc]
            targets = self._data.row_targets[rows]
            scale = self._task.calibrated(targets, outputs, learned)[1]
            loss = self._task.known_scores()["loss"].measure(targets, self._task.estimates(scale.applied(outputs)))
            if loss is None or not loss < _WORTH_A_WEAKER_PENALTY * least:
                break
            best, least = (strength, scale), loss
        return best

    def _fit(self, rows: np.ndarray, strength: float) -> LinearHead:
        if (key := (rows.tobytes(), strength)) not in self._fits:
            self._fits[key] = self._task.linear_head(
                self._vectors.of(rows), self._data.row_targets[rows], Fitting(strength, self._data.outputs_take_offsets)
            )
        return self._fits[key]

    def _held_out(self, folds: Sequence[np.ndarray], head_of: Callable[[np.ndarray], LinearHead]) -> Estimates:
        return Estimates.joined([self._outputs(head_of(np.setdiff1d(self._rows, fold)), fold) for fold in folds])

    def _outputs(self, head: LinearHead, rows: np.ndarray) -> Estimates:
        factor, offset = self._task.output_scale
        return Estimates(rows, head.outputs(self._vectors.of(rows)) * factor + offset)


def as_trained(data: TaskData) -> Calibration:
    """From the logits of true rates to those that the run's class weights ask for."""
    weights = data.label_weights() if data.outputs_take_offsets else None
    return NO_CALIBRATION if weights is None else Calibration(1.0, np.log(weights).tolist())
