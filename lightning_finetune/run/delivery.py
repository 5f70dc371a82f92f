"""Completes the model folder after the test: the formats that are made from others, the comparison, the checksums."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lightning_finetune import console
from lightning_finetune.atomic import remove
from lightning_finetune.data.baselines import stored_constant
from lightning_finetune.data.task import TaskData
from lightning_finetune.errors import ConfigError, ExportError
from lightning_finetune.model_folder import FILE_OF_FORMAT, complete_config, exported_files, files_in, intact_files
from lightning_finetune.report.model_card import model_name
from lightning_finetune.run.huggingface import export_huggingface
from lightning_finetune.run.int8 import export_int8
from lightning_finetune.run.output import OutputFolder
from lightning_finetune.run.served_check import check_served
from lightning_finetune.run.task_module import TaskModule


def earlier_exports(folder: OutputFolder) -> dict[str, Any]:
    """The entries of result.json whose files are still intact. Any further training has removed both."""
    try:
        entries = json.loads(folder.result.read_text(encoding="utf-8"))["export"]
        files = {name: exported_files(path) for name, path in _paths(entries, folder).items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}
    intact = set(intact_files(folder.model))
    return {name: entries[name] for name, each in files.items() if each and intact.issuperset(each)}


def seal_model_folder(result: Mapping[str, Any], data: TaskData, folder: OutputFolder) -> None:
    """Write what a client needs beside the exported files, and list them all in config.json."""
    exported = [file for path in _paths(result["export"], folder).values() for file in exported_files(path)]
    if not exported:
        return
    # A finished run that is resumed for another format keeps those that it has.
    kept = intact_files(folder.model)
    before = _versions(folder.model)
    data.write_model_files(folder.model)
    if len((trained := data.trained_rows).hashes):
        trained.save(folder.model if data.rows_are_hard_to_guess else folder.root)
    written = [file for file, version in _versions(folder.model).items() if version != before.get(file)]
    complete_config(folder.model, {*kept, *written, *exported}, **_facts(result["config"], data))


def add_late_formats(result: Mapping[str, Any], data: TaskData, module: TaskModule, folder: OutputFolder) -> None:
    """Those that need the scores. Each gets an entry under "export" of `result`."""
    formats, entries = result["config"]["export"]["formats"], result["export"]
    makers = {
        "huggingface": partial(export_huggingface, folder, data, result),
        "onnx_int8": partial(export_int8, folder.model, data, module.rows, module.estimates),
    }
    for name in filter(formats.__contains__, makers):
        if name == "onnx_int8" and "error" in entries["onnx"]:
            entries[name] = {"error": "The int8 file is made from model.onnx, which could not be written."}
            continue
        console.say(f"Writing and checking {folder.model / FILE_OF_FORMAT[name]}")
        entries[name] = _attempt(makers[name])
        seal_model_folder(result, data, folder)


def check_files(result: Mapping[str, Any], data: TaskData, module: TaskModule, folder: OutputFolder) -> None:
    """Add to the entry of each exported file its scores, its size and its time, or remove a file that is wrong."""
    entries = result["export"]
    for name, path in _paths(entries, folder).items():
        try:
            if name == "onnx_int8" and "error" in entries.get("onnx", ()):
                raise ExportError(f"{path} is removed with model.onnx, from which it is made.")
            milliseconds = check_served(folder.model, name, data, module)
        except (ExportError, ConfigError) as error:
            entries[name] = {"error": str(error)}
            for file in exported_files(path):
                remove(file)
            seal_model_folder(result, data, folder)
        else:
            entries[name].setdefault("test", result["test"])
            size = sum(file.stat().st_size for file in exported_files(path))
            entries[name] |= {"bytes": size, "milliseconds_per_row": milliseconds}


def _paths(entries: Mapping[str, Any], folder: OutputFolder) -> dict[str, Path]:
    return {name: folder.model / FILE_OF_FORMAT[name] for name, entry in entries.items() if "error" not in entry}


def class_weights(data: TaskData) -> list[float] | None:
    return data.learning_task.weights_of_labels(data.row_targets, data.plan.row_weights)


def _attempt(export: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return export()
    except (ExportError, ConfigError) as error:
        return {"error": str(error)}


def _versions(folder: Path) -> dict[Path, tuple[int, int]]:
    """These tell which files a DataModule has written, and which are the user's."""
    return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in files_in(folder)}


def _facts(settings: Mapping[str, Any], data: TaskData) -> dict[str, Any]:
    """What it takes to read labels as the run did, and to report on the model."""
    facts = {
        "base_model": model_name(settings["model"]),
        "label_column": data.sources["train"].label_column,
        **data.label_config,
        "tag_names": settings["data"].get("tag_names"),
        "positive_from": settings["data"].get("positive_from"),
        "class_weights": class_weights(data),
    }
    with console.warning_if_it_fails("The model folder lacks the run's constant baseline"):
        facts["constant_baseline"] = stored_constant(data.rows_for_baselines())
    return {key: value for key, value in facts.items() if value is not None}
