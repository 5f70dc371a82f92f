"""The folder for transformers: the weights, the tokenizer and a model card, checked through `pipeline`."""

import json
import secrets
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_finetune.data.encoder import Encoder
from lightning_finetune.data.task import TaskData
from lightning_finetune.data.text import TextData
from lightning_finetune.data.text.encoder import SEPARATOR, truncated
from lightning_finetune.data.text.words import WordsEncoder
from lightning_finetune.errors import ConfigError, ExportError
from lightning_finetune.export.model.reference import TOLERANCE
from lightning_finetune.model_folder import FILE_OF_FORMAT, files_in
from lightning_finetune.models.classifiers import NativeClassifier
from lightning_finetune.models.lineage import FINE_TUNED_KEY
from lightning_finetune.models.padding import leaks_unless_sealed, reads_last_column
from lightning_finetune.models.saved import open_run
from lightning_finetune.models.starting_points import Layer
from lightning_finetune.own_files import STAGING_PREFIX, atomic_path, remove
from lightning_finetune.report.model_card import model_card
from lightning_finetune.report.result import RunResult, Verified
from lightning_finetune.run.formats import pipeline_worker
from lightning_finetune.run.output import OutputFolder
from lightning_finetune.run.task_module import TaskModule
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.scores import softmax

_ROWS_TO_CHECK = 9
# transformers' memory for a pair grows with the product of the texts' lengths.
_MOST_CHARACTERS_PER_TOKEN = 20
_PATIENCE_SECONDS = 900
_USUAL_TOKENS = {
    "unk_token": ("[UNK]", "<unk>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
}


def require_native(model: nn.Module, data: TaskData) -> None:
    if not isinstance(model, NativeClassifier) or not isinstance(data, TextData):
        raise ConfigError(
            "export.formats has huggingface, but transformers can load only its own encoders under their native head.\n"
            "Use +experiment=bert_reviews or bert_reviews_lora, with no model.head=mean, or leave the format out."
        )
    if data.learning_task.pipeline is None:
        raise ConfigError(
            f"transformers has no pipeline for the task {data.learning_task.name}. Leave huggingface out."
        )


def export_huggingface(folder: OutputFolder, data: TaskData, module: TaskModule, result: RunResult) -> Verified:
    assert isinstance(data, TextData)
    task, target = data.learning_task, folder.model / FILE_OF_FORMAT["huggingface"]
    model = open_run(folder.root).model
    texts = _texts_to_check(data)
    expected = [_estimate(model, data, text) for text in texts]
    encoder = _encoder_of_card(data)
    reference = task.pipeline and task.pipeline.reference
    spans = [reference(task, *_by_windows(model, encoder, text)) for text in texts] if reference else None
    model.network.config.update(_keys_for_readers(encoder, task))
    takes_padding = not (data.is_scored_unpadded or leaks_unless_sealed(model.network.config))
    # transformers knows nothing of standard scores, so the last layer gives the number in the file's unit.
    Layer(model.head.weight, model.head.bias).scaled(*task.output_scale).write_to(model.head)
    staging = folder.model / f"{STAGING_PREFIX}{secrets.token_hex(6)}"
    try:
        _save(model.network, staging)
        _save_tokenizer(data, staging, "left" if reads_last_column(model.network) else "right")
        card = model_card(result, task, takes_padding=takes_padding, has_windows=bool(data.row_layout.windows))
        (staging / "README.md").write_text(card, encoding="utf-8", errors="replace")
        answers = _run_card(staging, data, texts)
        difference = _compare([each["scores"] for each in answers], expected, data)
        if not difference <= TOLERANCE:
            raise ExportError(
                f"transformers' pipeline differs from the model by {difference:.1e}, so {target} is not written.\n"
                "Use another of export.formats, or another model.name."
            )
        if spans is not None and spans != [each["answer"] for each in answers]:
            raise ExportError(
                f"The model card's code finds other spans than the model, so {target} is not written.\n"
                "Use another of export.formats, or another model.name."
            )
        written = [target / file.name for file in files_in(staging)]
        # Without config.json the folder does not load, so that comes last.
        remove(target / "config.json")
        for file in sorted(written, key=lambda file: file.name == "config.json"):
            with atomic_path(file) as scratch:
                shutil.move(staging / file.name, scratch)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    varied = [f"the text: {len(texts)} rows from the shortest to the longest"]
    return Verified("save_pretrained", difference, varied, not_varied=[])


def _encoder_of_card(data: TextData) -> Encoder:
    """A resumed tagger of the release c256e4d has no pattern of words, and learned on words between spaces."""
    encoder = data.row_encoder
    return (
        replace(encoder, word_pattern=encoder.word_pattern or r"\S+") if isinstance(encoder, WordsEncoder) else encoder
    )


def _keys_for_readers(encoder: Encoder, task: Task) -> dict[str, Any]:
    """What the card's code and sentence-transformers look up in config.json."""
    if isinstance(encoder, WordsEncoder):
        return {"word_pattern": encoder.word_pattern}
    activation = task.pipeline and task.pipeline.activation
    return task.pipeline_config() | {
        "sentence_transformers": {"activation_fn": activation},
        "sbert_ce_default_activation_function": activation,
    }


def _save(network: Any, folder: Path) -> None:
    from safetensors import SafetensorError
    from transformers import logging

    logging.disable_progress_bar()
    setattr(network.config, FINE_TUNED_KEY, "lightning-finetune")
    try:
        network.save_pretrained(folder)
    except SafetensorError as error:  # It has its own class for a full disk too.
        raise ExportError(f"Cannot write the weights for transformers: {error}") from error
    # safetensors makes its files for their owner only.
    for file in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", file)


def _save_tokenizer(data: TextData, folder: Path, padding_side: str) -> None:
    """The very tokenizer of the run, under the class name that transformers 4 and 5 both take as it is."""
    backend = data.tokenizer.backend
    backend.save(str(folder / "tokenizer.json"), pretty=False)
    # To name any other token would make it special, and so change the ids of texts.
    special = data.tokenizer.marks()
    candidates = _USUAL_TOKENS | {"pad_token": (backend.id_to_token(data.tokenizer.pad_token_id),)}
    segments = ["token_type_ids"] if data.row_encoder.with_segments else []
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": data.max_length,
        "padding_side": padding_side,
        # transformers 4 sets the tokenizer to this, whatever tokenizer.json says.
        "add_prefix_space": getattr(backend.pre_tokenizer, "add_prefix_space", False),
        "model_input_names": ["input_ids", "attention_mask", *segments],
        **{role: token for role, tokens in candidates.items() for token in tokens if token in special},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _texts_to_check(data: TextData) -> list[str]:
    assert data.lengths is not None
    examples = data.lengths.argsort(kind="stable")
    rows = data.row_layout.rows_of(examples[np.linspace(0, len(examples) - 1, _ROWS_TO_CHECK).astype(np.int64)])
    texts = [data.describe(row) if data.per_token else data.texts[row] for row in rows.tolist()]
    most = _MOST_CHARACTERS_PER_TOKEN * data.max_length
    return [SEPARATOR.join(part[:most] for part in text.split(SEPARATOR)) for text in texts]


def _estimate(model: nn.Module, data: TextData, text: str) -> np.ndarray:
    """For tagging, the probabilities at each token of the text."""
    task = data.learning_task
    with torch.no_grad():
        if data.per_token:
            ids = torch.tensor([truncated(data.tokenizer.backend.encode(text), data.max_length).ids])
            return softmax(model(ids, torch.ones_like(ids))[0].double().numpy())
        # The pipeline cuts a long text, as the card says.
        inputs = replace(data.row_encoder, window_length=None).encode([text]).inputs(np.arange(1))
        factor, offset = task.output_scale
        return task.estimates(model(*map(torch.from_numpy, inputs)).double().numpy() * factor + offset).reshape(-1)


def _by_windows(model: nn.Module, encoder: Encoder, text: str) -> tuple[np.ndarray, Any]:
    """The outputs for a whole text, and the text as the encoder understood it."""
    rows = encoder.encode([text])
    with torch.no_grad():
        batches = [
            (some, model(*map(torch.from_numpy, rows.inputs(some))).numpy()) for some in rows.batches(np.arange(1))
        ]
    return rows.by_row(batches)[1][0], rows.understood(0)


def _run_card(folder: Path, data: TextData, texts: list[str]) -> list[Any]:
    pipeline, is_pair = data.learning_task.pipeline, data.row_encoder.is_pair
    assert pipeline is not None
    code = pipeline.card_code(str(folder.absolute()), is_pair=is_pair)
    options: dict[str, Any] = {"ignore_labels": []} if data.per_token else {"top_k": None, "truncation": True}
    pairs = (dict(zip(("text", "text_pair"), text.split(SEPARATOR), strict=True)) for text in texts)
    return _in_another_process({"code": code, "options": options, "rows": list(pairs) if is_pair else texts})


def _in_another_process(request: dict[str, Any]) -> list[Any]:
    with tempfile.TemporaryDirectory() as scratch:
        question, answer = Path(scratch, "request.json"), Path(scratch, "answers.json")
        question.write_text(json.dumps(request), encoding="utf-8")
        start = "import runpy, sys; sys.path[:] = sys.argv[4:]; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
        command = [sys.executable, "-c", start, pipeline_worker.__file__, *map(str, [question, answer, *sys.path])]
        try:
            done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            raise ExportError(f"transformers' pipeline gave no answer in {_PATIENCE_SECONDS} s.") from None
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {done.returncode}"
            raise ExportError(f"transformers' pipeline fails on the exported folder: {cause}")
        return list(json.loads(answer.read_text(encoding="utf-8")))


def _compare(answers: list[Any], expected: list[np.ndarray], data: TextData) -> float:
    """The largest difference. That of a number is relative to the size of the labels."""
    task, gaps = data.learning_task, [0.0]
    place = {label: index for index, label in enumerate(task.labels)}
    for answer, estimate in zip(answers, expected, strict=True):
        for item in answer:
            if data.per_token:
                line = estimate[item["index"]]
                gaps += [line.max() - item["score"], line[place[item["entity"]]] - item["score"]]
            else:
                gaps.append(estimate[place[item["label"]]] - item["score"])
    return float(np.abs(gaps).max() / max(map(abs, task.output_scale)))
