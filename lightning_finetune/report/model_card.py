"""The README.md of a folder for transformers. It quotes no row, and names no folder of this machine."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_finetune.report.figures import interval_lines, score_table
from lightning_finetune.tasks import MultiLabel, Regression, Task

_MOST_LABELS = 50


def model_name(model: Mapping[str, Any]) -> str:
    """From the model's settings: a hub name, the last parts of a path, or else the name of its function."""
    name = model.get("name") or model.get("default_encoder")
    if not isinstance(name, str):
        return str(model["_target_"]).rpartition(".")[2]
    path = Path(name)
    if not path.exists():
        return name
    parts = path.resolve().parts
    # These say nothing by themselves.
    first = max((at for at, part in enumerate(parts) if part not in ("model", "model.pt", "hf")), default=0)
    return "/".join(parts[first:])


def model_card(result: Mapping[str, Any], task: Task) -> str:
    facts, model = result["data"], result["config"]["model"]
    base, path = model_name(model), result["config"]["data"].get("path")
    pipeline = "token-classification" if task.tags_words else "text-classification"
    metadata = {"library_name": "transformers", "pipeline_tag": pipeline, "tags": ["lightning-finetune"]}
    if not Path(model.get("name") or "").exists():
        metadata["base_model"] = base
    source = _plain(Path(path).name) if path else "the Amazon fine-food reviews"
    revision = f" at revision {_plain(model['revision'])}" if model.get("revision") else ""
    adapters = f", with LoRA of rank {model['lora_rank']} merged into the weights" if model.get("lora_rank") else ""
    splits = ", ".join(f"{count:,} {split}" for split, count in facts["splits"].items())
    paragraphs = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in metadata.items()), "---"]),
        f"# {_plain(base)}, fine-tuned on {source}",
        f"The base model is {_plain(base)}{revision}. It was trained for the task `{task.name}` in "
        f"{result['training']['steps']:,} steps{adapters}. The base model's license holds for these weights too.",
        "## Use",
        _usage(pipeline, task, is_pair=isinstance(facts["text_column"], list)),
        "## Data",
        f"The rows of {source}: {splits}. {_labels(task)}",
        "## Scores",
        _table(score_table(result, task)),
        *interval_lines(result, task),
        "## Limits",
        "\n".join(f"- {line}" for line in _limits(result, task)),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _usage(pipeline: str, task: Task, *, is_pair: bool) -> str:
    row = '{"text": "The first text.", "text_pair": "The second."}' if is_pair else '"A text."'
    options = 'aggregation_strategy="simple"' if task.tags_words else "truncation=True"
    if isinstance(task, MultiLabel):
        options += ", top_k=None"
    code = (
        f'from transformers import pipeline\n\nmodel = pipeline("{pipeline}", "THIS_FOLDER")\nmodel({row}, {options})'
    )
    return f"```python\n{code}\n```"


def _labels(task: Task) -> str:
    if isinstance(task, Regression):
        return f"The `score` of an answer is the {_plain(task.labels[0])}, in the unit of that column."
    more = f", and {len(task.labels) - _MOST_LABELS:,} more" if len(task.labels) > _MOST_LABELS else ""
    return f"The labels: {', '.join(map(_plain, task.labels[:_MOST_LABELS]))}{more}."


def _limits(result: Mapping[str, Any], task: Task) -> list[str]:
    length = result["data"]["max_length"]
    lines = [
        "The scores are from one run, on rows like the training rows. Other topics and languages may fare worse.",
        "It has not been tested for bias, or against texts that are written to mislead it.",
        f"It was trained on at most {length} tokens at a time, and the pipeline as called above cuts a text there.",
    ]
    if isinstance(task, MultiLabel):
        pairs = ", ".join(
            f"{_plain(name)} {least:.2f}" for name, least in zip(task.labels, task.thresholds, strict=True)
        )
        lines.append(f"The pipeline applies no thresholds. For the scores above, a label counts from: {pairs}.")
    if task.tags_words:
        lines.append("The scores take each word's tag from its first token, and the pipeline tags every token.")
    return lines


def _table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def _plain(text: str) -> str:
    """Users' text stays text in Markdown."""
    return re.sub(r"[\\`*\[\]<>|#&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
