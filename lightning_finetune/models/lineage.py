"""The rows that a model has trained on, from whichever part of a run it is loaded."""

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_finetune.data.trained_rows import NO_ROWS, UNKNOWN_ROWS, TrainedRows
from lightning_finetune.model_folder import FILE_OF_FORMAT, is_model_folder
from lightning_finetune.models.saved import find_run, read_checkpoint, weights_file

TRAINED_ROWS_KEY = "lightning_finetune_trained_rows"
# In the config of a folder for transformers. That folder is made to be published, so it holds no hashes.
FINE_TUNED_KEY = "fine_tuned_with"
_TAG_OF_OUR_CARDS = re.compile(rb"^(tags:.*|- )lightning-finetune", re.MULTILINE)
_CLASS_OF_OUR_ARCHIVES = re.compile(
    rb"class ((Text|Image|Pair|Native|NativePair|(Pair)?(LSTM|Archive))Classifier|InUnit)\("
)


def for_a_checkpoint(before: TrainedRows, here: TrainedRows) -> dict[str, Any]:
    """The two stay apart, since a resumed run must split as it did, whatever has become of the model it began from."""
    return {
        name: {
            "hashes": torch.from_numpy(rows.hashes.view(np.int64)),
            "is_complete": rows.is_complete,
            "held_out": rows.held_out,
        }
        for name, rows in (("before", before), ("here", here))
    }


def in_checkpoint(checkpoint: Mapping[str, Any], name: str) -> TrainedRows:
    if TRAINED_ROWS_KEY not in checkpoint:
        return UNKNOWN_ROWS
    stored = checkpoint[TRAINED_ROWS_KEY][name]
    hashes = stored["hashes"].numpy().view(np.uint64).copy()
    return TrainedRows(hashes, stored["is_complete"], held_out=stored.get("held_out", 0))


def rows_behind(path: Path) -> TrainedRows:
    """`path` is a value of `model.name`. A model that no run of ours has trained has no rows."""
    if not path.exists():
        return NO_ROWS
    for place in dict.fromkeys([path.absolute(), path.resolve()]):
        if place.name in FILE_OF_FORMAT.values() and is_model_folder(place.parent):
            place = place.parent
        if (root := find_run(place)) and (weights := weights_file(root)):
            checkpoint = read_checkpoint(weights)
            return in_checkpoint(checkpoint, "before").joined(in_checkpoint(checkpoint, "here"))
        for folder in (place, place / "model"):
            if is_model_folder(folder):
                return TrainedRows.of_model_folder(folder)
    return UNKNOWN_ROWS if _is_taken_from_a_run(path) else NO_ROWS


def came_through_transformers(model: nn.Module) -> bool:
    """Whether its weights were once in an hf/ folder. That may have been copied, saved again or put on the hub."""
    return any(hasattr(getattr(part, "config", None), FINE_TUNED_KEY) for part in model.modules())


def _is_taken_from_a_run(path: Path) -> bool:
    """Whether it is a model.pt or an hf/ that has been copied out of its model folder."""
    card, archive = path / "README.md", path / "model.pt" if path.is_dir() else path
    if card.is_file() and _TAG_OF_OUR_CARDS.search(card.read_bytes()):
        return True
    try:
        with zipfile.ZipFile(archive) as members:
            sources = (each for each in members.namelist() if "/exported" in each and each.endswith(".py"))
            return any(_CLASS_OF_OUR_ARCHIVES.search(members.read(each)) for each in sources)
    except (OSError, zipfile.BadZipFile):  # It is no archive, or loading it will name the fault.
        return False
