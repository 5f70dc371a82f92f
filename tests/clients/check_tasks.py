"""The DJL client of every task against Python's Predictor. run.sh builds it, and then runs this file."""

import json
import os
import random
from pathlib import Path

import pytest

from lightning_finetune import Predictor
from lightning_finetune.model_folder import read_model_config
from tests import tiny
from tests.clients.check_clients import TOLERANCE, as_lines, java
from tests.tasks import files

GIVEN = os.environ.get("MODEL_FOLDER")
ODD_WORDS = ["Great-Tasty", "lovely,", "(awful)", "😋", "很好", "fresh\N{COMBINING ACUTE ACCENT}", "\N{NO-BREAK SPACE}"]
ODD_WORDS += ["@tasty", "@", "tea-😋-box", "서울", "zero\N{ZERO WIDTH SPACE}width"]


def texts(rng, count):
    """Some are several times as long as the model's 24 tokens."""
    words = [*tiny.GOOD, *tiny.BAD, *tiny.FILLER, *ODD_WORDS]
    return [" ".join([*rng.choices(words, k=rng.choice([1, 4, 9, 70])), "tea"]) for _ in range(count)]


@pytest.fixture(params=["given"] if GIVEN else ["pairs", "label_lists", "prices", "tags"])
def folder(request, command, quick):
    if GIVEN:
        return Path(GIVEN)
    path = files.WRITERS[request.param]("rows.txt")
    return command(*quick, f"data.path={path}", *files.SETTINGS, "export.formats=[torchscript]").folder / "model"


def test_djl_predicts_as_python_does(folder, tmp_path):
    rng, columns = random.Random(0), read_model_config(folder)["text_column"]
    is_pair = isinstance(columns, list)
    rows = list(zip(*(texts(rng, 40) for _ in columns), strict=True)) if is_pair else texts(rng, 40)
    (tmp_path / "texts.txt").write_text(as_lines([*(map("\t".join, rows) if is_pair else rows), ""]), encoding="utf-8")

    *given, blank = map(json.loads, java("djl", "Predict", folder, tmp_path / "texts.txt").splitlines())
    expected = Predictor(folder).predict(rows)
    assert blank is None and len({str(answer.label) for answer in expected}) > 1
    for answer, (label, confidence) in zip(given, expected, strict=True):
        assert answer["prediction"] == (pytest.approx(label, rel=TOLERANCE) if isinstance(label, float) else label)
        if read_model_config(folder)["task"] != "tagging":
            assert answer.get("confidence") == pytest.approx(confidence, abs=TOLERANCE)
