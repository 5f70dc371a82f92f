"""Scores as text, for the terminal and the page alike."""

from collections.abc import Mapping, Sequence

from lightning_finetune.model_folder import FILE_OF_FORMAT
from lightning_finetune.report.result import EvaluationResult, ExportEntry, Result, RunResult, Written
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.scores import Scores
from lightning_finetune.wording import figure

_TITLE_OF_BASELINE = {"tfidf": "TF-IDF"}


def aligned(rows: Sequence[Sequence[str]], *, text_columns: int) -> str:
    """A table for the terminal. The first `text_columns` are aligned left, and the rest right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def padded(at: int, cell: str) -> str:
        return cell.ljust(widths[at]) if at < text_columns else cell.rjust(widths[at])

    return "\n".join("  ".join(padded(*each) for each in enumerate(row)) for row in rows)


def baseline_title(name: str) -> str:
    return _TITLE_OF_BASELINE.get(name, name.replace("_", " "))


def scores_line(task: Task, scores: Scores) -> str:
    return ", ".join(f"{score.title} {figure(scores[name])}" for name, score in task.scores.items())


def score_table(result: Result, task: Task) -> list[list[str]]:
    """A header, the model's test scores, and each baseline's."""
    rows = {"this model": result.test}
    if isinstance(result, EvaluationResult) and (on_new_rows := result.test_on_new_rows):
        count = result.data["splits"]["test"] - result.data["rows_trained_before"]
        rows = {"this model, with rows it trained on": result.test, f"on the {count:,} new rows": on_new_rows}
    rows |= {baseline_title(name): scores for name, scores in result.baselines.items()}
    scored = f"{result.data['splits']['test']:,} test rows"
    if isinstance(result, RunResult) and result.scoring.folds:
        scored = f"{result.scoring.rows:,} rows, cross-validated"
    header = [f"On {scored}", *(score.title for score in task.scores.values())]
    return [header, *([title, *(figure(scores[name]) for name in task.score_names)] for title, scores in rows.items())]


def folds_lines(result: RunResult) -> list[str]:
    """How the scores were got, where that is not from test rows."""
    scoring = result.scoring
    line = (
        f"Each row is scored by a model that was trained without it, in {scoring.folds_run} of {scoring.folds} folds. "
        "The saved model has learned from all rows."
    )
    return [line] if scoring.folds else []


def interval_lines(result: Result, task: Task) -> list[str]:
    return [
        f"On more rows like these, the {task.scores[name].title} would lie between {figure(ends[0])} and "
        f"{figure(ends[1])} (95% interval)."
        for name, ends in result.intervals.items()
        if ends
    ]


def file_table(entries: Mapping[str, ExportEntry], task: Task) -> list[list[str]]:
    """A header, and each exported file's size, time and headline score."""
    name = task.score_names[0]
    rows = [
        [
            FILE_OF_FORMAT[format_name],
            f"{entry.bytes / 1e6:,.1f}",
            "n/a" if entry.milliseconds_per_row is None else f"{entry.milliseconds_per_row:,.2f}",
            figure(entry.test[name]),
        ]
        for format_name, entry in entries.items()
        if isinstance(entry, Written) and entry.bytes and entry.test
    ]
    return [["File", "MB", "ms per row", task.scores[name].title], *rows]
