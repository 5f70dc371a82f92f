"""How this package knows a file of its own: by what it holds, or by the list in its model folder."""

import hashlib
import json
import os
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

TRAINED_ROWS_FILE = "trained_rows.npz"
_STAMP = b"Written by lightning-finetune"
_PAGE_START = re.compile(rb"<!doctype html>\s*<html lang=\"en\"><head>.*?content=\"default-src 'none'; style-src 'unsa")
_ANSWERS_START = re.compile(rb'[^\n]*,prediction,confidence(,words)?(\r?\n|,"?probability_)')
_KEYS_OF_CHECKPOINTS = (b"lightning_finetune_blueprint", b"data_fingerprint")
# Exports from before the stamp are known by the module that a trace is wrapped in, or by a model of the package.
_OWN_CODE = re.compile(r"/code/__torch__/(exported|lightning_finetune)[/.]")
_BYTES_PER_READ = 2**20


def is_ours(path: Path) -> bool:
    """Whether a run, a sweep or an export wrote this file."""
    if path.name == "result.json":
        return {"format_version", "data"} <= stored_json(path).keys()
    if path.suffix == ".html":
        return _PAGE_START.match(_start_of(path)) is not None
    if path.name == TRAINED_ROWS_FILE:
        return b"is_complete.npy" in _start_of(path)
    if path.suffix == ".ckpt":
        return is_checkpoint(path)
    return _is_export(path) or _is_in_model_folder(path)


def is_answers(path: Path) -> bool:
    return _ANSWERS_START.match(_start_of(path)) is not None


def is_evaluation(path: Path) -> bool:
    """Whether this result.json is that of an evaluation, and not that of a run."""
    return is_ours(path) and "training" not in stored_json(path)


def stamp(export: Path) -> None:
    """End the file in our name, where readers expect a remark: ONNX's `doc_string`, or the comment of a zip archive."""
    with export.open("rb+") as file:
        if export.suffix == ".onnx":
            file.seek(0, os.SEEK_END)
            file.write(bytes([6 << 3 | 2, len(_STAMP)]) + _STAMP)  # The field's number and type, and its length.
        else:
            file.seek(-2, os.SEEK_END)
            file.write(len(_STAMP).to_bytes(2, "little") + _STAMP)


def stored_json(path: Path) -> dict[str, Any]:
    """Empty where there is no object that can be read."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_BYTES_PER_READ):
            digest.update(chunk)
    return f"sha256:{digest.hexdigest()}"


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_BYTES_PER_READ)


def _is_export(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile), path.open("rb") as file:
        file.seek(-len(_STAMP), os.SEEK_END)
        return file.read() == _STAMP or any(map(_OWN_CODE.search, zipfile.ZipFile(file).namelist()))
    return False


def _is_in_model_folder(path: Path) -> bool:
    folder = path.parent.parent if path.parent.name == "hf" else path.parent
    config = stored_json(folder / "config.json")
    if not {"format_version", "task"} <= config.keys():
        # A run was cut off between its export and config.json, which it writes last.
        is_cut_off = _has_run(folder.parent) and any(map(_is_export, folder.glob("model.*")))
        return is_cut_off and path.name in ("tokenizer.json", "serving.properties", "features.json")
    listed, name = config.get("files"), path.relative_to(folder).as_posix()
    if name == "config.json" or not isinstance(listed, dict):  # The list is being made, or the first release had none.
        return path.suffix != ".pt" or (name == "model.pt" and _is_torchscript(path))
    # A file that has changed is damaged, unless it is the model card or a whole archive: those are the user's work.
    may_be_users = path.suffix == ".md" or zipfile.is_zipfile(path)
    return name in listed and (not may_be_users or checksum(path) == listed[name])


def _is_torchscript(path: Path) -> bool:
    """A state_dict is such an archive too, but has no constants."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
    return False


def is_checkpoint(path: Path) -> bool:
    if _has_keys(path, _KEYS_OF_CHECKPOINTS):
        return True
    # Only the rest of its run can vouch for a damaged one, and for the first release's best.ckpt.
    is_unreadable = not _has_keys(path, (b"",))
    if not (is_unreadable or (path.name == "best.ckpt" and _has_keys(path, (b"pytorch-lightning_version",)))):
        return False
    others = (path.with_name(name) for name in ("last.ckpt", "best.ckpt"))
    return _has_run(path.parent.parent) or any(_has_keys(other, _KEYS_OF_CHECKPOINTS) for other in others)


def _has_keys(checkpoint: Path, keys: tuple[bytes, ...]) -> bool:
    """Whether its pickle has any of them, found without loading it."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(checkpoint) as archive:
        pickles = [archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")]
        return any(key in pickle for pickle in pickles for key in keys)
    return False


def _has_run(folder: Path) -> bool:
    return {"format_version", "training"} <= stored_json(folder / "result.json").keys()
