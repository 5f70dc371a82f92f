"""One job from its settings to its files. Every process of the job runs this, and the first one writes."""

import inspect
import logging
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn

from lightning_finetune import console
from lightning_finetune.data.task import TaskData
from lightning_finetune.errors import ConfigError, ExportError
from lightning_finetune.models.frozen import frozen_encoder_baseline
from lightning_finetune.report.page import write_report
from lightning_finetune.report.sections import Tested
from lightning_finetune.run import ranks, summary
from lightning_finetune.run.checkpoints import ending_on_signals
from lightning_finetune.run.devices import Hardware
from lightning_finetune.run.instantiate import factory, require_arguments
from lightning_finetune.run.output import OutputFolder, claim_folder, refuse_used_folder, writing
from lightning_finetune.run.precision_choice import choose_precision, require_precision
from lightning_finetune.run.result import baseline_scores, full_result, write_result
from lightning_finetune.run.resume import check_resumable, record_of
from lightning_finetune.run.settings import Settings
from lightning_finetune.run.training import Training, assemble, require_extras
from lightning_finetune.unpadding.hardware import keep_freed_memory

_NOTHING_TO_ACT_ON = (
    r".*isinstance\(treespec, LeafSpec\)",
    r"Found \d+ module\(s\) in eval mode",
    r"GPU available but not used",
)


def run(settings: Settings, hardware: Hardware) -> float | None:
    """Returns the best validation score."""
    keep_freed_memory()
    # For a model of the user's own too: on a GPU, transformers would download kernels and run them.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    ranks.connect(hardware)
    with console.own_warnings(show=ranks.is_first()) as warned, ExitStack() as until_the_end:
        _quieten_libraries()
        ranks.on_all(lambda: require_precision(settings["precision"]["mode"], hardware))
        ranks.on_first(lambda: refuse_used_folder(settings))
        require_arguments("trainer", Trainer, settings["trainer"])
        require_extras(settings)
        make_model = factory("model", settings["model"])
        data = ranks.on_all(lambda: _load_data(settings))
        _tell(summary.data_lines(data))
        torch.manual_seed(settings["seed"])
        model = ranks.on_all(lambda: _make_model(make_model, data))
        precision = choose_precision(settings["precision"]["mode"], hardware, model)
        record = record_of(settings, hardware, precision, data.fingerprint())

        folder = ranks.on_first(lambda: claim_folder(settings, until_the_end))
        resuming = settings["resume"] and ranks.on_first(folder.last_checkpoint.exists)
        if resuming:
            ranks.on_all(lambda: check_resumable(folder.last_checkpoint, record))
        if settings["dry_run"]:
            one_device = Hardware(hardware.accelerator, hardware.devices[:1], 1, "auto")
            assemble(settings, one_device, precision, data, model, folder, record)
            ranks.on_first(lambda: _end_dry_run(data, folder))
            return None
        if settings["resume"] and not resuming:
            _tell(f"{folder.root} holds no checkpoint yet, so the run starts from the beginning.")

        training = assemble(settings, hardware, precision, data, model, folder, record)
        _tell(summary.start_line(hardware, precision, folder))
        frozen = frozen_encoder_baseline(model, data) if ranks.is_first() else None
        with writing(folder.root), ending_on_signals(folder):
            _fit_and_test(training, data, folder.last_checkpoint if resuming else None)
            if ranks.is_first():
                makers = chain(data.baseline_makers(), [("frozen_encoder", frozen)] if frozen else [])
                result = full_result(data, training, precision, baseline_scores(data, makers))
                _finish(result | {"warnings": warned, "config": settings}, data, training, folder)
        return training.best.scores.get(data.score_names[0])


def _fit_and_test(training: Training, data: TaskData, checkpoint: Path | None) -> None:
    trainer = training.trainer
    try:
        trainer.fit(training.module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
    except MisconfigurationException as error:
        raise ConfigError(f"Lightning refuses the settings: {error}") from error
    # Scores of some test rows could not stand beside the baselines' scores of all.
    trainer.limit_test_batches = 1.0
    trainer.test(training.module, datamodule=data, verbose=False)


def _make_model(make_model: Callable[..., nn.Module], data: TaskData) -> nn.Module:
    first = next(iter(inspect.signature(make_model).parameters.values()))
    needs = first.annotation
    if isinstance(needs, type) and issubclass(needs, TaskData) and not isinstance(data, needs):
        raise ConfigError(
            f"This model takes {needs.__name__}, but the data is {type(data).__name__}. Use +experiment=NAME."
        )
    return make_model(data)


def _load_data(settings: Settings) -> TaskData:
    data = factory("data", _with_the_models_revision(settings["data"], settings["model"]))()
    if not isinstance(data, TaskData):
        raise ConfigError(
            f"data._target_ gives a {type(data).__name__}. It must derive from {TaskData.__module__}.TaskData."
        )
    data.load(settings["seed"])
    return data


def _with_the_models_revision(data: Settings, model: Settings) -> Settings:
    """`model.revision` pins the model's own tokenizer too, but not one from elsewhere."""
    places = data["tokenizer"] if isinstance(data.get("tokenizer"), list) else [data.get("tokenizer")]
    if model.get("revision") and "tokenizer" in data and model.get("default_encoder", model.get("name")) in places:
        return {**data, "tokenizer_revision": model["revision"]}
    return data


def _end_dry_run(data: TaskData, folder: OutputFolder) -> None:
    if folder.files_of_a_run():
        print(f"The config and the data are in order. The run in {folder.root} is left as it is.")
        return
    with writing(folder.result):
        write_result(folder.result, {"data": data.summary()})
    print(f"The config and the data are in order: {folder.result}\nLeave out dry_run=true to train.")


def _finish(result: dict[str, Any], data: TaskData, training: Training, folder: OutputFolder) -> None:
    if any(export.report for export in training.exports.values()):
        data.write_model_files(folder.model)
    write_result(folder.result, result)
    task, rows = data.learning_task, training.module.rows
    tested = Tested(
        targets=data.row_targets[rows],
        estimates=training.module.estimates,
        describe=lambda at: data.describe(int(rows[at])),
        understood=lambda at: data.row_layout.understood(int(rows[at])),
        training_targets=data.row_targets[data.splits["train"]],
    )
    title = f"Fine-tuning on {Path(data.sources['train'].name).name}"
    dropped = ((source.name, row.line, row.reason) for source in data.sources.values() for row in source.dropped)
    write_report(folder.report, title, result, task, tested, dropped, training.history.state_dict())
    print(summary.closing_lines(result, task, folder))
    if failures := [str(export.error) for export in training.exports.values() if export.error]:
        raise ExportError(
            "\n".join(failures) + f"\nThe trained weights are safe in {folder.best_checkpoint.parent}. To export them "
            f"without training again, run the same command with: output_dir={folder.root} resume=true"
        )


def _tell(message: str) -> None:
    if ranks.is_first():
        console.say(message)


def _quieten_libraries() -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in _NOTHING_TO_ACT_ON:
        warnings.filterwarnings("ignore", message)
    # The hub's hint at tokens comes with every download of a public model.
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)
