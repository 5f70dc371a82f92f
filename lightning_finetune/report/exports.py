"""The section on a run's exported files."""

from collections.abc import Mapping
from typing import Any

from lightning_finetune.model_folder import FILE_OF_FORMAT
from lightning_finetune.report.figures import figure, file_table
from lightning_finetune.report.markup import Markup, table, tag
from lightning_finetune.report.sections import note
from lightning_finetune.tasks import Task


def exports_section(entries: Mapping[str, Any], task: Task) -> list[Markup]:
    if not entries:
        return [tag("p", "No export was asked for.")]
    header, *rows = file_table(entries, task)
    remark = (
        "The time is that of test rows, one at a time, on the CPU of the machine that trained. A file that is verified "
        "against the model has the model's score, and the int8 file is scored by itself."
    )
    parts = [table(header, rows), note(remark)] if rows else []
    for name, entry in entries.items():
        parts.append(tag("h3", FILE_OF_FORMAT[name]))
        if "error" in entry:
            parts.append(tag("p", entry["error"], class_="warning"))
        else:
            lines = _judged(entry, task) if "agreement" in entry else _verified(entry)
            parts.append(tag("ul", *(tag("li", line) for line in [*lines, f"Route: {entry['route']}."])))
    return parts


def _verified(entry: Mapping[str, Any]) -> list[str]:
    return [
        f"Reloaded in another process, it differs from the model by at most {entry['max_difference']:.1e}.",
        f"Varied: {'; '.join(entry['varied']) or 'nothing'}.",
        f"Not varied: {'; '.join(entry['not_varied']) or 'nothing'}.",
    ]


def _judged(entry: Mapping[str, Any], task: Task) -> list[str]:
    name, judged = task.score_names[0], entry["judged"]
    return [
        f"On {judged['rows']:,} {judged['split']} rows its {task.scores[name].title} is {figure(judged['int8'])}, and "
        f"that of model.onnx {figure(judged['fp32'])}.",
        f"It gives the model's answer for {entry['agreement']:.1%} of the test rows.",
        "It takes one row in each call.",
    ]
