"""The one way to write a file. It appears whole or not at all, and never in the place of one that is not ours.

A file is known to be ours by what it holds, or by the list in its model folder.
"""

import hashlib
import json
import os
import re
import secrets
import shutil
import stat
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning_finetune.errors import ConfigError

TRAINED_ROWS_FILE = "trained_rows.npz"
DOUBTFUL_LABELS_FILE, TEST_PREDICTIONS_FILE = "doubtful_labels.csv", "test_predictions.csv"
_STAMP = b"Written by lightning-finetune"
_PAGE_START = re.compile(rb"<!doctype html>\s*<html lang=\"en\"><head>.*?content=\"default-src 'none'; style-src 'unsa")
_ANSWERS_START = re.compile(rb'[^\n]*,prediction,confidence(,words)?(\r?\n|,"?probability_)')
_ROWS_START = re.compile(rb'(\xef\xbb\xbf)?file,line,([^\n"]|"[^"]*")*,label,(suggested|prediction),confidence\r?\n')
_KEYS_OF_CHECKPOINTS = b"lightning_finetune_blueprint|data_fingerprint"
# Exports from before the stamp are known by the module that a trace is wrapped in, or by a model of the package.
_OWN_CODE = r"/code/__torch__/(exported|lightning_finetune)[/.]"
_BYTES_PER_READ = 2**20
STAGING_PREFIX = ".partial-"

# Whether a file is an earlier one of the kind that is to be written.
IsEarlier = Callable[[Path], bool]

# What `remove` took away: where a link pointed, or the mode of a file.
_removed: dict[Path, Path | int] = {}


def is_ours(path: Path) -> bool:
    """Whether a run, a sweep or an export wrote this file."""
    if path.name == "result.json":
        return {"format_version", "data"} <= stored_json(path).keys()
    if path.suffix == ".html":
        return _PAGE_START.match(_start_of(path)) is not None
    if path.name == TRAINED_ROWS_FILE:
        return b"is_complete.npy" in _start_of(path)
    if path.name in (DOUBTFUL_LABELS_FILE, TEST_PREDICTIONS_FILE):
        return _ROWS_START.match(_start_of(path)) is not None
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
    with suppress(OSError), path.open("rb") as file:
        file.seek(-len(_STAMP), os.SEEK_END)
        return file.read() == _STAMP or _has_member(path, _OWN_CODE)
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
        # A state_dict is an archive too, but has no constants.
        return path.suffix != ".pt" or (name == "model.pt" and _has_member(path, "/constants.pkl$"))
    # A file that has changed is damaged, unless it is the model card or a whole archive: those are the user's work.
    may_be_users = path.suffix == ".md" or zipfile.is_zipfile(path)
    return name in listed and (not may_be_users or checksum(path) == listed[name])


def is_checkpoint(path: Path) -> bool:
    if _has_keys(path, _KEYS_OF_CHECKPOINTS):
        return True
    # Only the rest of its run can vouch for a damaged one, and for the first release's best.ckpt.
    is_unreadable = not _has_keys(path, b".")
    if not (is_unreadable or (path.name == "best.ckpt" and _has_keys(path, b"pytorch-lightning_version"))):
        return False
    others = (path.with_name(name) for name in ("last.ckpt", "best.ckpt"))
    return _has_run(path.parent.parent) or any(_has_keys(other, _KEYS_OF_CHECKPOINTS) for other in others)


def _has_keys(checkpoint: Path, keys: bytes) -> bool:
    return _has_member(checkpoint, "/data.pkl$", holding=keys)


def _has_member(path: Path, name: str, holding: bytes | None = None) -> bool:
    """Looks into one of torch's zip archives without loading it. `name` and `holding` are patterns."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        members = (each for each in archive.namelist() if re.search(name, each))
        return any(holding is None or re.search(holding, archive.read(each)) for each in members)
    return False


def _has_run(folder: Path) -> bool:
    return {"format_version", "training"} <= stored_json(folder / "result.json").keys()


def user_path(path: str | os.PathLike[str]) -> Path:
    """A path as a user gave it, in which `~` is the home folder."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's raises on "~$book.xlsx"


def require_replaceable(path: Path, is_earlier: IsEarlier = is_ours) -> None:
    """Refuse all but a free place, an empty file and an earlier one of ours.

    Every write checks this. Call it before long work too, so that the work is not lost.
    """
    try:
        status = path.stat()
    except OSError:  # Nothing is there, or the write itself will say what is wrong.
        return
    with suppress(OSError):
        if stat.S_ISREG(status.st_mode) and (status.st_size == 0 or is_earlier(path.absolute())):
            return
    raise ConfigError(
        f"{path} already exists, and is not an earlier output of this kind, so it is never replaced.\n"
        "Choose another output, or move or delete what is there."
    )


@contextmanager
def atomic_path(path: str | os.PathLike[str], is_earlier: IsEarlier = is_ours) -> Iterator[Path]:
    """Yield a scratch path with the same name, which replaces `path` if the block ends without an error.

    The new file has the mode of the old one, and a link keeps pointing to it.
    """
    path = Path(path)
    require_replaceable(path, is_earlier)
    path.parent.mkdir(parents=True, exist_ok=True)
    removed = None if os.path.lexists(path) else _removed.get(path.absolute())
    target = Path(os.path.realpath(path.parent / removed if isinstance(removed, Path) else path))
    mode = target.stat().st_mode if target.exists() else removed
    # A folder beside the target keeps the rename on one file system. mkdtemp's would be for its owner only, and on
    # Windows the file would inherit that.
    staging = target.parent / f"{STAGING_PREFIX}{secrets.token_hex(6)}"
    staging.mkdir()
    try:
        if isinstance(mode, int):
            _set_mode(staging, staging.stat().st_mode & ~0o077)  # A private file is private while it is written.
        scratch = staging / path.name
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if isinstance(mode, int):
            _set_mode(scratch, mode)
        scratch.replace(target)
        if isinstance(removed, Path):  # Any earlier, a write that fails would bring the old file back.
            path.symlink_to(removed)
        _removed.pop(path.absolute(), None)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_text(path: str | os.PathLike[str], text: str, is_earlier: IsEarlier = is_ours) -> None:
    """Write UTF-8 text atomically."""
    with atomic_path(path, is_earlier) as scratch:
        scratch.write_text(text, encoding="utf-8")


def remove(path: Path) -> None:
    """Remove a file of ours that is out of date. The one that this process writes there next gets its mode or link."""
    with suppress(FileNotFoundError):
        _removed[path.absolute()] = path.readlink() if path.is_symlink() else path.stat().st_mode
        path.unlink()


def _set_mode(path: Path, mode: int) -> None:
    with suppress(OSError):  # FAT and some network file systems have no modes.
        path.chmod(stat.S_IMODE(mode))
