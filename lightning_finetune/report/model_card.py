"""The README.md of a folder for transformers. It quotes no row, and names no folder of this machine."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

from lightning_finetune.report.figures import interval_lines, score_table
from lightning_finetune.report.result import RunResult
from lightning_finetune.tasks import MultiLabel, Regression, Task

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


def model_card(result: RunResult, task: Task, *, takes_padding: bool) -> str:
    facts, model = result.data, result.config["model"]
    base, path = model_name(model), result.config["data"].get("path")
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
        f"{result.training.steps:,} steps{adapters}. The base model's license holds for these weights too.",
        "## Use",
        f"```python\n{card_code(task, is_pair=isinstance(facts['text_column'], list))}\n```",
        "## Data",
        f"The rows of {source}: {splits}. {_labels(task)}",
        "## Scores",
        _table(score_table(result, task)),
        *interval_lines(result, task),
        "## Limits",
        "\n".join(f"- {line}" for line in _limits(result, task, takes_padding)),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _labels(task: Task) -> str:
    if isinstance(task, Regression):
        return f"The `score` of an answer is the {_plain(task.labels[0])}, in the unit of that column."
    more = f", and {len(task.labels) - _MOST_LABELS:,} more" if len(task.labels) > _MOST_LABELS else ""
    return f"The labels: {', '.join(map(_plain, task.labels[:_MOST_LABELS]))}{more}."


def _limits(result: RunResult, task: Task, takes_padding: bool) -> list[str]:
    length = result.data["max_length"]
    lines = [
        "The scores are from one run, on rows like the training rows. Other topics and languages may fare worse.",
        "It has not been tested for bias, or against texts that are written to mislead it.",
        f"It sees at most {length} tokens at a time.",
    ]
    if task.tags_words:
        lines.append(
            "The scores are those of the code above. The pipeline alone comes closest with "
            'aggregation_strategy="first", but it cuts words in its own way, and drops the end of a long text.'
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


FOLDER = '"THIS_FOLDER"'

_FOR_ROWS = Template("""\
from transformers import pipeline

model = pipeline("text-classification", $folder, device="cpu")


def answer(row):
    scores = model([row], truncation=True, top_k=None)[0]
    return $answer


print(answer($row))""")

# The same steps as in data/text/words.py.
_FOR_WORDS = Template('''\
from bisect import bisect_left
from itertools import accumulate

from tokenizers import Regex, pre_tokenizers
from transformers import pipeline

model = pipeline("token-classification", $folder, device="cpu")
cutter = pre_tokenizers.Split(Regex(model.model.config.word_pattern), "removed", invert=True)


def tags_of(words):
    """A word gets the tag of its first token. A long text goes through the model in overlapping windows."""
    text, starts = " ".join(words), [0, *accumulate(len(word) + 1 for word in words)]
    tokens = model.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    cuts = [0, *(end for _, end in tokens["offset_mapping"][:-1]), len(text)]
    count, room = len(cuts) - 1, model.tokenizer.model_max_length - model.tokenizer.num_special_tokens_to_add()
    margin, tags = (room // 4 if count > room else 0), {}
    for own in range(0, count, room - 2 * margin):
        places = own - margin, own, own + room - 2 * margin, own + room - margin
        start, own_start, own_end, end = (cuts[min(max(place, 0), count)] for place in places)
        for token in model(text[start:end], ignore_labels=[]):
            at = bisect_left(starts, start + token["end"]) - 1
            if at >= 0 and own_start <= starts[at] < own_end and start + token["start"] < starts[at + 1] - 1:
                tags.setdefault(at, token["entity"])
    return [tags.get(at, "O") for at in range(len(words))]


def answer(text):
    words, spans, inside = cutter.pre_tokenize_str(text), [], None
    for (_, (start, end)), tag in zip(words, tags_of([word for word, _ in words])):
        if tag == inside:
            spans[-1].update(end=end, text=text[spans[-1]["start"] : end])
        elif tag != "O":
            spans.append({"label": tag[2:], "start": start, "end": end, "text": text[start:end]})
        inside = "I" + tag[1:]
    return spans


print(answer("A text."))''')


def card_code(task: Task, *, is_pair: bool) -> str:
    if task.tags_words:
        return _FOR_WORDS.substitute(folder=FOLDER)
    answer = 'scores[0]["score"]' if isinstance(task, Regression) else 'scores[0]["label"]'
    if isinstance(task, MultiLabel):
        answer = '[each["label"] for each in scores if each["score"] >= model.model.config.thresholds[each["label"]]]'
    row = '{"text": "The first text.", "text_pair": "The second."}' if is_pair else '"A text."'
    return _FOR_ROWS.substitute(folder=FOLDER, answer=answer, row=row)
