"""The files that lie beside model.pt in a model folder. Reading them needs no torch."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_finetune.errors import ConfigError
from lightning_finetune.own_files import checksum, stored_json, write_text

FORMAT_VERSION = 3
# Prediction takes the first that a folder has.
FILE_OF_FORMAT = {
    "torchscript": "model.pt",
    "onnx": "model.onnx",
    "pt2": "model.pt2",
    "huggingface": "hf",
    "onnx_int8": "model.int8.onnx",
}
_FILES_FOR_TRANSFORMERS = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "README.md")
# Format 1 had one task, under a name that told the inputs too.
_INPUTS_IN_FORMAT_1 = {"text-classification": "text", "tabular-classification": "table", "classification": None}

_NAME_THE_FOLDER = "Name the model/ folder that a run leaves in its output_dir."
COPY_AGAIN = "Copy the model folder again from the run that made it."


def write_model_config(
    folder: str | os.PathLike[str], *, task: str, labels: Sequence[str], inputs: str | None = None, **more: Any
) -> None:
    """Write config.json. `labels` are in the order of the model's outputs, and `more` holds JSON values.

    `inputs` names the encoder, and is None where only a DataModule of the user's own can make the model's inputs.
    """
    config: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "task": task,
        "inputs": inputs,
        "id2label": {str(index): label for index, label in enumerate(labels)},
        "label2id": {label: index for index, label in enumerate(labels)},
    }
    if len(config["label2id"]) < len(labels):
        raise ValueError(f"Each label must be there once, got {list(labels)}.")
    if taken := sorted(config.keys() & more.keys()):
        raise ValueError(f"config.json sets {', '.join(taken)} by itself.")
    _write_config(Path(folder), config | more)


def _write_config(folder: Path, config: Mapping[str, Any]) -> None:
    write_text(folder / "config.json", json.dumps(config, indent=2, ensure_ascii=False) + "\n")


def read_model_config(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """The contents of config.json, in today's format, and "labels": a list in the order of the model's outputs."""
    path = _find_config(Path(folder))
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"Cannot read '{path}': {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"'{path}' is not valid JSON: {error}.\n{COPY_AGAIN}") from error

    version = config.get("format_version") if isinstance(config, dict) else None
    if not isinstance(version, int):
        is_within = path.parent.name == FILE_OF_FORMAT["huggingface"] and is_model_folder(path.parents[1])
        advice = f"Use '{path.parents[1]}', with the format huggingface." if is_within else _NAME_THE_FOLDER
        raise ConfigError(f"'{path}' has no format_version, so it is another program's.\n{advice}")
    if version > FORMAT_VERSION:
        raise ConfigError(
            f"'{path}' has format {version}, and this lightning-finetune reads up to format {FORMAT_VERSION}.\n"
            "Upgrade lightning-finetune."
        )
    if not isinstance(config.get("task"), str):
        raise ConfigError(f"'{path}' names no task.\n{COPY_AGAIN}")
    if not isinstance(config.get("files", {}), dict):
        raise ConfigError(f"files in '{path}' must give a checksum for each name.\n{COPY_AGAIN}")
    config = {"inputs": None} | config | {"labels": _labels_in_order(config.get("id2label"), path)}
    return _from_format_1(config, path.parent) if version == 1 else config


def _from_format_1(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Format 2 needs no such step. It only lacks keys, and each reader of those has a default."""
    if config["task"] in _INPUTS_IN_FORMAT_1:
        config |= {"task": "classification", "inputs": _INPUTS_IN_FORMAT_1[config["task"]]}
    if "score_names" in config or folder.resolve().name != "model":
        return config
    # The first release did not store how labels are read and scored, but the result.json of its run has that.
    result = stored_json(folder.resolve().parent / "result.json")
    try:
        facts = {
            "score_names": list(result["test"]),
            "label_column": result["data"]["label_column"],
            "positive_from": result["config"]["data"].get("positive_from"),
        }
        return facts | config if list(result["data"]["classes"]) == config["labels"] else config
    except (LookupError, TypeError, AttributeError):
        return config


def is_model_folder(folder: Path) -> bool:
    """Whether a run of ours wrote it. transformers' folders have a config.json too."""
    return "format_version" in _stored_config(folder)


def complete_config(folder: Path, files: Iterable[Path], **facts: Any) -> None:
    """Add to config.json the checksum of each of `files`, and those of `facts` that it lacks."""
    if is_model_folder(folder):
        config = _stored_config(folder)
        checksums = {_name_in(folder, file): checksum(file) for file in sorted(files) if file != folder / "config.json"}
        missing = {key: value for key, value in facts.items() if key not in config}
        _write_config(folder, config | missing | {"files": checksums})


def add_to_config(folder: Path, **facts: Any) -> None:
    _write_config(folder, _stored_config(folder) | facts)


def files_in(path: Path) -> list[Path]:
    """The file itself, or those of a folder and of all folders within."""
    return [each for each in (path, *sorted(path.rglob("*"))) if each.is_file()]


def places_of(path: Path) -> list[Path]:
    """Where the files of one format go."""
    is_folder = path.name == FILE_OF_FORMAT["huggingface"]
    return [path / name for name in _FILES_FOR_TRANSFORMERS] if is_folder else [path]


def exported_files(path: Path) -> list[Path]:
    """Those that are there of one format, without any that the user has put into hf/."""
    return list(filter(Path.is_file, places_of(path)))


def listed_files(folder: Path) -> dict[Path, str]:
    """The files that config.json lists and that are there, each with the checksum that it should have."""
    listed = _stored_config(folder).get("files")
    if not isinstance(listed, dict):
        return {}
    return {file: listed[name] for file in files_in(folder) if (name := _name_in(folder, file)) in listed}


def intact_files(folder: Path) -> list[Path]:
    """Those that are as config.json lists them or, if it lists none, all exported files."""
    if (config := _stored_config(folder)) and "files" not in config:
        return [file for name in FILE_OF_FORMAT.values() for file in exported_files(folder / name)]
    return [file for file, expected in listed_files(folder).items() if checksum(file) == expected]


def formats_in(folder: Path, config: Mapping[str, Any]) -> list[str]:
    """Those that are there. A file that the folder's list lacks is left over from another run."""
    listed = {name.partition("/")[0] for name in config.get("files", FILE_OF_FORMAT.values())}
    return [name for name, file in FILE_OF_FORMAT.items() if file in listed and (folder / file).exists()]


def require_intact(folder: Path, config: Mapping[str, Any], name: str) -> None:
    """Compare a file, or those of a folder, with the list. The first release wrote none."""
    for listed, expected in config.get("files", {}).items():
        # A model card is there to be edited.
        if listed.partition("/")[0] != name or listed.endswith(".md"):
            continue
        try:
            is_intact = checksum(folder / listed) == expected
        except OSError as error:
            raise ConfigError(f"Cannot read '{folder / listed}': {error.strerror}.\n{COPY_AGAIN}") from error
        if not is_intact:
            raise ConfigError(
                f"'{folder / listed}' is damaged, or from another run: its checksum is not that in config.json.\n"
                f'{COPY_AGAIN} If you changed the file on purpose, remove "files" from config.json.'
            )


def _name_in(folder: Path, file: Path) -> str:
    return file.relative_to(folder).as_posix()


def _stored_config(folder: Path) -> dict[str, Any]:
    return stored_json(folder / "config.json")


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
    raise ConfigError(f'id2label in \'{path}\' must give a label for each of "0", "1" and so on.\n{COPY_AGAIN}')
