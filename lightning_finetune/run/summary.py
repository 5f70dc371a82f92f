"""What a run prints."""

import shlex
from collections import Counter
from collections.abc import Mapping
from typing import Any

from lightning_finetune.data.task import TaskData
from lightning_finetune.model_folder import FILE_OF_FORMAT
from lightning_finetune.report.figures import aligned, file_table, interval_lines, score_table
from lightning_finetune.run.machine.devices import Hardware
from lightning_finetune.run.output import OutputFolder
from lightning_finetune.tasks import Task
from lightning_finetune.wording import listing

_MOST_REASONS = 3


def data_lines(data: TaskData) -> str:
    facts = data.summary()
    splits = ", ".join(f"{count:,} {split}" for split, count in facts["splits"].items())
    columns = [f"{kind} {facts[f'{kind}_column']!r}" for kind in ("text", "label") if f"{kind}_column" in facts]
    lines = [
        f"Read {facts['rows_read']:,} rows of {data.sources['train'].name}: {splits}.",
        f"  Task: {facts['task']}. {data.learning_task.describe(data.row_targets)}",
        f"  Columns: {', '.join(columns)}.",
    ]
    lines += [f"  {remark}" for remark in data.holding_out.remarks()]
    if facts.get("text_columns_left_out"):
        lines.append(f"  Text that is left out: {listing(facts['text_columns_left_out'])}.")
    if not data.has_rows_to_choose_on():
        lines.append("  With so few validation rows, the last weights are kept.")
    if facts.get("rows_truncated"):
        lines.append(f"  Truncated to {facts['max_length']} tokens: {facts['rows_truncated']:,}.")
    for source in data.sources.values():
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


def _evidence(entry: Mapping[str, Any]) -> str:
    if "agreement" in entry:
        return f"gives the model's answer for {entry['agreement']:.1%} of the test rows"
    return f"verified to {entry['max_difference']:.0e}"


def closing_lines(result: Mapping[str, Any], task: Task, folder: OutputFolder) -> str:
    lines = ["", aligned(score_table(result, task), text_columns=1), *interval_lines(result, task), ""]
    if len(files := file_table(result["export"], task)) > 2:
        lines += [aligned(files, text_columns=1), ""]
    lines += [f"Report   {folder.report}"] if folder.report.exists() else []
    lines.append(f"Figures  {folder.result}")
    exported = {name: entry for name, entry in result["export"].items() if "route" in entry}
    for name, entry in exported.items():
        lines.append(f"Model    {folder.model / FILE_OF_FORMAT[name]} ({_evidence(entry)})")
    if exported:
        lines.append(f"Next     lightning-finetune-predict {shlex.quote(str(folder.model))} FILE --output answers.csv")
    else:
        lines.append(f"Weights  {folder.best_checkpoint.parent}")
    return "\n".join(lines)
