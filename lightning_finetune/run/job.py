"""One job from its settings to its files. Every process of the job runs this, and the first one writes."""

import copy
import inspect
import logging
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn

from lightning_finetune import console, old_runs
from lightning_finetune.config_keys import ConfigSection
from lightning_finetune.data.baselines import Baseline, Estimates
from lightning_finetune.data.task import TaskData
from lightning_finetune.errors import ConfigError, ExportError
from lightning_finetune.extras import import_extra
from lightning_finetune.models.heads import linear_head
from lightning_finetune.report.model_card import model_name
from lightning_finetune.report.page import write_report
from lightning_finetune.report.result import FORMAT_VERSION, Failed, RunResult, write_result
from lightning_finetune.report.sweep import JobSummary
from lightning_finetune.run import summary
from lightning_finetune.run.advice import Evidence, against_the_best_baseline, what_would_help
from lightning_finetune.run.answers import Answers, checksum_of
from lightning_finetune.run.checkpoints.resume import Past, check_resumable, read_past, record_of, require_new_test_rows
from lightning_finetune.run.checkpoints.saving import amend_weights_file, ending_on_signals
from lightning_finetune.run.folds import cross_validate
from lightning_finetune.run.formats import FORMATS, with_sources
from lightning_finetune.run.formats.folder import ModelFiles, earlier_exports
from lightning_finetune.run.instantiate import factory, require_arguments
from lightning_finetune.run.loggers import import_loggers_package, log_final_scores, logging_to
from lightning_finetune.run.machine import ranks
from lightning_finetune.run.machine.devices import Hardware, choose_precision, require_precision
from lightning_finetune.run.output import (
    OutputFolder,
    claim_folder,
    refuse_used_folder,
    require_shared_files,
    using_files,
    writing,
)
from lightning_finetune.run.quality import (
    Maker,
    baseline_scores,
    baselines_of_the_untrained,
    fitted_baselines,
    out_of_fold,
    warn_of_poor_model,
)
from lightning_finetune.run.row_files import write_row_files
from lightning_finetune.run.settings import Settings
from lightning_finetune.run.starting import FROZEN, Start, prepare_start
from lightning_finetune.run.training import Training, allows_folds, assemble
from lightning_finetune.tasks.resampling import intervals
from lightning_finetune.tasks.sections import Tested
from lightning_finetune.unpadding.hardware import keep_freed_memory

_NOTHING_TO_ACT_ON = (
    r".*isinstance\(treespec, LeafSpec\)",
    r"Found \d+ module\(s\) in eval mode",
    r"GPU available but not used",
    r"Image size \(\d+ pixels\) exceeds|(Possibly c|C)orrupt EXIF",  # We have a limit of our own, and need one tag.
    r"RNN module weights are not part of single contiguous chunk",  # Under fsdp2 they must not be.
)


def run(settings: Settings, hardware: Hardware) -> JobSummary | None:
    """Returns what a sweep compares, or None after a dry run."""
    keep_freed_memory()
    # For a model of the user's own too: on a GPU, transformers would download kernels and run them.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    censor, stored = settings.credentials.hidden_in, settings.as_stored()
    with console.own_warnings(show=ranks.is_first(), censor=censor) as warned, ExitStack() as until_the_end:
        _quieten_libraries()
        named = OutputFolder(Path(settings.output_dir)) if settings.output_dir else None
        ranks.on_all(lambda: require_precision(settings.machine.precision, hardware))
        ranks.on_first(lambda: _refuse_if_used(named, settings))
        require_arguments("trainer", Trainer, settings.trainer)
        # What only the end of the run needs must be there before it trains.
        ranks.on_all(lambda: import_extra("sklearn", "text", "Scoring a model"))
        ranks.on_all(lambda: import_loggers_package(settings.logger))
        past = ranks.on_first(lambda: read_past(named if settings.resume else None, settings.model))
        with old_runs.loading(past.old_task is not None):
            data, model = _load(settings, past)
            precision = choose_precision(past.precision(settings.machine.precision, hardware), hardware, model)
            record = record_of(stored, hardware, precision, data.fingerprint())
            record["cross_validates"] = bool(data.folds)

        folder = ranks.on_first(lambda: claim_folder(settings.output_dir, until_the_end))
        # Another run may have ended there while this one read its data.
        ranks.on_first(lambda: _refuse_if_used(named, settings))
        require_shared_files(record["data_fingerprint"], folder.root)
        resuming = settings.resume and ranks.on_first(folder.last_checkpoint.exists)
        if resuming:
            ranks.on_first(lambda: check_resumable(folder, record))
        if settings.dry_run:
            one_device = Hardware(hardware.accelerator, hardware.devices[:1], 1, "auto")
            assemble(settings, one_device, precision, data, model, folder, record)
            ranks.on_first(lambda: _end_dry_run(data, folder))
            return None
        if settings.resume and not resuming:
            _tell(f"{folder.root} holds no checkpoint yet, so the run starts from the beginning.")

        training = assemble(settings, hardware, precision, data, model, folder, record)
        _tell(summary.start_line(hardware, precision, folder))
        baselines: list[Maker] = []
        if settings.baselines:
            device = training.trainer.strategy.root_device
            baselines = ranks.alone(lambda: baselines_of_the_untrained(model, data, device)) or []
        logged = logging_to(training.trainer.logger, settings.config, settings.credentials)
        with using_files(folder.root), ending_on_signals(folder), logged:
            start = _start(settings, hardware, training)
            if start.baseline and settings.baselines:
                baselines.insert(0, (FROZEN, partial(start.baseline, data.rows_for_baselines())))
            _fit_and_test(settings, hardware, training, start, folder.last_checkpoint if resuming else None)
            earlier = ranks.on_first(lambda: earlier_exports(folder))
            result_so_far = partial(summary.result_of, training, earlier, warned, stored)
            # The scores must outlast a crash or a kill in an export.
            ranks.on_first(lambda: _save(result_so_far().as_stored(), folder))
            for export in training.exports.values():
                export.write(training.trainer, training.module)
            ranks.alone(lambda: _finish(settings, training, result_so_far(), start, baselines, warned))
        return summary.for_a_sweep(training, len(warned))


def _refuse_if_used(folder: OutputFolder | None, settings: Settings) -> None:
    if folder:
        refuse_used_folder(folder, with_sources(settings.formats), overwrite=settings.overwrite, resume=settings.resume)


def _load(settings: Settings, past: Past) -> tuple[TaskData, nn.Module]:
    native_format = next((name for name in settings.formats if FORMATS[name].needs_native_head), None)
    make_model = factory("model", past.model_arguments(settings.model, native_format))
    data = ranks.on_all(lambda: _load_data(settings, past))
    _tell(summary.data_lines(data))
    torch.manual_seed(settings.seed)
    model = ranks.on_all(lambda: _make_model(make_model, data))
    ranks.on_all(lambda: require_new_test_rows(data, model))
    if not (data.validates_on_new_rows() or data.is_old_run):
        _tell("  The model may have trained on the validation rows. To be calibrated, it needs data.validation_path.")
    if (head := linear_head(model)) is not None and not data.is_old_run:
        data.outputs_take_offsets = getattr(head, "bias", None) is not None
    if (origin := getattr(model, "head_origin", None)) and origin.remark:
        _tell(f"  {origin.remark}")
    return data, model


def _make_model(make_model: Callable[..., nn.Module], data: TaskData) -> nn.Module:
    first = next(iter(inspect.signature(make_model).parameters.values()))
    needs = first.annotation
    if isinstance(needs, type) and issubclass(needs, TaskData) and not isinstance(data, needs):
        raise ConfigError(
            f"This model takes {needs.__name__}, but the data is {type(data).__name__}. Use +experiment=NAME."
        )
    return make_model(data)


def _load_data(settings: Settings, past: Past) -> TaskData:
    data = factory("data", _with_the_models_revision(past.data_arguments(settings.data), settings.model))()
    if not isinstance(data, TaskData):
        raise ConfigError(
            f"data._target_ gives a {type(data).__name__}. It must derive from {TaskData.__module__}.TaskData."
        )
    past.settle(data, allows_folds=allows_folds(settings))
    data.load(settings.seed)
    return data


def _with_the_models_revision(data: ConfigSection, model: ConfigSection) -> ConfigSection:
    """`model.revision` pins the model's own tokenizer too, but not one from elsewhere."""
    places = data["tokenizer"] if isinstance(data.get("tokenizer"), list) else [data.get("tokenizer")]
    if model.get("revision") and "tokenizer" in data and model.get("default_encoder", model.get("name")) in places:
        return {**data, "tokenizer_revision": model["revision"]}
    return data


def _start(settings: Settings, hardware: Hardware, training: Training) -> Start:
    model, data = training.module.model, training.data
    # FSDP2 is for models that no device holds whole, and it cannot run a head without the rest.
    is_sharded = hardware.strategy == "fsdp2"
    device = torch.device("cpu") if is_sharded else training.trainer.strategy.root_device
    may_cache = not (is_sharded or settings.unfreeze)
    start = prepare_start(
        model, data, device, training.precision, may_cache=may_cache, with_baseline=settings.baselines
    )
    start.apply(model, data)
    if start.competes:
        training.best.let_the_start_compete(training.trainer)
        if start.validation_vectors and (checksum := checksum_of(model)) is not None:
            training.module.vectors_of_the_start = Answers(checksum, start.validation_vectors)
    return start


def _fit_and_test(
    settings: Settings, hardware: Hardware, training: Training, start: Start, checkpoint: Path | None
) -> None:
    trainer, module, data, best = training.trainer, training.module, training.data, training.best
    untrained = copy.deepcopy(module.model) if data.folds else None
    try:
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
    except MisconfigurationException as error:
        raise ConfigError(f"Lightning refuses the settings: {error}") from error
    if untrained is not None:
        module.of_folds, start_is_better, scores = cross_validate(settings, hardware, training, untrained, start)
        training.history.validations = [{"step": trainer.global_step, **scores}]
        if start_is_better:
            best.go_back_to(untrained, module)
    if best.step == 0:
        _tell("Training has not beaten the weights that it started from, so those are kept.")
    # Scores of some test rows could not stand beside the baselines' scores of all.
    trainer.limit_test_batches = 1.0
    trainer.test(module, datamodule=data, verbose=False)
    ranks.alone(lambda: amend_weights_file(training.folder, module.calibration, untrained if best.step == 0 else None))
    if data.folds:
        best.scores = module.scores


def _end_dry_run(data: TaskData, folder: OutputFolder) -> None:
    if folder.files_of_a_run():
        console.show(f"The config and the data are in order. The run in {folder.root} is left as it is.")
        return
    _save({"format_version": FORMAT_VERSION, "data": data.summary()}, folder)
    console.show(f"The config and the data are in order: {folder.result}\nLeave out dry_run=true to train.")


def _save(stored: Mapping[str, Any], folder: OutputFolder) -> None:
    with writing(folder.result):
        write_result(folder.result, stored)


def _finish(
    settings: Settings,
    training: Training,
    result: RunResult,
    start: Start,
    more_baselines: list[Maker],
    warned: list[str],
) -> None:
    """The model's own files come first, so that they outlast even a kill in what follows."""
    data, module, folder = training.data, training.module, training.folder
    base_model = model_name(result.config["model"])
    stated = {"base_model": base_model, **{key: settings.data.get(key) for key in ("tag_names", "positive_from")}}
    files = ModelFiles(folder, data, module, dict(result.export), stated)
    with writing(folder.root):
        try:
            files.seal()
        finally:
            write_result(folder.result, replace(result, warnings=warned).as_stored())
    with console.warning_if_it_fails("The score has no interval"):
        targets = data.row_targets[module.rows]
        result = replace(result, intervals=intervals(data.learning_task, targets, module.estimates))
    baselines = fitted_baselines(data, more_baselines) if settings.baselines else {}
    result = replace(result, baselines=baseline_scores(data, baselines))
    with writing(folder.model):
        files.add_late(settings.formats, result)
        files.check(result.test)
    result = _with_verdict(replace(result, export=files.entries), training, start, baselines)
    if logger := training.trainer.logger:
        log_final_scores(logger, result)
    with console.warning_if_it_fails(f"{folder.report} is not written"):
        _write_report(replace(result, warnings=warned), training, base_model)
    _save(replace(result, warnings=warned).as_stored(), folder)
    console.show(summary.end_lines(result, data.learning_task, folder))
    if failures := [entry.error for entry in result.export.values() if isinstance(entry, Failed)]:
        raise ExportError(
            "\n".join(failures) + f"\nThe trained weights are safe in {folder.best_checkpoint.parent}. To export them "
            f"without training again, run the same command with: output_dir={folder.root} resume=true"
        )


def _with_verdict(result: RunResult, training: Training, start: Start, baselines: Mapping[str, Baseline]) -> RunResult:
    """Also writes the files of rows. With no baselines, nothing is fitted."""
    data, module = training.data, training.module
    scored, unseen, has_diverged = Estimates(module.rows, module.estimates), module.held_out, False
    with console.warning_if_it_fails("The scores are not checked for signs of a poor model"):
        has_diverged = warn_of_poor_model(data, module, training.history, kept_the_start=training.best.step == 0)
    with console.warning_if_it_fails("A file of rows is not written"):
        unseen = out_of_fold(data, module, start, baselines)
        write_row_files(training.folder, data, scored, unseen)
    with console.warning_if_it_fails("The run has no verdict"):
        refits = dict(filter(None, [data.linear_baseline_maker(), start.baseline and (FROZEN, start.baseline)]))
        evidence = Evidence(data, scored, unseen, baselines, refits)
        verdict = against_the_best_baseline(evidence)
        advice = what_would_help(evidence, verdict, has_diverged=has_diverged)
        result = replace(result, verdict=verdict, advice=advice)
    return result


def _write_report(result: RunResult, training: Training, base_model: str) -> None:
    data = training.data
    task, rows = data.learning_task, training.module.rows
    tested = Tested(
        targets=data.row_targets[rows],
        estimates=training.module.estimates,
        describe=lambda at: data.describe(int(rows[at])),
        understood=lambda at: data.row_layout.understood(int(rows[at])),
        training_targets=data.row_targets[data.splits["train"]],
    )
    title = f"{base_model}, fine-tuned on {Path(data.sources['train'].name).name}"
    dropped = ((source.name, row.line, row.reason) for source in data.source_files() for row in source.dropped)
    write_report(training.folder.report, title, result, task, tested, dropped, training.history.state_dict())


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
