"""Tasks beyond tests/test_contract.py: with the other models, on two processes, and one of the user's own."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_finetune import Predictor
from tests import tiny
from tests.tasks import files


@pytest.fixture
def arguments_for(quick):
    def arguments(kind, **rows):
        write = files.WRITERS[kind]
        paths = f"data.path={write('train.txt', **rows)}", f"data.test_path={write('test.txt', count=60, seed=1)}"
        return [*quick, *paths, *files.SETTINGS]

    return arguments


def answers(run, path="test.txt"):
    Predictor(run.folder / "model").predict_file(path, "answers.csv")
    with Path("answers.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_stars_are_classes_with_a_mean_absolute_error(command, quick):
    path = tiny.write_csv("stars.csv", [(text, 1 + at % 5) for at, (text, _) in enumerate(tiny.review_rows(300))])
    run = command(*quick, f"data.path={path}", "trainer.max_steps=2")
    # Each of the five classes is as common, and the first, one star, is given.
    assert run.result["data"]["task"] == "classification" and run.result["baselines"]["majority"]["mae"] == 2
    assert "Mistakes that are furthest off" in (run.folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["scored_pairs", "tags"])
@pytest.mark.parametrize("experiment", ["lstm_reviews", "bert_reviews_lora"])
def test_other_models_learn_other_tasks(command, bert, experiment, kind):
    model = [] if experiment == "lstm_reviews" else [f"model.name={bert}"]
    settings = f"data.path={files.WRITERS[kind]('rows.txt')}", "trainer.accelerator=cpu", "export.formats=[]"
    result = command(f"+experiment={experiment}", *model, *settings, *files.SETTINGS, "trainer.max_epochs=3").result
    constant, *_ = result["baselines"].values()
    assert result["test"]["loss"] < 0.9 * constant["loss"]


@pytest.mark.slow
def test_a_new_task_is_one_class_and_one_config(command, arguments_for, monkeypatch):
    project = Path(__file__).parents[2] / "examples" / "own_task"
    monkeypatch.syspath_prepend(project)
    _, *arguments = arguments_for("prices")
    run = command(
        "--config-dir", project / "conf", "+experiment=upper_bound", *arguments, "export.formats=[torchscript]"
    )
    covered = np.mean([float(row["label"]) <= float(row["prediction"]) for row in answers(run)])
    assert run.result["data"]["task"] == "upper_bound" and 0.75 < covered == run.result["test"]["covered"]
    assert run.result["test"]["loss"] < min(each["loss"] for each in run.result["baselines"].values())
    assert "Predicted against true" in (run.folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["scored_pairs", "label_lists", "tags"])
def test_two_processes_train_as_one(command, arguments_for, kind):
    arguments = [*arguments_for(kind, count=160), "trainer.max_epochs=2", "optimizer.lr=3e-3", "data.batch_size=23"]
    one, two = command(*arguments, into="one"), command(*arguments, "trainer.devices=2", "strategy=ddp", into="two")
    for key in ("validation", "test"):
        assert two.result[key] == pytest.approx(one.result[key], abs=1e-3)
    losses = [run.checkpoint()["callbacks"]["History"]["losses"] for run in (one, two)]
    torch.testing.assert_close(*losses, atol=1e-4, rtol=0)
