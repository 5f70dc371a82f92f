"""The README.md of a folder for transformers. It quotes no row, and names no folder of this machine."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_finetune.reading.columns import as_list
from lightning_finetune.report.figures import folds_lines, interval_lines, score_table
from lightning_finetune.report.result import RunResult
from lightning_finetune.tasks import Task

_MOST_LABELS = 50


def model_name(model: Mapping[str, Any]) -> str:
    """From the model's settings: a hub name, the last parts of a path, or else the name of its function."""
    name = model.get("name") or model.get("default_encoder")
    if not isinstance(name, str):
        return str(model["_target_"]).rpartition(".")[2]
    path = Path(name)
    if not (path.exists() or path.is_absolute()):
        return name
    parts = path.resolve().parts
    # These say nothing by themselves.
    first = max((at for at, part in enumerate(parts) if part not in ("model", "model.pt", "hf")), default=0)
    return "/".join(parts[first:])


def model_card(result: RunResult, task: Task, *, takes_padding: bool, has_windows: bool = False) -> str:
    facts, model = result.data, result.config["model"]
    base, path = model_name(model), result.config["data"].get("path")
    pipeline = task.pipeline
    assert pipeline is not None
    code = pipeline.card_code("THIS_FOLDER", is_pair=isinstance(facts["text_column"], list))
    metadata = {"library_name": "transformers", "pipeline_tag": pipeline.name, "tags": ["lightning-finetune"]}
    if not Path(model.get("name") or "").exists():
        metadata["base_model"] = base
    source = _listed([Path(str(each)).name for each in as_list(path)]) or "the Amazon fine-food reviews"
    revision = f" at revision {_plain(model['revision'])}" if model.get("revision") else ""
    adapters = f", with LoRA of rank {model['lora_rank']} merged into the weights" if model.get("lora_rank") else ""
    splits = ", ".join(f"{count:,} {split}" for split, count in facts["splits"].items())
    paragraphs = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in metadata.items()), "---"]),
        f"# {_plain(base)}, fine-tuned on {source}",
        f"The base model is {_plain(base)}{revision}. It was trained for the task `{task.name}` in "
        f"{result.training.steps:,} steps{adapters}. The base model's license holds for these weights too.",
        "## Use",
        f"```python\n{code}\n```",
        "## Data",
        f"The rows of {source}: {splits}. {pipeline.about_labels.format(_listed(task.labels))}",
        "## Scores",
        _table(score_table(result, task)),
        *interval_lines(result, task),
        *folds_lines(result),
        "## Limits",
        "\n".join(f"- {line}" for line in _limits(facts, pipeline.limits, takes_padding, has_windows)),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _listed(labels: Sequence[str]) -> str:
    more = f", and {len(labels) - _MOST_LABELS:,} more" if len(labels) > _MOST_LABELS else ""
    return ", ".join(map(_plain, labels[:_MOST_LABELS])) + more


def _limits(facts: Mapping[str, Any], of_the_task: Sequence[str], takes_padding: bool, has_windows: bool) -> list[str]:
    lines = [
        "The scores are from one run, on rows like the training rows. Other topics and languages may fare worse.",
        "It has not been tested for bias, or against texts that are written to mislead it.",
        f"It sees at most {facts['max_length']} tokens at a time.",
        *of_the_task,
    ]
    if has_windows:
        lines.append(
            "The code above cuts a longer text there, and never sees its end. The scores are those of "
            "lightning-finetune's `Predictor`, which reads on in windows. Rows of the data that are so long: "
            f"{facts['rows_in_windows']:,}."
        )
    if not takes_padding:
        lines.append("transformers lets the padding sway this architecture, so give the pipeline no `batch_size`.")
    return lines


def _table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def _plain(text: str) -> str:
    """Users' text stays text in Markdown."""
    return re.sub(r"[\\`*\[\]<>|#&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
