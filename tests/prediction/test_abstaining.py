import csv
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from lightning_finetune import ConfigError, Predictor
from lightning_finetune.commands import predict
from lightning_finetune.prediction.abstaining import least_sureness, stored_sureness
from lightning_finetune.tasks.classification import Classification
from lightning_finetune.tasks.regression import Regression
from tests.finished_runs import write_rows


def model_of(confidences, task=None):
    task = task or Classification(["a", "b"])
    config = json.loads(json.dumps({"task": task.name, **stored_sureness(np.array(confidences))}))
    return SimpleNamespace(folder=Path("model"), config=config, task=task)


@pytest.mark.parametrize(("rows", "share"), [(19, 0.05), (30, 0.125), (400, 0.005), (400, 0.5)])
def test_the_share_of_new_rows_with_no_answer_is_the_one_asked_for(rows, share):
    """Of uniform confidences, the share below a value is that value."""
    random = np.random.default_rng(0)
    found = [least_sureness(model_of(random.random(rows)), share) for _ in range(600)]
    assert np.mean(found) == pytest.approx(share, rel=0.12)


def test_rows_that_are_as_sure_as_most_are_answered_despite_rounding():
    for usual in (0.7, 0.999999, 1.0):
        assert 0.6 < least_sureness(model_of([usual] * 100), 0.05) < usual - 1e-5 * (1 - usual)


def test_a_row_that_fits_no_class_is_less_sure_than_one_between_two():
    fits_none, between_two = [0.6, *[0.05] * 8], [0.5, 0.493, *[0.001] * 7]
    sureness = Classification(list("abcdefghi")).sureness(np.array([fits_none, between_two]), str)
    assert sureness[0] == pytest.approx(0.6 / 0.65) and sureness[0] < sureness[1]
    assert Classification(["a", "b"]).sureness(np.array([[0.3, 0.7], [1, 0]]), str) == pytest.approx([0.7, 1])


def test_the_stored_table_stays_small():
    assert len(json.dumps(model_of(np.linspace(0, 1, 100_000)).config)) < 4000


@pytest.mark.parametrize(
    ("model", "share", "cause"),
    [
        (model_of([0.5] * 12), 0.05, "12 held-out rows .* too few .*\nGive 0.08 or more"),
        (model_of([]), 0.05, "too few"),
        (model_of([np.nan], Regression(["y"])), 0.05, "regression model have no confidence"),
        (model_of([np.nan]), 0.05, "earlier release"),
        *((model_of([0.5] * 99), share, "For 5%, give 0.05") for share in (5, 1, -0.1, np.nan, True, "0.05")),
    ],
)
def test_what_cannot_abstain_says_why(model, share, cause):
    with pytest.raises(ConfigError, match=cause):
        least_sureness(model, share)


def test_the_least_sure_rows_get_no_label_in_python_and_in_the_file(classifier, serve):
    folder = classifier.folder / "model"
    rows, _ = write_rows("new.csv", "text", "classification", count=200, seed=7)
    plain, answers = (Predictor(folder, abstain=share).predict(rows) for share in (0, 0.3))
    unsure = [answer.confidence for answer in answers if answer.label is None]
    assert 0.1 < len(unsure) / len(rows) < 0.55
    assert answers == [each._replace(label=None) if each.confidence <= max(unsure) else each for each in plain]

    said = serve(predict, folder, "new.csv", "--abstain", "0.3", "--output", "answers.csv")
    with Path("answers.csv").open(newline="") as file:
        written = [(row["prediction"] or None, float(row["confidence"])) for row in csv.DictReader(file)]
    assert written == [(label, pytest.approx(confidence, abs=1e-6)) for label, confidence in answers]
    assert f"too unsure of {len(unsure)} of 200 rows" in said

    config = json.loads((shutil.copytree(folder, Path("copy")) / "config.json").read_text())
    Path("copy/config.json").write_text(json.dumps(config | {"held_out_sureness": [1]}))
    assert "is damaged" in serve(predict, "copy", "new.csv", "--abstain", "0.3", status=2)
