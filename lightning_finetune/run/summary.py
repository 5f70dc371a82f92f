"""What a run tells of itself: its result, what a sweep compares, and the lines that it prints."""

import hashlib
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_finetune.data.holding_out import FOLDS
from lightning_finetune.data.task import TaskData
from lightning_finetune.markup import thinned
from lightning_finetune.model_folder import FILE_OF_FORMAT
from lightning_finetune.report.figures import aligned, file_table, folds_lines, interval_lines, score_table
from lightning_finetune.report.result import Judged, RunResult, Scoring, TrainingFacts, Written
from lightning_finetune.report.sweep import JobSummary
from lightning_finetune.report.verdict import verdict_lines
from lightning_finetune.run.machine.devices import Hardware
from lightning_finetune.run.output import OutputFolder
from lightning_finetune.run.training import Training
from lightning_finetune.tasks import Task
from lightning_finetune.wording import listing

_MOST_REASONS = 3
_MOST_COLUMNS = 30


def result_of(
    training: Training, earlier_exports: Mapping[str, Written], warnings: Sequence[str], config: Mapping[str, Any]
) -> RunResult:
    """With no intervals and no baselines yet."""
    history, best = training.history, training.best
    return RunResult(
        data=training.data.summary(),
        test=training.module.scores,
        intervals={},
        baselines={},
        warnings=list(warnings),
        validation=best.scores,
        scoring=_scoring(training),
        training=TrainingFacts(
            steps=len(history.losses),
            best_step=best.step,
            weights="start" if best.step == 0 else "best" if best.chooses and best.step else "last",
            stopped_early=training.stopper.has_stopped,
            skipped_steps=training.collector.skipped_steps,
            repaired=list(training.cloner.repaired),
            precision=training.precision,
        ),
        speed={"train_rows_per_second": history.rows_per_second},
        export={**earlier_exports, **{name: export.entry() for name, export in training.exports.items()}},
        config=config,
    )


def _scoring(training: Training) -> Scoring:
    module, folds_run = training.module, len(training.data.folds)
    if folds_run:
        return Scoring("cross_validation", len(module.rows), FOLDS, folds_run, module.calibrated_on)
    return Scoring("held_out", len(module.rows), 0, 0, module.calibrated_on)


def for_a_sweep(training: Training, warnings: int) -> JobSummary:
    data, history = training.data, training.history
    name, score = next(iter(data.learning_task.scores.items()))
    source = data.sources.get("validation", data.sources["train"]).name
    return JobSummary(
        score=name,
        title=score.title,
        higher_is_better=score.higher_is_better,
        validation=training.best.scores,
        test=training.module.scores,
        split=hashlib.sha256(ascii(source).encode() + data.rows_for_baselines().to_choose_on.tobytes()).hexdigest(),
        losses=thinned(history.losses),
        curve=[(each["step"], each[name]) for each in history.validations if each[name] is not None],
        steps=len(history.losses),
        rows_per_second=history.rows_per_second,
        warnings=warnings,
        report=str(training.folder.report.absolute()),
    )


def data_lines(data: TaskData) -> str:
    facts = data.summary()
    splits = ", ".join(f"{count:,} {split}" for split, count in facts["splits"].items())
    if data.folds:
        splits = (
            f"all train, and cross-validation scores {len(data.scored_rows):,} in {len(data.folds)} of {FOLDS} folds"
        )
    columns = [f"{kind} {facts[f'{kind}_column']!r}" for kind in ("text", "label") if f"{kind}_column" in facts]
    lines = [
        f"Read {facts['rows_read']:,} rows of {data.sources['train'].name}: {splits}.",
        f"  Task: {facts['task']}. {data.learning_task.describe(data.row_targets)}",
        f"  Columns: {', '.join(columns)}.",
    ]
    if facts["unused_columns"]:
        lines.append(f"  Not used: {listing(facts['unused_columns'], _MOST_COLUMNS)}.")
    lines += [f"  {remark}" for remark in data.holding_out.remarks()]
    if not (data.folds or data.has_rows_to_choose_on()):
        lines.append("  With so few validation rows, the last weights are kept.")
    if facts.get("rows_truncated"):
        lines.append(f"  Truncated to {facts['max_length']} tokens: {facts['rows_truncated']:,}.")
    if facts.get("rows_in_windows"):
        lines.append(f"  Over {facts['max_length']} tokens, and so read in windows: {facts['rows_in_windows']:,}.")
    for source in data.source_files():
        reasons = Counter(row.reason for row in source.dropped)
        for reason, count in reasons.most_common(_MOST_REASONS):
            line = next(row.line for row in source.dropped if row.reason == reason)
            lines.append(f"  Dropped {count:,} from {source.name}, first at line {line}: {reason}.")
        if others := sum(count for _, count in reasons.most_common()[_MOST_REASONS:]):
            lines.append(f"  Dropped {others:,} from {source.name} for other reasons.")
    return "\n".join(lines)


def start_line(hardware: Hardware, precision: str, folder: OutputFolder) -> str:
    place = hardware.accelerator.upper()
    if hardware.is_distributed:
        place = f"{len(hardware.devices) * hardware.nodes} x {place} with {hardware.strategy}"
    return f"Training on {place}, precision {precision.partition('-')[0]}, into {folder.root}"


def _evidence(entry: Written) -> str:
    if isinstance(entry, Judged):
        return f"gives the model's answer for {entry.agreement:.1%} of the test rows"
    return f"verified to {entry.max_difference:.0e}"


def end_lines(result: RunResult, task: Task, folder: OutputFolder) -> str:
    lines = ["", *verdict] if (verdict := verdict_lines(result, task)) else []
    lines += ["", aligned(score_table(result, task), text_columns=1), *interval_lines(result, task)]
    lines += [*folds_lines(result), ""]
    if len(files := file_table(result.export, task)) > 2:
        lines += [aligned(files, text_columns=1), ""]
    lines += [f"Report   {folder.report}"] if folder.report.exists() else []
    lines.append(f"Figures  {folder.result}")
    rows = {"Answers": folder.test_predictions, "Doubts": folder.doubtful_labels}
    lines += [f"{title:<9}{file}" for title, file in rows.items() if file.exists()]
    exported = {name: entry for name, entry in result.export.items() if isinstance(entry, Written)}
    for name, entry in exported.items():
        lines.append(f"Model    {folder.model / FILE_OF_FORMAT[name]} ({_evidence(entry)})")
    if exported:
        lines.append(f"Next     lightning-finetune-predict {shlex.quote(str(folder.model))} FILE --output answers.csv")
    else:
        lines.append(f"Weights  {folder.best_checkpoint.parent}")
    return "\n".join(lines)
