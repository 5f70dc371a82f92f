"""One job from its settings to its files. Every process of the job runs this, and the first one writes."""

import inspect
import logging
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn

from lightning_finetune import console, old_runs
from lightning_finetune.data.task import TaskData
from lightning_finetune.errors import ConfigError, ExportError
from lightning_finetune.report.model_card import model_name
from lightning_finetune.report.page import write_report
from lightning_finetune.run import summary
from lightning_finetune.run.checkpoints.resume import Past, check_resumable, read_past, record_of, require_new_test_rows
from lightning_finetune.run.checkpoints.saving import ending_on_signals
from lightning_finetune.run.credentials import Credentials
from lightning_finetune.run.formats.folder import add_late_formats, check_files, class_weights, seal_model_folder
from lightning_finetune.run.heads import head_remark, model_with_head
from lightning_finetune.run.instantiate import factory, require_arguments
from lightning_finetune.run.loggers import log_final_scores, logging_to
from lightning_finetune.run.machine import ranks
from lightning_finetune.run.machine.devices import Hardware
from lightning_finetune.run.output import (
    OutputFolder,
    claim_folder,
    refuse_used_folder,
    require_shared_files,
    using_files,
    writing,
)
from lightning_finetune.run.precision_choice import choose_precision, require_precision
from lightning_finetune.run.quality import Maker, baseline_scores, baselines_of_the_untrained, warn_of_poor_model
from lightning_finetune.run.result import full_result, summary_for_a_sweep, write_result
from lightning_finetune.run.settings import Settings
from lightning_finetune.run.training import Training, assemble, require_extras
from lightning_finetune.tasks.resampling import intervals
from lightning_finetune.tasks.sections import Tested
from lightning_finetune.unpadding.hardware import keep_freed_memory

_NOTHING_TO_ACT_ON = (
    r".*isinstance\(treespec, LeafSpec\)",
    r"Found \d+ module\(s\) in eval mode",
    r"GPU available but not used",
    r"RNN module weights are not part of single contiguous chunk",  # Under fsdp2 they must not be.
)


def run(settings: Settings, hardware: Hardware) -> dict[str, Any] | None:
    """Returns what a sweep compares, or None after a dry run."""
    keep_freed_memory()
    # For a model of the user's own too: on a GPU, transformers would download kernels and run them.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    censor = Credentials(settings).hidden_in
    with console.own_warnings(show=ranks.is_first(), censor=censor) as warned, ExitStack() as until_the_end:
        _quieten_libraries()
        ranks.on_all(lambda: require_precision(settings["precision"]["mode"], hardware))
        ranks.on_first(lambda: refuse_used_folder(settings))
        require_arguments("trainer", Trainer, settings["trainer"])
        ranks.on_all(lambda: require_extras(settings))
        make_model = factory("model", ranks.on_first(lambda: model_with_head(settings)))
        past = ranks.on_first(lambda: read_past(settings))
        with old_runs.loading(past.old_run):
            data = ranks.on_all(lambda: _load_data(settings, past))
            _tell(summary.data_lines(data))
            torch.manual_seed(settings["seed"])
            model = ranks.on_all(lambda: _make_model(make_model, data))
            ranks.on_all(lambda: require_new_test_rows(data, model))
            if remark := head_remark(model):
                _tell(f"  {remark}")
            precision = choose_precision(settings["precision"]["mode"], hardware, model)
            record = record_of(settings, hardware, precision, data.fingerprint())

        folder = ranks.on_first(lambda: claim_folder(settings, until_the_end))
        require_shared_files(record["data_fingerprint"], folder.root)
        resuming = settings["resume"] and ranks.on_first(folder.last_checkpoint.exists)
        if resuming:
            ranks.on_first(lambda: check_resumable(folder, record))
        if settings["dry_run"]:
            one_device = Hardware(hardware.accelerator, hardware.devices[:1], 1, "auto")
            assemble(settings, one_device, precision, data, model, folder, record)
            ranks.on_first(lambda: _end_dry_run(data, folder))
            return None
        if settings["resume"] and not resuming:
            _tell(f"{folder.root} holds no checkpoint yet, so the run starts from the beginning.")

        training = assemble(settings, hardware, precision, data, model, folder, record)
        _tell(summary.start_line(hardware, precision, folder))
        baselines: list[Maker] = []
        if settings["baselines"]:
            device = training.trainer.strategy.root_device
            baselines = ranks.alone(lambda: baselines_of_the_untrained(model, data, device)) or []
        with using_files(folder.root), ending_on_signals(folder), logging_to(training.trainer.logger, settings):
            _fit_and_test(training, data, folder.last_checkpoint if resuming else None)

            def result_so_far() -> dict[str, Any]:
                return full_result(data, training, precision) | {"warnings": warned, "config": censor(settings)}

            # The scores must outlast a crash or a kill in an export.
            ranks.on_first(lambda: _save_result(result_so_far(), folder))
            for export in training.exports.values():
                export.write(training.trainer, training.module)
            ranks.alone(lambda: _finish(result_so_far(), data, training, folder, baselines))
        return summary_for_a_sweep(data, training, folder.report, len(warned))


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


def _load_data(settings: Settings, past: Past) -> TaskData:
    data = factory("data", _with_the_models_revision(past.data_settings(settings["data"]), settings["model"]))()
    if not isinstance(data, TaskData):
        raise ConfigError(
            f"data._target_ gives a {type(data).__name__}. It must derive from {TaskData.__module__}.TaskData."
        )
    data.trained_before = past.trained_before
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
        console.show(f"The config and the data are in order. The run in {folder.root} is left as it is.")
        return
    _save_result({"data": data.summary()}, folder)
    console.show(f"The config and the data are in order: {folder.result}\nLeave out dry_run=true to train.")


def _save_result(result: dict[str, Any], folder: OutputFolder) -> None:
    with writing(folder.result):
        write_result(folder.result, result)


def _finish(
    result: dict[str, Any], data: TaskData, training: Training, folder: OutputFolder, more_baselines: list[Maker]
) -> None:
    """The model's own files come first, so that they outlast even a kill in what follows."""
    with writing(folder.root):
        try:
            seal_model_folder(result, data, folder)
        finally:
            write_result(folder.result, result)
    with console.warning_if_it_fails("The score has no interval"):
        targets = data.row_targets[training.module.rows]
        result["intervals"] = intervals(data.learning_task, targets, training.module.estimates)
    if result["config"]["baselines"]:
        result["baselines"] = baseline_scores(data, more_baselines)
    with console.warning_if_it_fails("The scores are not checked for signs of a poor model"):
        warn_of_poor_model(data, training, result["baselines"])
    with writing(folder.model):
        add_late_formats(result, data, training.module, folder)
        check_files(result, data, training.module, folder)
    if logger := training.trainer.logger:
        log_final_scores(logger, result)
    with console.warning_if_it_fails(f"{folder.report} is not written"):
        _write_report(result, data, training, folder)
    _save_result(result, folder)
    console.show(summary.closing_lines(result, data.learning_task, folder))
    if failures := [entry["error"] for entry in result["export"].values() if "error" in entry]:
        raise ExportError(
            "\n".join(failures) + f"\nThe trained weights are safe in {folder.best_checkpoint.parent}. To export them "
            f"without training again, run the same command with: output_dir={folder.root} resume=true"
        )


def _write_report(result: dict[str, Any], data: TaskData, training: Training, folder: OutputFolder) -> None:
    task, rows = data.learning_task, training.module.rows
    tested = Tested(
        targets=data.row_targets[rows],
        estimates=training.module.estimates,
        describe=lambda at: data.describe(int(rows[at])),
        understood=lambda at: data.row_layout.understood(int(rows[at])),
        training_targets=data.row_targets[data.splits["train"]],
        class_weights=class_weights(data),
    )
    title = f"{model_name(result['config']['model'])}, fine-tuned on {Path(data.sources['train'].name).name}"
    dropped = ((source.name, row.line, row.reason) for source in data.sources.values() for row in source.dropped)
    write_report(folder.report, title, result, task, tested, dropped, training.history.state_dict())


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
