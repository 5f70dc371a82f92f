"""What a checkpoint records of its run, what an older one lacks, and whether another run may continue from it."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from lightning_finetune.config_keys import ConfigSection, flatten
from lightning_finetune.data.task import TaskData
from lightning_finetune.data.trained_rows import NO_ROWS, UNKNOWN_ROWS, TrainedRows
from lightning_finetune.errors import ConfigError, FineTuneWarning
from lightning_finetune.models import lineage
from lightning_finetune.models.encoder import pretrained_classifier
from lightning_finetune.models.saved import BLUEPRINT_KEY, read_checkpoint
from lightning_finetune.old_runs import TASK_OF_FIRST_RELEASE, old_run
from lightning_finetune.run.credentials import Credentials, is_hidden
from lightning_finetune.run.machine.devices import Hardware
from lightning_finetune.run.output import OutputFolder
from lightning_finetune.run.settings import PATH_KEYS, RULES, is_built_in

RECORD_KEY = "lightning_finetune"
# A run of version 1 reads and splits its files as the first two releases did, and keeps that version to its end.
_FORMAT_VERSION, _VERSION_OF_OLD_RUNS = 2, 1
START_ANEW = "Restore it from a copy, or start anew with overwrite=true in place of resume=true."
_GO_ON_WITHOUT_IT = "Restore it from a copy, or delete it to go on from the weights of last.ckpt."

_DECISIVE_SECTIONS = ("seed", "model", "data", "optimizer", "regularize", "unfreeze", "callbacks", "trainer")
# The fingerprint stands for these, so a file may move.
_PLACES = (*PATH_KEYS, "data.tokenizer", "data.encoding", "data.text_column", "data.image_column", "data.label_column")
# And for these, so a run that found its task may go on with it named.
_NAMING_THE_TASK = ("data.task", "data.tag_names", "data.unlabelled", "data.blank_is_no")
# And for these, which were 0.1 where they are now null.
_FRACTIONS = ("data.validation_fraction", "data.test_fraction")
_OF_NO_CONSEQUENCE = (
    "model.head",  # The checkpoint's blueprint has the one that was trained.
    "model.forget_labels",  # The fingerprint has the labels.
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
    """What a run must know before it reads its data. Only one that resumes has more than `trained_before`."""

    trained_before: TrainedRows
    root: Path | None = None
    head: str | None = None
    # Only of an old run: the task that it found, whatever would be found today.
    old_task: str | None = None
    # None for a run that begins.
    cross_validates: bool | None = None
    # The accelerator on which it has trained in fp32, if it has.
    in_fp32_on: str | None = None

    def precision(self, asked: str, hardware: Hardware) -> str:
        """It stays in fp32, whatever `auto` would pick today."""
        return "32-true" if asked == "auto" and self.in_fp32_on == hardware.accelerator else asked

    def data_arguments(self, data: ConfigSection) -> ConfigSection:
        if self.old_task and is_built_in(data) and not data.get("task"):
            return {**data, "task": self.old_task}
        return data

    def settle(self, data: TaskData, *, allows_folds: bool) -> None:
        """Before the data is loaded. A DataModule of the user's own has no keys for these."""
        data.trained_before = self.trained_before
        data.folds_are_allowed = allows_folds if self.cross_validates is None else self.cross_validates
        if self.old_task:
            data.split_kind = data.split_kind or "random"

    def model_arguments(self, model: ConfigSection, for_format: str | None) -> ConfigSection:
        """A null head becomes that of the run to resume, or the native one, which the format `for_format` needs."""
        if model.get("_target_") != f"{pretrained_classifier.__module__}.{pretrained_classifier.__name__}":
            return model
        wanted = model.get("head") or ("native" if for_format else None)
        if wanted and self.head and wanted != self.head:
            cause = f"model.head is {wanted}" if model.get("head") else f"the {for_format} format needs the native one"
            raise ConfigError(
                f"Cannot resume the run in {self.root}: it has the {self.head} head, and {cause}.\n"
                f"To go on from its encoder, start a run with model.name={self.root} in another output_dir."
            )
        return {**model, "head": wanted or self.head}


def read_past(resumed: OutputFolder | None, model: ConfigSection) -> Past:
    if resumed is None or not resumed.last_checkpoint.exists():
        return Past(_rows_behind(model))
    contents = _read_last(resumed)
    blueprint, has_rows = contents[BLUEPRINT_KEY], lineage.TRAINED_ROWS_KEY in contents
    settings = contents[RECORD_KEY]["settings"]
    return Past(
        trained_before=lineage.in_checkpoint(contents, "before") if has_rows else _rows_behind(model),
        root=resumed.root,
        head="native" if str(blueprint["kind"]).startswith("native") else "mean",
        old_task=blueprint["task"] if contents[RECORD_KEY]["format_version"] == _VERSION_OF_OLD_RUNS else None,
        cross_validates=contents[RECORD_KEY].get("cross_validates", False),
        in_fp32_on=settings["trainer.accelerator"] if settings["precision"] == "32-true" else None,
    )


def _read_last(folder: OutputFolder) -> dict[str, Any]:
    path = folder.last_checkpoint
    contents = read_checkpoint(path, RECORD_KEY, START_ANEW)
    if contents[RECORD_KEY]["format_version"] > _FORMAT_VERSION:
        raise ConfigError(f"{path} was written by a newer lightning-finetune. Upgrade the package to resume it.")
    migrate(contents)
    return contents


def migrate(checkpoint: dict[str, Any]) -> None:
    """Fill in what a checkpoint of an earlier release lacks. No file is changed."""
    record = checkpoint[RECORD_KEY]
    if record["format_version"] != _VERSION_OF_OLD_RUNS:
        return
    # The first release had one task and one head, and chose its best weights on any number of rows.
    checkpoint.setdefault(BLUEPRINT_KEY, {"task": TASK_OF_FIRST_RELEASE, "kind": None})
    states = checkpoint["callbacks"]
    states["BestWeights"] = {"chooses": True, "choices": {}, **states["BestWeights"]}
    # Both stored a key or a token in clear.
    record["settings"] = Credentials(record["settings"], RULES).hidden_in(record["settings"])


def _rows_behind(model: ConfigSection) -> TrainedRows:
    name = model.get("name") or model.get("default_encoder")
    return lineage.rows_behind(Path(name)) if isinstance(name, str) else NO_ROWS


def require_new_test_rows(data: TaskData, model: nn.Module) -> None:
    """Only the user can vouch for the test rows where those that the model has trained on are not known."""
    if len(data.trained_before.hashes) == 0 and lineage.came_through_transformers(model):
        data.trained_before = UNKNOWN_ROWS
    if not (data.knows_trained_rows() or "test" in data.sources or old_run()):
        raise ConfigError(
            "The model that this run starts from is fine-tuned, and it is not known which rows it has trained on, so "
            "a new split could test it on those.\nGive a test file of rows that it has never seen: "
            "data.test_path=FILE. If it was copied out of a run of this version, name that run's folder instead."
        )


def record_of(stored: Mapping[str, Any], hardware: Hardware, precision: str, data_fingerprint: str) -> dict[str, Any]:
    """`stored` is the config with no credentials."""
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
    contents = _read_last(folder)
    saved = contents[RECORD_KEY]
    before, now = saved["settings"], record["settings"]
    changes = {
        key: f"{key} was {before.get(key, 'not set')} and is now {now.get(key, 'not set')}"
        for key in before | now
        if before.get(key) != now.get(key)
        and key not in _NAMING_THE_TASK
        and not (key in _FRACTIONS and None in (before.get(key), now.get(key)))
        and not (is_hidden(now.get(key)) or is_hidden(before.get(key)))  # A key or a token may be renewed.
    }
    decisive = [change for key, change in changes.items() if key not in _HARMLESS]
    if saved["data_fingerprint"] != record["data_fingerprint"]:
        decisive.append("the training data changed: the rows of data.path, their split or their encoding")
    if decisive:
        raise ConfigError(
            "\n- ".join([f"Cannot resume from {folder.last_checkpoint}, because:", *decisive])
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
