"""Scores the baselines, once the model's own result is safe."""

from collections.abc import Callable, Iterable

import torch
from torch import nn

from lightning_finetune import console
from lightning_finetune.data.baselines import Baseline
from lightning_finetune.data.task import TaskData
from lightning_finetune.models.frozen import frozen_encoder_baseline
from lightning_finetune.report.figures import baseline_title
from lightning_finetune.run.heads import untouched_baseline
from lightning_finetune.tasks.scores import Scores

Maker = tuple[str, Callable[[], Baseline]]


def baselines_of_the_untrained(model: nn.Module, data: TaskData, device: torch.device) -> list[Maker]:
    """Call this before training, since they take the model as it is now."""
    preparations: dict[str, Callable[[], Callable[[], Baseline] | None]] = {
        "frozen_encoder": lambda: frozen_encoder_baseline(model, data),
        "untouched_model": lambda: untouched_baseline(model, data, device),
    }
    makers: list[Maker] = []
    for name, prepare in preparations.items():
        with console.warning_if_it_fails(f"The {baseline_title(name)} baseline is left out"):
            if make := prepare():
                makers.append((name, make))
    return makers


def baseline_scores(data: TaskData, more: Iterable[Maker]) -> dict[str, Scores]:
    """Those of the data's own baselines, and of `more`. One that fails is left out, with a warning."""
    makers: list[Maker] = []
    with console.warning_if_it_fails("Some baselines are left out"):
        makers.extend(data.baseline_makers())
    targets, scores = data.row_targets[data.splits["test"]], {}
    for name, make in (*makers, *more):
        if name != data.learning_task.constant_baseline:
            console.say(f"Scoring the {baseline_title(name)} baseline (baselines=false skips it).")
        with console.warning_if_it_fails(f"The {baseline_title(name)} baseline is left out"):
            task, estimates = make()
            scores[name] = task.score(targets, estimates)
    return scores
