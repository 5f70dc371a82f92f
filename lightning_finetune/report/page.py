"""report.html: one file, with no script and nothing to fetch, that shows whether the model is any good."""

import math
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lightning_finetune.atomic import write_text
from lightning_finetune.data.scores import Predictions
from lightning_finetune.data.task import TaskData
from lightning_finetune.dotted_keys import flatten
from lightning_finetune.model_folder import FILE_OF_FORMAT
from lightning_finetune.report.figures import figure, score_table
from lightning_finetune.report.markup import Markup, chart, table, tag

_MOST_MISTAKES = 20
_MOST_CLASSES_IN_MATRIX = 25
_MOST_DROPPED = 200
_LONGEST_TEXT = 500
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def write_report(
    path: Path, result: dict[str, Any], data: TaskData, predictions: Predictions, history: dict[str, Any]
) -> None:
    sections = {
        "Warnings": [tag("p", message, class_="warning") for message in result["warnings"]],
        "Scores beside the baselines": _scores(result, data, predictions),
        "Training": _training(result, history),
        "Confusion matrix": _confusion_matrix(data, predictions),
        "Per class": _per_class(data, predictions),
        "Most confident mistakes": _mistakes(data, predictions),
        "Data and dropped rows": _rows(result["data"], data),
        "Export check": _exports(result["export"]),
        "Settings": [tag("details", tag("summary", "All keys"), _pairs(flatten(result["config"])))],
    }
    title = f"Fine-tuning on {Path(data.sources['train'].name).name}"
    style = Markup((files(__package__) / "page.css").read_text(encoding="utf-8"))
    body = (tag("section", tag("h2", heading), *parts) for heading, parts in sections.items() if parts)
    page = tag(
        "html",
        tag("head", _HEAD, tag("title", title), tag("style", style)),
        tag("body", tag("h1", title), *body),
        lang="en",
    )
    # A file's name can hold bytes that are no text.
    write_text(path, f"<!doctype html>\n{page}\n".encode(errors="replace").decode())


def _pairs(values: dict[str, Any]) -> Markup:
    return table(
        ["key", "value"], ([key, "null" if value is None else value] for key, value in values.items()), text_columns=2
    )


def _scores(result: dict[str, Any], data: TaskData, predictions: Predictions) -> list[Markup]:
    header, *rows = score_table(result, data.score_names)
    count = len(predictions.rows)
    accuracy = np.mean(predictions.probabilities.argmax(1) == data.label_ids[predictions.rows])
    # Agresti and Coull's interval, which stays sensible on few rows.
    centre = (accuracy * count + 2) / (count + 4)
    margin = 1.96 * math.sqrt(centre * (1 - centre) / (count + 4))
    note = (
        "The test rows had no part in training or in choosing the weights. On more rows like them, the accuracy would "
        f"lie between {max(0, centre - margin):.3f} and {min(1, centre + margin):.3f} (95% interval)."
    )
    return [tag("div", table(header, rows), class_="scores"), tag("p", note, class_="note")]


def _training(result: dict[str, Any], history: dict[str, Any]) -> list[Markup]:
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


def _confusion_matrix(data: TaskData, predictions: Predictions) -> list[Markup]:
    from sklearn.metrics import confusion_matrix

    truth = data.label_ids[predictions.rows]
    shown = np.sort(np.argsort(-data.class_counts(predictions.rows), kind="stable")[:_MOST_CLASSES_IN_MATRIX])
    counts = confusion_matrix(truth, predictions.probabilities.argmax(1), labels=shown)

    def cell(row: int, column: int) -> Markup:
        share = counts[row, column] / max(1, counts[row].sum())
        kind = "right" if row == column else "wrong"
        return tag("span", f"{counts[row, column]:,}", class_=kind, style=f"--share: {share:.2f}")

    names = [data.labels[index] for index in shown]
    rows = ([name, *(cell(row, column) for column in range(len(names)))] for row, name in enumerate(names))
    note = "A row is the true class, a column the predicted one."
    if len(shown) < len(data.labels):
        note += f" Only the {len(shown)} largest classes are shown."
    return [tag("div", table(["", *names], rows), class_="matrix"), tag("p", note, class_="note")]


def _per_class(data: TaskData, predictions: Predictions) -> list[Markup]:
    from sklearn.metrics import precision_recall_fscore_support

    *figures, test_rows = precision_recall_fscore_support(
        data.label_ids[predictions.rows],
        predictions.probabilities.argmax(1),
        labels=range(len(data.labels)),
        zero_division=np.nan,
    )
    training_rows = data.class_counts(data.splits["train"])
    rows = (
        [
            label,
            *(figure(None if np.isnan(each[at]) else each[at]) for each in figures),
            f"{int(test_rows[at]):,}",
            f"{training_rows[at]:,}",
        ]
        for at, label in enumerate(data.labels)
    )
    return [table(["class", "precision", "recall", "F1", "test rows", "training rows"], rows)]


def _mistakes(data: TaskData, predictions: Predictions) -> list[Markup]:
    truth = data.label_ids[predictions.rows]
    predicted, confidence = predictions.probabilities.argmax(1), predictions.probabilities.max(1)
    wrong = np.flatnonzero(predicted != truth)
    if len(wrong) == 0:
        return [tag("p", "The model made no mistake on the test rows.")]
    rows = []
    for at in wrong[np.argsort(-confidence[wrong], kind="stable")][:_MOST_MISTAKES]:
        text = data.describe(int(predictions.rows[at]))
        shown = tag(
            "span", text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…", dir="auto", class_="row"
        )
        rows.append([shown, data.labels[truth[at]], data.labels[predicted[at]], figure(confidence[at])])
    note = f"{len(rows)} of {len(wrong):,}. Where the model seems right, the label may be wrong."
    return [table(["row", "label", "predicted", "confidence"], rows, text_columns=3), tag("p", note, class_="note")]


def _rows(facts: dict[str, Any], data: TaskData) -> list[Markup]:
    parts = [_pairs(flatten({key: value for key, value in facts.items() if key != "classes"}))]
    dropped = ([source.name, row.line, row.reason] for source in data.sources.values() for row in source.dropped)
    if shown := list(islice(dropped, _MOST_DROPPED)):
        heading = f"Dropped rows: {len(shown):,} of {facts['rows_dropped']:,}"
        parts += [tag("h3", heading), table(["file", "line", "reason"], shown, text_columns=3)]
    return parts


def _exports(entries: dict[str, Any]) -> list[Markup]:
    parts = [] if entries else [tag("p", "No export was asked for.")]
    for name, entry in entries.items():
        parts.append(tag("h3", FILE_OF_FORMAT[name]))
        if "error" in entry:
            parts.append(tag("p", entry["error"], class_="warning"))
            continue
        lines = [
            f"Reloaded in another process, it differs from the model by at most {entry['max_difference']:.1e}.",
            f"Route: {entry['route']}.",
            f"Varied: {'; '.join(entry['varied']) or 'nothing'}.",
            f"Not varied: {'; '.join(entry['not_varied']) or 'nothing'}.",
        ]
        parts.append(tag("ul", *(tag("li", line) for line in lines)))
    return parts
