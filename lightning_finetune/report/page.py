"""report.html: one file, with no script and nothing to fetch, that shows whether the model is any good."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from lightning_finetune.config_keys import flatten
from lightning_finetune.report.classification import classification_sections
from lightning_finetune.report.exports import exports_section
from lightning_finetune.report.figures import interval_lines, score_table
from lightning_finetune.report.markup import Markup, chart, table, tag, write_page
from lightning_finetune.report.multi_label import multi_label_sections
from lightning_finetune.report.probabilities import probability_sections
from lightning_finetune.report.regression import regression_sections
from lightning_finetune.report.sections import Sections, Tested, note
from lightning_finetune.report.tagging import tagging_sections
from lightning_finetune.tasks import Classification, MultiLabel, Regression, Tagging, Task
from lightning_finetune.tasks.base import are_finite

# A task of the user's own gets the sections of the one that it derives from, if any.
_SECTIONS_OF_TASK: dict[type[Task], Callable[[Any, Tested], Sections]] = {
    Classification: classification_sections,
    MultiLabel: multi_label_sections,
    Regression: regression_sections,
    Tagging: tagging_sections,
}
_MOST_DROPPED = 200


def write_report(
    path: Path,
    title: str,
    result: Mapping[str, Any],
    task: Task,
    tested: Tested,
    dropped: Iterable[tuple[str, int, str]],
    history: Mapping[str, Any] | None = None,
) -> None:
    """`result` is as in result.json, and only a run has a `history`. A dropped row is its file, line and reason."""
    sections = {
        "Warnings": [tag("p", message, class_="warning") for message in result["warnings"]],
        "Scores beside the baselines": _scores(result, task),
        "Training": _training(result, history) if history else [],
        **_task_sections(task, tested),
        "Data and dropped rows": _rows(result["data"], dropped),
    }
    if history:
        sections["Exported files"] = exports_section(result["export"], task)
        sections["Settings"] = [tag("details", tag("summary", "All keys"), _pairs(flatten(result["config"])))]
    write_page(path, title, sections)


def _pairs(values: dict[str, Any]) -> Markup:
    return table(
        ["key", "value"], ([key, "null" if value is None else value] for key, value in values.items()), text_columns=2
    )


def _scores(result: Mapping[str, Any], task: Task) -> list[Markup]:
    header, *rows = score_table(result, task)
    remark = "The test rows had no part in training or in choosing the weights."
    if "training" not in result:
        remark = "Rows that the model was trained on would make these scores too good."
    return [tag("div", table(header, rows), class_="scores"), note(" ".join([*interval_lines(result, task), remark]))]


def _task_sections(task: Task, tested: Tested) -> Sections:
    for kind, sections_of in _SECTIONS_OF_TASK.items():
        if isinstance(task, kind) and are_finite(tested.estimates):
            return sections_of(task, tested) | probability_sections(task, tested)
    return {}


def _training(result: Mapping[str, Any], history: Mapping[str, Any]) -> list[Markup]:
    facts = result["training"]
    marks = [(each["step"], each["loss"]) for each in history["validations"] if each.get("loss") is not None]
    charts = (
        chart("Loss in training (line) and validation (dots)", history["losses"], marks),
        chart("Gradient norm, before clipping", history["gradient_norms"]),
    )
    kept = f"step {facts['best_step']:,}, which validated best" if facts["weights"] == "best" else "the last step"
    speed = result["speed"]["train_rows_per_second"]
    lines = [
        f"{facts['steps']:,} steps at {speed:,.1f} rows per second. The weights are those of {kept}.",
        f"Steps skipped for a gradient that was not finite: {facts['skipped_steps']:,}.",
        f"Inference tensors repaired: {', '.join(facts['repaired']) or 'none'}.",
    ]
    return [tag("div", *charts, class_="charts"), tag("ul", *(tag("li", line) for line in lines))]


def _rows(facts: dict[str, Any], dropped: Iterable[tuple[str, int, str]]) -> list[Markup]:
    parts = [_pairs(flatten({key: value for key, value in facts.items() if key != "classes"}))]
    if shown := list(islice(dropped, _MOST_DROPPED)):
        heading = f"Dropped rows: {len(shown):,} of {facts['rows_dropped']:,}"
        parts += [tag("h3", heading), table(["file", "line", "reason"], shown, text_columns=3)]
    return parts
