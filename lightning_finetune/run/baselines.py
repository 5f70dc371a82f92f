"""Scores the baselines, once the model's own result is safe."""

from collections.abc import Callable, Iterable

from lightning_finetune import console
from lightning_finetune.data.baselines import Baseline
from lightning_finetune.data.task import TaskData
from lightning_finetune.report.figures import baseline_title
from lightning_finetune.tasks.scores import Scores

Maker = tuple[str, Callable[[], Baseline]]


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
