"""report.html: one file, with no script and nothing to fetch, that shows whether the model is any good."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

from lightning_finetune.config_keys import flatten
from lightning_finetune.markup import Markup, chart, table, tag
from lightning_finetune.model_folder import FILE_OF_FORMAT
from lightning_finetune.own_files import write_text
from lightning_finetune.report.figures import file_table, folds_lines, interval_lines, score_table
from lightning_finetune.report.result import ExportEntry, Failed, Judged, Result, RunResult, Verified
from lightning_finetune.report.verdict import verdict_parts
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.base import are_finite
from lightning_finetune.tasks.sections import Tested, note
from lightning_finetune.wording import figure

_MOST_DROPPED = 200


def write_report(
    path: Path,
    title: str,
    result: Result,
    task: Task,
    tested: Tested,
    dropped: Iterable[tuple[str, int, str]],
    history: Mapping[str, Any] | None = None,
) -> None:
    """Only a run has a `history`. A dropped row is its file, line and reason."""
    sections = {
        "Verdict": verdict_parts(result, task) if isinstance(result, RunResult) else [],
        "Warnings": [tag("p", message, class_="warning") for message in result.warnings],
        "Scores beside the baselines": _scores(result, task),
        **(task.sections(tested) if are_finite(tested.estimates) else {}),
        "Data and dropped rows": _rows(result.data, dropped),
    }
    if isinstance(result, RunResult):
        sections["Exported files"] = _exported_files(result.export, task)
        sections["Settings"] = [tag("details", tag("summary", "All keys"), _pairs(flatten(result.config)))]
        sections["Training"] = _training(result, history) if history else []
    write_page(path, title, sections)


def _pairs(values: dict[str, Any]) -> Markup:
    return table(
        ["key", "value"], ([key, "null" if value is None else value] for key, value in values.items()), text_columns=2
    )


def _scores(result: Result, task: Task) -> list[Markup]:
    header, *rows = score_table(result, task)
    remark = "The test rows had no part in training or in choosing the weights."
    if isinstance(result, RunResult):
        remark = " ".join(folds_lines(result)) or remark
    else:
        remark = "Rows that the model was trained on would make these scores too good."
    return [tag("div", table(header, rows), class_="scores"), note(" ".join([*interval_lines(result, task), remark]))]


def _training(result: RunResult, history: Mapping[str, Any]) -> list[Markup]:
    facts = result.training
    marks = [(each["step"], each["loss"]) for each in history["validations"] if each.get("loss") is not None]
    charts = (
        chart("Loss in training (line) and validation (dots)", history["losses"], marks),
        chart("Gradient norm, before clipping", history["gradient_norms"]),
    )
    kept = "the start, which training did not beat" if facts.weights == "start" else "the last step"
    if facts.weights == "best":
        kept = f"step {facts.best_step:,}, which validated best"
    speed = result.speed["train_rows_per_second"]
    lines = [
        f"{facts.steps:,} steps at {speed:,.1f} rows per second. The weights are those of {kept}.",
        f"Steps skipped for a gradient that was not finite: {facts.skipped_steps:,}.",
        f"Inference tensors repaired: {', '.join(facts.repaired) or 'none'}.",
    ]
    return [tag("div", *charts, class_="charts"), tag("ul", *(tag("li", line) for line in lines))]


def _rows(facts: Mapping[str, Any], dropped: Iterable[tuple[str, int, str]]) -> list[Markup]:
    parts = [_pairs(flatten({key: value for key, value in facts.items() if key != "classes"}))]
    if shown := list(islice(dropped, _MOST_DROPPED)):
        heading = f"Dropped rows: {len(shown):,} of {facts['rows_dropped']:,}"
        parts += [tag("h3", heading), table(["file", "line", "reason"], shown, text_columns=3)]
    return parts


def _exported_files(entries: Mapping[str, ExportEntry], task: Task) -> list[Markup]:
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
        if isinstance(entry, Failed):
            parts.append(tag("p", entry.error, class_="warning"))
        else:
            lines = _judged(entry, task) if isinstance(entry, Judged) else _verified(entry)
            parts.append(tag("ul", *(tag("li", line) for line in [*lines, f"Route: {entry.route}."])))
    return parts


def _verified(entry: Verified) -> list[str]:
    return [
        f"Reloaded in another process, it differs from the model by at most {entry.max_difference:.1e}.",
        f"Varied: {'; '.join(entry.varied) or 'nothing'}.",
        f"Not varied: {'; '.join(entry.not_varied) or 'nothing'}.",
    ]


def _judged(entry: Judged, task: Task) -> list[str]:
    name, judged = task.score_names[0], entry.judged
    return [
        f"On {judged['rows']:,} {judged['split']} rows its {task.scores[name].title} is {figure(judged['int8'])}, and "
        f"that of model.onnx {figure(judged['fp32'])}.",
        f"It gives the model's answer for {entry.agreement:.1%} of the test rows.",
        "It takes one row in each call.",
    ]


def write_page(path: Path, title: str, sections: Mapping[str, Sequence[Markup]]) -> None:
    """One file, with no script and nothing to fetch. A section with no parts is left out."""
    head = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        """content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">"""
    )
    style = Markup((files(__package__) / "page.css").read_text(encoding="utf-8"))
    body = (tag("section", tag("h2", heading), *parts) for heading, parts in sections.items() if parts)
    page = tag(
        "html",
        tag("head", head, tag("title", title), tag("style", style)),
        tag("body", tag("h1", title), *body),
        lang="en",
    )
    # A file's name can hold bytes that are no text.
    write_text(path, f"<!doctype html>\n{page}\n".encode(errors="replace").decode())
