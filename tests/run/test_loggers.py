"""Loggers on their real packages, offline, and Lightning's own callbacks in a run."""

import csv
import os
import subprocess
import sys

import pytest
import yaml
from lightning.pytorch.loggers import CSVLogger

from lightning_finetune import ExportError
from lightning_finetune.run.credentials import Credentials
from lightning_finetune.run.loggers import logging_to
from tests.run.runs import TRAIN, Run, names_in

CHECKPOINT = "+callbacks.keep._target_=lightning.pytorch.callbacks.ModelCheckpoint"


class LosesItsServer(CSVLogger):
    calls = 0

    def log_metrics(self, metrics, step=None):
        LosesItsServer.calls += 1
        raise ConnectionError("the server is gone")


def with_no_name(save_dir):
    return CSVLogger(save_dir)


def final_scores(run):
    result = run.result
    return {
        "test/accuracy": result["test"]["accuracy"],
        "best/loss": result["validation"]["loss"],
        "baselines/majority/loss": result["baselines"]["majority"]["loss"],
    }


def test_csv_gets_the_settings_and_the_final_scores(command, light):
    run = command(*light, "baselines=true", "trainer.max_steps=1", f"logger._target_={__name__}.with_no_name")
    (logs,) = run.folder.glob("*/version_0")
    assert yaml.safe_load((logs / "hparams.yaml").read_text())["optimizer.lr"] == 3e-3
    last = list(csv.DictReader((logs / "metrics.csv").read_text().splitlines()))[-1]
    assert {name: float(last[name]) for name in final_scores(run)} == final_scores(run)


def test_tensorboard_gets_them_for_its_table_of_runs(command, light):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = command(*light, "baselines=true", "trainer.max_steps=1", "logger=tensorboard")
    events = EventAccumulator(str(run.folder / "logs" / "version_0")).Reload()
    assert {name: events.Scalars(name)[-1].value for name in final_scores(run)} == pytest.approx(final_scores(run))
    table = b"".join(events.PluginTagToContent("hparams").values())
    assert b"optimizer.lr" in table and b"test/accuracy" in table


def test_a_logger_that_fails_on_the_way_is_one_warning(command, light, monkeypatch):
    monkeypatch.setattr(LosesItsServer, "calls", 0)
    run = command(*light, f"logger._target_={__name__}.LosesItsServer")
    assert run.output.count("the server is gone") == LosesItsServer.calls == 1
    assert any("The logger failed" in warning for warning in run.result["warnings"])
    assert run.result["training"]["steps"] == 16


@pytest.mark.parametrize("error", [ExportError, SystemExit])
def test_a_run_that_fails_after_fitting_is_never_told_to_have_succeeded(tmp_path, error):
    logger, statuses = CSVLogger(tmp_path), []
    logger.finalize = statuses.append
    with pytest.raises(error), logging_to(logger, {}, Credentials({})):
        logger.finalize("success")  # As Lightning does.
        raise error
    assert statuses == ["failed"]


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_telemetry_is_off_before_the_import_and_a_missing_package_is_named(command, quick, monkeypatch, name):
    variable, off = {"wandb": ("WANDB_ERROR_REPORTING", "false"), "mlflow": ("MLFLOW_DISABLE_TELEMETRY", "true")}[name]
    monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delenv(variable)
    assert f".[{name}]" in command(*quick, f"logger={name}", status=2).output
    assert os.environ[variable] == off


@pytest.mark.slow
def test_mlflow(command, quick):
    from mlflow import MlflowClient

    arguments = [*quick, "trainer.max_steps=2", "logger=mlflow"]
    assert "cannot start" in command(*arguments, "logger.tracking_uri=nonsense:x", status=2).output
    assert names_in(command(*arguments, "dry_run=true").folder) == ["result.json"]
    run = command(*arguments)
    client = MlflowClient(f"sqlite:///{run.folder}/logs/mlflow.db")
    (logged,) = client.search_runs([client.get_experiment_by_name("lightning-finetune").experiment_id])
    assert (logged.info.status, logged.info.run_name) == ("FINISHED", "run")
    assert logged.data.params["optimizer.lr"] == "0.003" and "val/loss" in logged.data.metrics
    assert {name: logged.data.metrics[name] for name in final_scores(run)} == final_scores(run)
    assert names_in(run.folder.parent) == ["run"]


@pytest.mark.slow
def test_wandb_gets_a_run_for_each_job_of_a_sweep(quick, tmp_path):
    homes = {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")}
    arguments = [*quick, "trainer.max_steps=2", "logger=wandb", "output_dir=run", "-m", "optimizer.lr=0.00123,0.00456"]
    done = subprocess.run([*TRAIN, *arguments], cwd=tmp_path, env=os.environ | homes, capture_output=True, text=True)
    assert done.returncode == 0 and "logger failed" not in done.stderr, done.stderr
    for job, rate in (("0", b"0.00123"), ("1", b"0.00456")):
        run = Run(tmp_path / "run" / job)
        (stored,) = run.folder.glob("logs/wandb/offline-run-*/*.wandb")
        records = stored.read_bytes()
        assert records.partition(b"optimizer.lr")[2] and rate in records
        assert all(name.encode() in records and repr(v).encode() in records for name, v in final_scores(run).items())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_model_checkpoint_and_a_progress_bar(command, quick):
    options = [f"+callbacks.keep.{each}" for each in ("monitor=val/loss", "filename=best", "save_last=true")]
    bar = "+callbacks.bar._target_=lightning.pytorch.callbacks.TQDMProgressBar"
    arguments = [*quick, CHECKPOINT, *options, bar, "logger=none", "resume=true"]
    run = command(*arguments)
    assert "Epoch 1: 100%" in run.output and "Training: 16/16" not in run.output
    assert names_in(run.folder / "checkpoints") == ["best.ckpt", "keep", "last.ckpt"]
    assert names_in(run.folder / "checkpoints" / "keep") == ["best.ckpt", "last.ckpt"]
    assert command(*arguments, "trainer.max_epochs=3").result["training"]["steps"] == 24
    refused = command(*quick, CHECKPOINT, "+callbacks.keep.dirpath=other/checkpoints", into="other", status=2)
    assert "the run's own" in refused.output
