"""A finished model's scores and report on a labelled file."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lightning_finetune.console import progress_bar
from lightning_finetune.data.baselines import Baseline, Rows, constant_baseline, restored_constant
from lightning_finetune.data.labelled_rows import FileToScore
from lightning_finetune.data.trained_rows import TrainedRows
from lightning_finetune.errors import ConfigError, FineTuneError, FineTuneWarning
from lightning_finetune.own_files import is_evaluation, require_replaceable
from lightning_finetune.prediction.scored_file import read_to_score
from lightning_finetune.prediction.served import Cuts, ServedModel
from lightning_finetune.report.figures import aligned, interval_lines, score_table
from lightning_finetune.report.page import write_report
from lightning_finetune.report.result import EvaluationResult, write_result
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.resampling import intervals
from lightning_finetune.tasks.sections import Tested


def evaluate(model: ServedModel, file: FileToScore, output: Path | None, *, progress: bool) -> EvaluationResult:
    if output is not None:
        _prepare(output)
    with _warnings_noted() as warned:
        rows, parsed, task, targets, unknown = read_to_score(model, file)
        if rows.dropped:
            line, reason = rows.dropped[0]
            message = f"{file.path} has rows that cannot be scored: {len(rows.dropped):,}. At line {line}, {reason}."
            warnings.warn(message, FineTuneWarning, stacklevel=2)
        trained = TrainedRows.of_model_folder(model.folder)
        is_new = ~trained.found_beyond_chance(rows.hashes())
        if known := int((~is_new).sum()):
            warnings.warn(
                f"The model has trained on {known:,} of the {len(is_new):,} rows of {file.path}, which flatters its "
                "scores. Only those on the new rows tell how good it is.",
                FineTuneWarning,
                stacklevel=2,
            )
    cuts = Cuts()
    with progress_bar("Scoring", "row", total=len(parsed), disable=not progress) as bar:
        lines, understood = zip(*model.estimates(parsed, bar.update, cuts), strict=True)
    with _warnings_noted() as later:
        model.warn_of(cuts)
    dropped = len(rows.dropped)
    estimates = _with_unknown(lines, model.task, task)
    constant = _constant_baseline(model, task, targets, list(unknown))
    result = EvaluationResult(
        model={"folder": str(model.folder), "format": model.format, "base": model.config.get("base_model")},
        data={
            "task": task.name,
            "path": str(file.path),
            "rows_read": len(targets) + dropped,
            "rows_dropped": dropped,
            "rows_truncated": cuts.truncated,
            "label_column": rows.label_cells.name,
            **task.facts(targets),
            "unknown_labels": unknown,
            "splits": {"test": len(targets)},
            "rows_trained_before": known if known or trained.is_complete else None,
        },
        test=task.score(targets, estimates),
        test_on_new_rows=task.score(targets[is_new], estimates[is_new]) if known else None,
        intervals=intervals(task, targets, estimates),
        baselines={task.constant_baseline: constant.task.score(targets, constant.estimates)},
        warnings=[*warned, *later],
    )
    if output is not None:
        tested = Tested(targets, estimates, rows.describe, understood.__getitem__)
        base = f" (from {result.model['base']})" if result.model["base"] else ""
        with _writing(output):
            write_result(output / "result.json", result.as_stored(), is_evaluation)
            places = ((file.path.name, *row) for row in rows.dropped)
            write_report(
                output / "report.html", f"{model.path}{base} on {file.path.name}", result, task, tested, places
            )
    return result


def _with_unknown(estimates: Sequence[Any], known: Task, task: Task) -> np.ndarray:
    """The estimates of a model that has the task `known`, with a probability of 0 for the further labels of `task`."""
    if more := len(task.labels) - len(known.labels):
        estimates = [np.concatenate([each, np.zeros((*each.shape[:-1], more))], axis=-1) for each in estimates]
    return task.stacked(estimates)


def _constant_baseline(model: ServedModel, task: Task, targets: np.ndarray, unknown: list[str]) -> Baseline:
    if "constant_baseline" not in model.config:  # An earlier release wrote the folder, so the file's rows stand in.
        every = np.arange(len(targets))
        return constant_baseline(Rows(task, targets, dict.fromkeys(("train", "validation", "test"), every), True))
    known, estimates = restored_constant(model.config["constant_baseline"], model.task, targets)
    return Baseline(known.with_names(unknown), _with_unknown(list(estimates), known, task))


def closing_lines(result: EvaluationResult, task: Task, output: Path | None) -> str:
    lines = [aligned(score_table(result, task), text_columns=1), "", *interval_lines(result, task)]
    if result.data["rows_trained_before"] is None:
        lines.append("It is not known which rows this model has trained on. The scores hold only if these are new.")
    if output is None:
        return "\n".join([*lines, "For a report, add: --output FOLDER"])
    return "\n".join([*lines, f"Report   {output / 'report.html'}", f"Figures  {output / 'result.json'}"])


def _prepare(output: Path) -> None:
    """Before the rows are scored, which can take long."""
    with _writing(output, ConfigError):
        output.mkdir(parents=True, exist_ok=True)
    require_replaceable(output / "result.json", is_evaluation)
    require_replaceable(output / "report.html")


@contextmanager
def _writing(output: Path, kind: type[FineTuneError] = FineTuneError) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"Cannot write to the folder {output}: {error.strerror}. Name another output.") from error


@contextmanager
def _warnings_noted() -> Iterator[list[str]]:
    """Yield a list that gets this package's warnings when the block ends. The caller gets them too."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FineTuneWarning)
        yield messages
    for each in caught:
        warnings.warn(each.message, stacklevel=5)
    messages += dict.fromkeys(str(each.message) for each in caught if each.category is FineTuneWarning)
