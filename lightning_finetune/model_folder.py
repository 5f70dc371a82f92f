"""The files that lie beside model.pt in a model folder. Reading them needs no torch."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_finetune.atomic import write_text
from lightning_finetune.errors import ConfigError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

FORMAT_VERSION = 1
FILE_OF_FORMAT = {"torchscript": "model.pt", "onnx": "model.onnx", "pt2": "model.pt2"}
TEXT_CLASSIFICATION = "text-classification"

_NAME_THE_FOLDER = "Name the model/ folder that a run leaves in its output_dir."
_COPY_AGAIN = "Copy the model folder again from the run that made it."

# Without modelMaxLength, DJL cuts texts at 512 tokens whatever maxLength says.
_DJL_PROPERTIES = """\
engine=PyTorch
option.modelName=model
option.mapLocation=true
translatorFactory=ai.djl.huggingface.translator.TextClassificationTranslatorFactory
maxLength={max_length}
modelMaxLength={max_length}
"""


def write_model_config(folder: str | os.PathLike[str], *, task: str, labels: Sequence[str], **more: Any) -> None:
    """Write config.json. `labels` are in the order of the model's outputs, and `more` holds JSON values."""
    config: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "task": task,
        "id2label": {str(index): label for index, label in enumerate(labels)},
        "label2id": {label: index for index, label in enumerate(labels)},
    }
    if len(config["label2id"]) < len(labels):
        raise ValueError(f"Each label must be there once, got {list(labels)}.")
    if taken := sorted(config.keys() & more.keys()):
        raise ValueError(f"config.json sets {', '.join(taken)} by itself.")
    write_text(Path(folder) / "config.json", json.dumps(config | more, indent=2, ensure_ascii=False) + "\n")


def read_model_config(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """The contents of config.json, and "labels": a list in the order of the model's outputs."""
    path = _find_config(Path(folder))
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"Cannot read '{path}': {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"'{path}' is not valid JSON: {error}.\n{_COPY_AGAIN}") from error

    version = config.get("format_version") if isinstance(config, dict) else None
    if not isinstance(version, int):
        raise ConfigError(f"'{path}' has no format_version, so it is another program's.\n{_NAME_THE_FOLDER}")
    if version > FORMAT_VERSION:
        raise ConfigError(
            f"'{path}' has format {version}, and this lightning-finetune reads up to format {FORMAT_VERSION}.\n"
            "Upgrade lightning-finetune."
        )
    if not isinstance(config.get("task"), str):
        raise ConfigError(f"'{path}' names no task.\n{_COPY_AGAIN}")
    return config | {"labels": _labels_in_order(config.get("id2label"), path)}


def write_text_model_files(
    folder: str | os.PathLike[str],
    *,
    tokenizer: "Tokenizer",
    labels: Sequence[str],
    max_length: int,
    pad_token_id: int,
    **more: Any,
) -> None:
    """Write what a client needs beside model.pt to classify raw text. `tokenizer` is left as it is."""
    pad_token = tokenizer.id_to_token(pad_token_id)
    if pad_token is None:
        raise ValueError(f"The tokenizer has no token with pad_token_id={pad_token_id}.")
    served = type(tokenizer).from_str(tokenizer.to_str())
    served.enable_truncation(max_length, direction=(tokenizer.truncation or {}).get("direction", "right"))
    served.enable_padding(pad_id=pad_token_id, pad_token=pad_token)

    write_text(Path(folder) / "tokenizer.json", served.to_str())
    write_text(Path(folder) / "serving.properties", _DJL_PROPERTIES.format(max_length=max_length))
    write_model_config(
        folder, task=TEXT_CLASSIFICATION, labels=labels, max_length=max_length, pad_token_id=pad_token_id, **more
    )


def _find_config(folder: Path) -> Path:
    path = folder / "config.json"
    if path.is_file():
        return path
    if not folder.exists():
        raise ConfigError(f"The model folder '{folder}' does not exist.\n{_NAME_THE_FOLDER}")
    for meant in (folder / "model",) if folder.is_dir() else (folder.parent,):
        if (meant / "config.json").is_file():
            raise ConfigError(f"'{folder}' is not a model folder.\nUse '{meant}'.")
    raise ConfigError(f"'{folder}' is not a model folder: it holds no config.json.\n{_NAME_THE_FOLDER}")


def _labels_in_order(id2label: Any, path: Path) -> list[str]:
    if isinstance(id2label, dict):
        labels: list[Any] = [id2label.get(str(index)) for index in range(len(id2label))]
        if all(isinstance(label, str) for label in labels):
            return labels
    raise ConfigError(f'id2label in \'{path}\' must give a label for each of "0", "1" and so on.\n{_COPY_AGAIN}')
