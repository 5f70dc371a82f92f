"""What a checkpoint records of its run, and whether another run may continue from it."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from lightning_finetune.config_keys import flatten
from lightning_finetune.data.task import TaskData
from lightning_finetune.data.trained_rows import NO_ROWS, UNKNOWN_ROWS, TrainedRows
from lightning_finetune.errors import ConfigError, FineTuneWarning
from lightning_finetune.models import lineage
from lightning_finetune.models import saved as saved_models
from lightning_finetune.old_runs import OldRun, old_run
from lightning_finetune.run.credentials import is_hidden, without_credentials
from lightning_finetune.run.machine.devices import Hardware
from lightning_finetune.run.output import OutputFolder
from lightning_finetune.run.settings import PATH_KEYS, Settings, is_built_in

RECORD_KEY = "lightning_finetune"
# A run of version 1 reads and splits its files as the first two releases did, and keeps that version to its end.
_FORMAT_VERSION, _VERSION_OF_OLD_RUNS = 2, 1
_START_ANEW = "Restore it from a copy, or start anew with overwrite=true in place of resume=true."
_GO_ON_WITHOUT_IT = "Restore it from a copy, or delete it to go on from the weights of last.ckpt."

_DECISIVE_SECTIONS = ("seed", "model", "data", "optimizer", "regularize", "unfreeze", "callbacks", "trainer")
# The fingerprint stands for these, so a file may move.
_PLACES = (*PATH_KEYS, "data.tokenizer", "data.encoding", "data.text_column", "data.label_column")
# And for these, so a run that found its task may go on with it named.
_NAMING_THE_TASK = ("data.task", "data.tag_names", "data.unlabelled", "data.blank_is_no")
_OF_NO_CONSEQUENCE = (
    "model.head",  # The checkpoint's blueprint has the one that was trained.
    "data.split",  # The fingerprint has the rows that it chose.
    "data.time_column",
    "trainer.enable_progress_bar",
    "trainer.log_every_n_steps",
    "trainer.max_time",
    "trainer.limit_test_batches",
)
# A run goes on rightly when these change, but to other weights than it would have reached.
_HARMLESS = (
    "trainer.max_epochs",
    "trainer.max_steps",
    "trainer.accelerator",
    "trainer.devices",
    "trainer.num_nodes",
    "precision",
)


class Past(NamedTuple):
    """What a run must know before it reads its data."""

    old_run: OldRun | None
    trained_before: TrainedRows

    def data_settings(self, data: Settings) -> Settings:
        """An old run's task is the one that it found, whatever would be found today."""
        if self.old_run and is_built_in(data) and not data.get("task"):
            return {**data, "task": self.old_run.task}
        return data


def read_past(settings: Settings) -> Past:
    last = OutputFolder(Path(settings["output_dir"])).last_checkpoint if settings["resume"] else None
    if last is None or not last.exists():
        return Past(None, _rows_behind(settings["model"]))
    contents, old = read_checkpoint(last, RECORD_KEY), None
    if contents[RECORD_KEY]["format_version"] == _VERSION_OF_OLD_RUNS:
        old = saved_models.old_run_of(contents)
    if lineage.TRAINED_ROWS_KEY in contents:
        return Past(old, lineage.in_checkpoint(contents, "before"))
    return Past(old, _rows_behind(settings["model"]))


def _rows_behind(model: Settings) -> TrainedRows:
    name = model.get("name") or model.get("default_encoder")
    return lineage.rows_behind(Path(name)) if isinstance(name, str) else NO_ROWS


def require_new_test_rows(data: TaskData, model: nn.Module) -> None:
    """Only the user can vouch for the test rows where those that the model has trained on are not known."""
    if len(data.trained_before.hashes) == 0 and lineage.came_through_transformers(model):
        data.trained_before = UNKNOWN_ROWS
    before = data.trained_before
    can_tell = before.is_complete and (data.trained_here.is_complete or len(before.hashes) == 0)
    if not (can_tell or "test" in data.sources or old_run()):
        raise ConfigError(
            "The model that this run starts from is fine-tuned, and it is not known which rows it has trained on, so "
            "a new split could test it on those.\nGive a test file of rows that it has never seen: "
            "data.test_path=FILE. If it was copied out of a run of this version, name that run's folder instead."
        )


def record_of(settings: Settings, hardware: Hardware, precision: str, data_fingerprint: str) -> dict[str, Any]:
    stored = without_credentials(settings)
    values = flatten({section: stored[section] for section in _DECISIVE_SECTIONS})
    values = {key: value for key, value in values.items() if key not in (*_PLACES, *_OF_NO_CONSEQUENCE)}
    if (name := values.get("model.name")) and isinstance(name, str):
        values["model.name"] = Path(name).as_posix()
    values |= {
        # One process and DDP store the optimizer's state alike, and FSDP2 does not.
        "strategy": "fsdp2" if hardware.strategy == "fsdp2" else "auto or ddp",
        "precision": precision,
        "trainer.accelerator": hardware.accelerator,
        "trainer.devices": len(hardware.devices),
        "trainer.num_nodes": hardware.nodes,
    }
    version = _VERSION_OF_OLD_RUNS if old_run() else _FORMAT_VERSION
    return {"format_version": version, "settings": values, "data_fingerprint": data_fingerprint}


def check_resumable(folder: OutputFolder, record: dict[str, Any]) -> None:
    checkpoint = folder.last_checkpoint
    contents = read_checkpoint(checkpoint, RECORD_KEY)
    saved = contents[RECORD_KEY]
    if saved["format_version"] > _FORMAT_VERSION:
        raise ConfigError(f"{checkpoint} was written by a newer lightning-finetune. Upgrade the package to resume it.")
    before, now = saved["settings"], record["settings"]
    changes = {
        key: f"{key} was {before.get(key, 'not set')} and is now {now.get(key, 'not set')}"
        for key in before | now
        # A key or a token may be renewed. The first two releases stored it in clear.
        if before.get(key) != now.get(key)
        and key not in _NAMING_THE_TASK
        and not (is_hidden(now.get(key)) or is_hidden(without_credentials({key: before.get(key)})))
    }
    decisive = [change for key, change in changes.items() if key not in _HARMLESS]
    if saved["data_fingerprint"] != record["data_fingerprint"]:
        decisive.append("the training data changed: the rows of data.path, their split or their encoding")
    if decisive:
        raise ConfigError(
            "\n- ".join([f"Cannot resume from {checkpoint}, because:", *decisive])
            + "\nRepeat the first run's command with resume=true added, or start anew in another output_dir."
        )
    if (best_step := contents["callbacks"]["BestWeights"]["step"]) is not None:
        _check_best(folder, is_the_last=best_step == contents["global_step"])
    if changes:
        warnings.warn(
            f"Since the checkpoint, {'; '.join(changes.values())}. Training goes on under the new settings, so it "
            "will not end with the very weights of an unbroken run.",
            FineTuneWarning,
            stacklevel=2,
        )


def _check_best(folder: OutputFolder, *, is_the_last: bool) -> None:
    if folder.best_checkpoint.exists():
        read_checkpoint(folder.best_checkpoint, "state_dict", _GO_ON_WITHOUT_IT)
    elif not is_the_last and any(folder.model.glob("*")):
        raise ConfigError(
            f"{folder.best_checkpoint} is missing, so {folder.model} holds the only copy of the best weights.\n"
            "Restore the file, or move that folder away to go on from the weights of last.ckpt."
        )


def read_checkpoint(path: Path, needed_key: str, way_on: str = _START_ANEW) -> dict[str, Any]:
    return saved_models.read_checkpoint(path, needed_key, way_on)
