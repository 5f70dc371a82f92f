"""Whether the model is any good: the baselines' scores, and warnings with the advice that fits its training."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import numpy as np
import torch
from torch import nn

from lightning_finetune import console
from lightning_finetune.data.baselines import Baseline, Estimates, Rows, capped
from lightning_finetune.data.encoder import Encoded
from lightning_finetune.data.task import TaskData
from lightning_finetune.errors import FineTuneWarning
from lightning_finetune.models.starting_points import HeadOrigin
from lightning_finetune.report.figures import baseline_title
from lightning_finetune.run.progress import History
from lightning_finetune.run.starting import FROZEN, Start
from lightning_finetune.run.task_module import TaskModule
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.base import are_finite
from lightning_finetune.tasks.scores import Scores
from lightning_finetune.wording import figure

Maker = tuple[str, Callable[[], Baseline]]
_TRAIN_MORE = "Train longer (trainer.max_epochs), add rows, or try another optimizer.lr."
_LOWER_THE_RATE = "Lower optimizer.lr, first to a tenth."
# How many times the loss of a guess shows divergence, and how many times an overfitted model can have on test rows.
_RISE, _RISE_BY_OVERFITTING = 2, 10
# Before this, a new model may still give every row the same answer.
_STEPS_TO_TELL_ROWS_APART = 20
_LINEAR_FOLDS = 3
# So far below the others is the output for a label that the earlier model cannot give.
_NEVER = 30
# The second counts rows times labels.
_MOST_ROWS_OUT_OF_FOLD, _MOST_ESTIMATES = 20_000, 5_000_000


def baselines_of_the_untrained(model: nn.Module, data: TaskData, device: torch.device) -> list[Maker]:
    """Call this before training, since they take the model as it is now."""
    preparations: dict[str, Callable[[], Callable[[], Baseline] | None]] = {
        "untouched_model": lambda: _untouched_baseline(model, data, device),
    }
    makers: list[Maker] = []
    for name, prepare in preparations.items():
        with console.warning_if_it_fails(f"The {baseline_title(name)} baseline is left out"):
            if make := prepare():
                makers.append((name, make))
    return makers


def _untouched_baseline(model: nn.Module, data: TaskData, device: torch.device) -> Callable[[], Baseline] | None:
    """That of a head that came with the model. None where the head is new."""
    origin = getattr(model, "head_origin", None)
    if origin is None or not origin.is_kept:
        return None
    return partial(_scored, copy.deepcopy(model).eval(), origin, data, data.learning_task, device)


def _scored(model: nn.Module, origin: HeadOrigin, data: TaskData, task: Task, device: torch.device) -> Baseline:
    model.to(device)
    factor, offset = task.output_scale

    def estimates(rows: np.ndarray) -> np.ndarray:
        layout, batches = data.row_layout, []
        assert isinstance(layout, Encoded)
        for some in layout.batches(rows):
            with torch.no_grad():
                outputs = model(*(tensor.to(device) for tensor in data.inputs(some)))
                outputs[..., list(origin.new_labels)] = outputs.min().clamp(max=0) - _NEVER
            batches.append((some, outputs.cpu().double().numpy() * factor + offset))
        return task.estimates(layout.by_row(batches)[1])

    if origin.thresholds:
        task = task.with_choices({"thresholds": list(origin.thresholds)})
    elif task.makes_choices() and data.has_rows_to_choose_on():
        validation = np.sort(data.rows_for_baselines().to_choose_on)
        task = task.with_choices(task.choices(data.row_targets[validation], estimates(validation)))
    return Baseline(task, estimates(data.scored_rows))


def fitted_baselines(data: TaskData, more: Iterable[Maker]) -> dict[str, Baseline]:
    """The data's own, and `more`. One that fails is left out, with a warning."""
    makers: list[Maker] = []
    with console.warning_if_it_fails("Some baselines are left out"):
        makers.extend(data.baseline_makers())
    targets, baselines = data.row_targets[data.scored_rows], {}
    for name, make in (*makers, *more):
        if name != data.learning_task.constant_baseline:
            console.say(f"Scoring the {baseline_title(name)} baseline (baselines=false skips it).")
        with console.warning_if_it_fails(f"The {baseline_title(name)} baseline is left out"):
            baseline = make()
            baseline.task.score(targets, baseline.estimates)  # A user's own may not fit the rows.
            baselines[name] = baseline
    return baselines


def baseline_scores(data: TaskData, baselines: Mapping[str, Baseline]) -> dict[str, Scores]:
    targets = data.row_targets[data.scored_rows]
    return {name: each.task.score(targets, each.estimates) for name, each in baselines.items()}


def out_of_fold(data: TaskData, module: TaskModule, start: Start, baselines: Mapping[str, Baseline]) -> Estimates:
    """For as many rows as it is cheap, the estimate of the best model at hand that has not trained on the row.

    For training rows that is the frozen encoder or the linear baseline. With no baselines, the latter is not fitted.
    """
    linear, name = data.linear_baseline_maker(), data.score_names[0]
    scores = {each: values[name] for each, values in baseline_scores(data, baselines).items()}
    is_behind = (
        linear
        and scores.keys() >= {linear[0], FROZEN}
        and data.learning_task.scores[name].is_better(scores[linear[0]], scores[FROZEN])
    )
    frozen = None if is_behind else start.out_of_fold()
    known, train = Estimates.joined([module.held_out, *([frozen] if frozen else [])]), data.splits["train"]
    if not (baselines and linear) or np.isin(train, known.rows).all():
        return known
    some = capped(train, max(1, min(_MOST_ROWS_OUT_OF_FOLD, _MOST_ESTIMATES // len(data.labels))))
    rows = Rows(data.learning_task, data.row_targets, {"train": some}, False, data.folds_of(some, _LINEAR_FOLDS))
    with console.warning_if_it_fails("The labels of the training rows are not checked"):
        known = Estimates.joined([known, Estimates(rows.scored, linear[1](rows).estimates)])
    return known


def warn_of_poor_model(data: TaskData, module: TaskModule, history: History, *, kept_the_start: bool) -> bool:
    """Returns whether training diverged."""
    divergence = _divergence(data, history, module, kept_the_start)
    for finding in filter(None, [divergence, data.learning_task.complaint(module.estimates)]):
        warnings.warn(f"{finding} {_LOWER_THE_RATE if divergence else _TRAIN_MORE}", FineTuneWarning, stacklevel=2)
    return divergence is not None


def _divergence(data: TaskData, history: History, module: TaskModule, kept_the_start: bool) -> str | None:
    losses, rows, estimates = history.losses, module.rows, module.estimates
    if not (are_finite(estimates) and are_finite(module.own_estimates)):
        return "Training diverged: some of the model's outputs are NaN or infinite."
    task, targets = data.learning_task, data.row_targets[rows]
    loss_of = task.known_scores()["loss"].measure
    guess = loss_of(targets, task.constant_estimates(data.row_targets[data.splits["train"]], targets))
    ours = loss_of(targets, estimates)
    if not losses or guess is None or ours is None:
        return None
    start, mean = max(guess, losses[0]), float(np.mean(losses))
    if kept_the_start and history.validations:  # Then the test rows say nothing of the training.
        ours = history.validations[-1].get("loss", ours)
        if ours is None or ours > (_RISE_BY_OVERFITTING if losses[-1] < losses[0] else _RISE) * start:
            return (
                f"Training diverged: the loss began at {figure(losses[0])}, and ended at {figure(ours)} in validation."
            )
    has_learned = ours < 0.9 * guess
    if not has_learned and not mean <= _RISE * start:
        return f"Training diverged: the loss began at {figure(losses[0])}, and averaged {figure(mean)}."
    if ours > (_RISE if task.complaint(estimates) else _RISE_BY_OVERFITTING) * start:
        return f"Training diverged: the loss began at {figure(losses[0])}, and is {figure(ours)} on the test rows."
    if len(losses) >= _STEPS_TO_TELL_ROWS_APART and _are_all_alike(estimates):
        return "Training collapsed: the model gives every test row the same probabilities."
    return None


def _are_all_alike(estimates: np.ndarray) -> bool:
    return estimates.ndim == 2 and len(estimates) > 1 and np.allclose(estimates, estimates[0], rtol=1e-3, atol=0)
