"""Early stopping, and the advice that a poor model gets."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping

from lightning_finetune import ConfigError
from lightning_finetune.run.progress import StopEarly, require_monitors
from lightning_finetune.run.settings import StoppingSettings
from lightning_finetune.tasks import Classification
from tests.run.runs import assert_same_bits

LIGHTNINGS = "+callbacks.stop._target_=lightning.pytorch.callbacks.EarlyStopping"


@settings(deadline=None, derandomize=True, max_examples=60)
@given(st.lists(st.integers(0, 8)), st.integers(1, 3), st.sampled_from([0, 1.5]), st.sampled_from(["loss", "accuracy"]))
def test_it_stops_where_lightnings_callback_does(values, patience, min_delta, name):
    history = SimpleNamespace(validations=[])
    ours = StopEarly(
        StoppingSettings(patience, f"val/{name}", min_delta), Classification(["a", "b"]), history, steps=99
    )
    theirs = EarlyStopping(name, min_delta, patience, mode="min" if name == "loss" else "max")
    trainer = SimpleNamespace(sanity_checking=False, should_stop=False)
    for value in values:
        history.validations.append({name: value})
        ours.on_validation_end(trainer, None)
        assert trainer.should_stop == theirs._evaluate_stopping_criteria(torch.tensor(float(value)))[0]
        if trainer.should_stop:
            break


@pytest.mark.parametrize(
    ("more", "steps"),
    [
        (["early_stopping.patience=1", "early_stopping.min_delta=9"], 16),
        (["early_stopping.patience=2", "early_stopping.min_delta=9", "+trainer.val_check_interval=2"], 6),
        ([LIGHTNINGS, *(f"+callbacks.stop.{each}" for each in ("monitor=val/loss", "patience=1", "min_delta=9"))], 16),
    ],
    ids=["keys", "within an epoch", "Lightning's callback"],
)
def test_a_run_that_stopped_early_says_so_and_stays_stopped(command, light, more, steps):
    arguments = [*light, "trainer.max_epochs=9", "resume=true", *more]
    results = []
    for _ in range(2):
        run = command(*arguments)
        assert f"Stopped early, after step {steps} of 72: " in run.output and "improve" in run.output
        results.append({key: run.result[key] for key in ("training", "test", "validation")})
    assert results[0] == results[1] and results[0]["training"]["steps"] == steps
    assert results[0]["training"]["stopped_early"]


@pytest.mark.slow
def test_with_more_patience_it_goes_on_as_if_it_had_never_stopped(command, quick):
    arguments = [*quick, "trainer.max_epochs=4", "early_stopping.min_delta=9", "baselines=false", "resume=true"]
    command(*arguments, "early_stopping.patience=1")
    patient = command(*arguments, "early_stopping.patience=3")
    assert "cannot stop early" in patient.output and not patient.result["training"]["stopped_early"]
    assert_same_bits(patient, command(*quick, "trainer.max_epochs=4", "baselines=false", into="unbroken"))


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        (["early_stopping.patience=1", "early_stopping.monitor=rmse"], "one of macro_f1, accuracy, loss"),
        (["early_stopping.monitor=loss"], "until you set early_stopping.patience"),
        (["early_stopping.patience=1", "data.validation_fraction=0"], "needs validation rows"),
        ([LIGHTNINGS, "+callbacks.stop.monitor=val_loss"], "Did you mean val/loss?"),
    ],
)
def test_a_mistake_is_refused_before_training(command, light, mistake, expected):
    run = command(*light, *mistake, status=2)
    assert expected in run.output and not (run.folder / "checkpoints").exists()


def test_a_callback_of_the_users_own_may_log_what_is_monitored():
    class LogsMore(Callback):
        pass

    require_monitors({"stop": EarlyStopping("val/mine"), "mine": LogsMore()}, ["loss"])
    with pytest.raises(ConfigError, match="does not log"):
        require_monitors({"stop": EarlyStopping("val/mine")}, ["loss"])
    with pytest.raises(ConfigError, match="Did you mean val/loss"):
        require_monitors({"stop": EarlyStopping("val_loss"), "mine": LogsMore()}, ["loss"])


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["trainer.max_steps=1", "baselines=false"]])
def test_a_diverged_run_is_told_to_lower_its_rate(command, quick, more):
    output = command(*quick, "optimizer.lr=100", *more).output
    assert "Training diverged" in output and "Lower optimizer.lr" in output and "Train longer" not in output


def test_a_run_that_has_hardly_begun_is_told_to_train_longer(command, light):
    output = command(*light, "baselines=true", "optimizer.lr=1e-7", "trainer.max_epochs=3").output
    assert "Train longer" in output and "Lower optimizer.lr" not in output
