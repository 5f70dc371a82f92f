"""Each client on texts of several windows, against Python's Predictor. run.sh builds them, and then runs this file."""

import json
import os
import random

import numpy as np
import pytest
import torch

from lightning_finetune import Predictor
from lightning_finetune.model_folder import read_model_config
from tests import tiny
from tests.clients.check_clients import TOLERANCE, as_lines, java, run, token_ids, train
from tests.finished_runs import write_rows

# The model reads 300 tokens at once, and a longer text in windows of 256. The marks and the prompt take 4.
LENGTHS = [3, 296, 297, 9, 504, 505, 3000, 120, 130]


@pytest.fixture(scope="module", params=["text", "pair"])
def folder(request, tmp_path_factory):
    scratch = tmp_path_factory.mktemp(request.param)
    write_rows(scratch / "rows.csv", request.param, "classification")
    pooling = {"pooling_mode": ["cls", "max", "weightedmean", "lasttoken"], "include_prompt": False}
    bert = tiny.write_recipe(tiny.write_bert(scratch / "bert", positions=300, layers=1), pooling, prompt="my dog ")
    settings = f"data.path={scratch}/rows.csv", f"model.name={bert}", "trainer.max_epochs=6"
    return train(scratch, "+experiment=bert_reviews", *settings, "export.formats=[torchscript,onnx]")


def text_of(rng, length):
    """Its end says the opposite of its start."""
    first, last = rng.sample(["great", "awful"], 2)
    cues = [first] * (length // 3) + [last] * (length - length // 3)
    return " ".join(rng.choice([cue, rng.choice(tiny.FILLER)]) for cue in cues)


def test_each_client_reads_a_long_text_to_its_end(folder, tmp_path):
    rng, config, model = random.Random(0), read_model_config(folder), Predictor(folder)
    rows = lines = [text_of(rng, length) for length in LENGTHS]
    if config["inputs"] == "pair":
        rows = [(first, second) for first in rows for second in rows]
        lines = list(map("\t".join, rows))
    (tmp_path / "texts.txt").write_text(as_lines(lines), encoding="utf-8")
    expected = model.probabilities(rows)
    assert expected.std(0).max() > 50 * TOLERANCE, "these texts could not tell a wrong client from a right one"

    output = java("onnxruntime", "Answer", folder / "model.onnx", tmp_path / "texts.txt")
    answers = [dict(item.rsplit("=", 1) for item in line.split("\t")) for line in output.splitlines()]
    given = [[float(each[label]) for label in model.labels] for each in answers]
    np.testing.assert_allclose(given, expected, atol=TOLERANCE)

    answers = list(map(json.loads, java("djl", "Predict", folder, tmp_path / "texts.txt").splitlines()))
    labels, confidences = zip(*model.predict(rows), strict=True)
    assert tuple(each["prediction"] for each in answers) == labels
    np.testing.assert_allclose([each["confidence"] for each in answers], confidences, atol=TOLERANCE)

    if config["inputs"] == "text":
        output = run([os.environ["CPP_CLIENT"], folder / "model.pt", config["pad_token_id"]], token_ids(folder, lines))
        logits = torch.tensor([[float(word) for word in line.split()] for line in output.splitlines()])
        np.testing.assert_allclose(logits.softmax(-1), expected, atol=TOLERANCE)
