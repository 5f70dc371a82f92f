"""Each task from its file, through a stop and a resume, to the report, the exported file and its answers."""

import csv
import json
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

from lightning_finetune import Predictor
from lightning_finetune.model_folder import read_model_config
from tests import tiny
from tests.run.hooks import DISTURB
from tests.run.runs import assert_same_bits
from tests.tasks import files


@pytest.fixture
def arguments_for(quick):
    def arguments(kind):
        write = files.WRITERS[kind]
        paths = f"data.path={write('train.txt')}", f"data.test_path={write('test.txt', count=60, seed=1)}"
        return [*quick, *paths, *files.SETTINGS]

    return arguments


@pytest.fixture
def resumed_run(command, arguments_for, monkeypatch):
    """Stopped in its last epoch, and exported. It must end as the unbroken run does, and beat a constant answer."""

    def run(kind, task, score, baselines, heading):
        arguments = [*arguments_for(kind), DISTURB, "resume=true"]
        unbroken = command(*arguments, "baselines=false", into="unbroken")
        monkeypatch.setenv("DISTURB", f"SIGTERM {unbroken.result['training']['steps'] - 4}")
        command(*arguments, "baselines=false", status=128 + signal.SIGTERM)
        monkeypatch.delenv("DISTURB")
        done = command(*arguments, "export.formats=[torchscript]")

        assert_same_bits(done, unbroken)
        result = done.result
        assert result["data"]["task"] == task and f"Task: {task}." in done.output
        assert result["data"]["rows_dropped"] == 0 and list(result["baselines"]) == [*baselines, "frozen_encoder"]
        assert result["test"][score] > 0.9 and result["baselines"][baselines[1]][score] > 0.9
        assert (result["baselines"][baselines[0]][score] or 0) < 0.7
        assert f"<h2>{heading}</h2>" in (done.folder / "report.html").read_text(encoding="utf-8")
        return done

    return run


def answers(run, path="test.txt"):
    Predictor(run.folder / "model").predict_file(path, "answers.csv")
    with Path("answers.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_pairs(resumed_run):
    run = resumed_run("pairs", "classification", "accuracy", ["majority", "tfidf"], "Confusion matrix")
    rows = answers(run)
    sure_of_truth = [abs((row["prediction"] != row["label"]) - float(row["confidence"])) for row in rows]
    assert -np.log(sure_of_truth).mean() == pytest.approx(run.result["test"]["loss"], abs=1e-4)

    pair = "the great tea box", "the awful tea box"
    given = Predictor(run.folder / "model").predict([pair, pair[::-1], {"sentence2": pair[1], "sentence1": pair[0]}])
    assert [answer.label for answer in given] == ["worse", "better", "worse"]


def test_several_labels(resumed_run):
    run = resumed_run("label_lists", "multi_label", "micro_f1", ["majority", "tfidf"], "Per label")
    rows, binarizer = answers(run), MultiLabelBinarizer(classes=sorted(files.LABEL_OF_WORD.values()))
    true, given = (binarizer.fit_transform([json.loads(row[key]) for row in rows]) for key in ("label", "prediction"))
    for average in ("micro", "macro"):
        assert run.result["test"][f"{average}_f1"] == pytest.approx(metrics.f1_score(true, given, average=average))
    assert run.result["data"]["rows_with_no_label"] > 100
    chosen = run.checkpoint()["callbacks"]["BestWeights"]["choices"]["thresholds"]
    assert read_model_config(run.folder / "model")["thresholds"] == chosen


def test_numbers(resumed_run):
    run = resumed_run("prices", "regression", "pearson", ["mean", "tfidf"], "Predicted against true")
    true, given = np.array([[float(row["label"]), float(row["prediction"])] for row in answers(run)]).T
    expected = {
        "rmse": metrics.root_mean_squared_error(true, given),
        "mae": metrics.mean_absolute_error(true, given),
        "pearson": stats.pearsonr(true, given).statistic,
        "spearman": stats.spearmanr(true, given).statistic,
    }
    assert {name: run.result["test"][name] for name in expected} == pytest.approx(expected, rel=1e-3)
    validations = run.checkpoint()["callbacks"]["History"]["validations"]
    assert run.result["validation"]["rmse"] == min(each["rmse"] for each in validations)


def test_tags(resumed_run):
    run = resumed_run("tags", "tagging", "span_f1", ["majority", "word_features"], "Per kind of span")
    assert run.result["data"]["rows_truncated"] == 0 and len(answers(run)) == 60

    text = "  the tea\N{NO-BREAK SPACE}was " + "this box is Great-Tasty lovely and my dog food is awful and " * 8
    (answer,) = Predictor(run.folder / "model").predict([text])
    assert [(span["label"], span["text"]) for span in answer.label] == [
        ("praise", "Great-Tasty lovely"),
        ("blame", "awful"),
    ] * 8
    assert all(text[span["start"] : span["end"]] == span["text"] for span in answer.label)


def test_stars_are_classes_with_a_mean_absolute_error(command, quick):
    path = tiny.write_csv("stars.csv", [(text, 1 + at % 5) for at, (text, _) in enumerate(tiny.review_rows(300))])
    run = command(*quick, f"data.path={path}", "trainer.max_steps=2")
    # Each of the five classes is as common, and the first, one star, is given.
    assert run.result["data"]["task"] == "classification" and run.result["baselines"]["majority"]["mae"] == 2
    assert "Mistakes that are furthest off" in (run.folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("columns", "task", "score", "baseline"),
    [
        ("price", "regression", "pearson", "linear_regression"),
        ("[a,b]", "multi_label", "micro_f1", "logistic_regression"),
    ],
)
def test_tables(command, columns, task, score, baseline):
    rng = random.Random(0)
    kinds = [rng.randrange(6) for _ in range(1000)]
    rows = [(f"k{kind}", round(900 * kind + rng.gauss(0, 20), 2), kind % 2, int(kind > 2)) for kind in kinds]
    tiny.write_csv("orders.csv", rows, header=("kind", "price", "a", "b"))
    settings = (
        "data.path=orders.csv",
        "data.sparse_columns=[kind]",
        f"data.label_column={columns}",
        "data.batch_size=64",
    )
    result = command("+experiment=deepfm_criteo", *settings, "trainer.accelerator=cpu", "export.formats=[]").result
    assert result["data"]["task"] == task and min(result["test"][score], result["baselines"][baseline][score]) > 0.95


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
    arguments = [*arguments_for(kind), "trainer.max_epochs=2", "optimizer.lr=3e-3", "data.batch_size=23"]
    one, two = command(*arguments, into="one"), command(*arguments, "trainer.devices=2", "strategy=ddp", into="two")
    for key in ("validation", "test"):
        assert two.result[key] == pytest.approx(one.result[key], abs=1e-3)
    losses = [run.checkpoint()["callbacks"]["History"]["losses"] for run in (one, two)]
    torch.testing.assert_close(*losses, atol=1e-4, rtol=0)
