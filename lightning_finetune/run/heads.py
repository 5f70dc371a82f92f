"""Which head a run trains, and the baseline of a head that came with the model."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from lightning_finetune.data.baselines import Baseline
from lightning_finetune.data.encoder import Encoded
from lightning_finetune.data.task import TaskData
from lightning_finetune.errors import ConfigError
from lightning_finetune.models.encoder import pretrained_classifier
from lightning_finetune.models.saved import BLUEPRINT_KEY, read_checkpoint
from lightning_finetune.run.output import OutputFolder
from lightning_finetune.run.settings import Settings
from lightning_finetune.tasks import Task


def model_with_head(settings: Settings) -> Settings:
    """The model's settings. A null head becomes that of the run to resume, or the one that transformers can load."""
    model = settings["model"]
    if model.get("_target_") != f"{pretrained_classifier.__module__}.{pretrained_classifier.__name__}":
        return model
    wanted = model.get("head") or ("native" if "huggingface" in settings["export"]["formats"] else None)
    trained = _head_to_resume(settings)
    if wanted and trained and wanted != trained:
        cause = f"model.head is {wanted}" if model.get("head") else "the huggingface format needs the native one"
        raise ConfigError(
            f"Cannot resume the run in {settings['output_dir']}: it has the {trained} head, and {cause}.\n"
            f"To go on from its encoder, start a run with model.name={settings['output_dir']} in another output_dir."
        )
    return {**model, "head": wanted or trained}


def _head_to_resume(settings: Settings) -> str | None:
    if not settings["resume"]:
        return None
    try:
        checkpoint = read_checkpoint(OutputFolder(Path(settings["output_dir"])).last_checkpoint)
    except ConfigError:  # There is none yet, or the check of the resume will say more.
        return None
    return "native" if str(checkpoint.get(BLUEPRINT_KEY, {}).get("kind")).startswith("native") else "mean"


def head_remark(model: nn.Module) -> str | None:
    origin = getattr(model, "head_origin", None)
    return origin and origin.remark


def untouched_baseline(model: nn.Module, data: TaskData, device: torch.device) -> Callable[[], Baseline] | None:
    """Call this before training, and what it returns at any time. None where the head is new."""
    origin = getattr(model, "head_origin", None)
    if origin is None or not origin.is_kept:
        return None
    return partial(_scored, copy.deepcopy(model).eval(), data, data.learning_task, device)


def _scored(model: nn.Module, data: TaskData, task: Task, device: torch.device) -> Baseline:
    model.to(device)
    factor, offset = task.output_scale

    def estimates(rows: np.ndarray) -> np.ndarray:
        layout, batches = data.row_layout, []
        assert isinstance(layout, Encoded)
        for some in layout.batches(rows):
            with torch.no_grad():
                outputs = model(*(tensor.to(device) for tensor in data.inputs(some)))
            batches.append((some, outputs.cpu().double().numpy() * factor + offset))
        return task.estimates(layout.by_row(batches)[1])

    if task.makes_choices() and data.has_rows_to_choose_on():
        validation = np.sort(data.splits["validation"])
        task = task.with_choices(task.choices(data.row_targets[validation], estimates(validation)))
    return Baseline(task, estimates(data.splits["test"]))
