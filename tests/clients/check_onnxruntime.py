"""The Java client on ONNX Runtime against the Predictor. run.sh builds it, and then runs this file."""

import os
from pathlib import Path

import numpy as np
import pytest

from lightning_finetune import Predictor
from lightning_finetune.model_folder import FILE_OF_FORMAT
from tests import tiny
from tests.clients.check_clients import as_lines, java, train
from tests.finished_runs import write_rows

TEXTS = [
    *(text for text, _ in tiny.review_rows(8, seed=9)),
    'Crème brûlée — 很好 😋 "GREAT"!',
    "great " * 300 + "awful",
]


@pytest.fixture(scope="module", params=["given"] if os.environ.get("MODEL_FOLDER") else ["text", "pair", "multi_label"])
def folder(request, tmp_path_factory):
    if request.param == "given":
        if not (Path(os.environ["MODEL_FOLDER"]) / "model.int8.onnx").exists():
            pytest.skip("MODEL_FOLDER was not exported with onnx_int8")
        return Path(os.environ["MODEL_FOLDER"])
    scratch = tmp_path_factory.mktemp(request.param)
    inputs, task = ("text", "multi_label") if request.param == "multi_label" else (request.param, "classification")
    write_rows(scratch / "rows.csv", inputs, task)
    bert = tiny.write_bert(scratch / "bert", layers=2 if request.param == "text" else 1)
    settings = f"data.path={scratch}/rows.csv", f"model.name={bert}", "data.max_length=24", "trainer.max_epochs=6"
    return train(scratch, "+experiment=bert_reviews", *settings, "export.formats=[onnx_int8]")


@pytest.mark.parametrize("name", ["onnx", "onnx_int8"])
def test_java_gives_the_probabilities_of_python_from_raw_text(folder, name, tmp_path):
    model, is_pair = Predictor(folder, format=name), '"token_type_ids"' in (folder / "config.json").read_text()
    rows = list(zip(TEXTS, reversed(TEXTS), strict=True)) if is_pair else TEXTS
    (tmp_path / "texts.txt").write_text(as_lines(map("\t".join, rows) if is_pair else rows), encoding="utf-8")
    output = java("onnxruntime", "Answer", folder / FILE_OF_FORMAT[name], tmp_path / "texts.txt")
    answers = [dict(item.rsplit("=", 1) for item in line.split("\t")) for line in output.splitlines()]
    expected = model.probabilities(rows)
    assert expected.std(0).max() > 0.005, "these texts could not tell a wrong client from a right one"
    np.testing.assert_allclose(
        [[float(each[label]) for label in model.labels] for each in answers], expected, atol=1e-4
    )


def test_java_abstains_on_the_rows_that_python_does(folder, tmp_path):
    texts = [text for text, _ in tiny.review_rows(40, seed=3)] + write_rows(
        tmp_path / "rows.csv", "text", "regression", 40
    )[0]
    is_pair = '"token_type_ids"' in (folder / "config.json").read_text()
    pairs = [tuple(row.values()) for row in write_rows(tmp_path / "rows.csv", "pair", "regression", 40)[0]]
    rows = [*zip(texts, reversed(texts), strict=True), *pairs] if is_pair else texts
    (tmp_path / "texts.txt").write_text(as_lines(map("\t".join, rows) if is_pair else rows), encoding="utf-8")
    arguments = "onnxruntime", "Answer", folder / "model.onnx", tmp_path / "texts.txt", "--abstain"
    expected = [label is None for label, _ in Predictor(folder, format="onnx", abstain=0.255).predict(rows)]
    assert len(set(expected)) == 2, "these texts could not tell a wrong client from a right one"
    assert [line == "no answer" for line in java(*arguments, "0.255").splitlines()] == expected
    assert "too few" in java(*arguments, "0.0001", status=2) and "below 1" in java(*arguments, "5", status=2)


def test_serving_properties_names_a_file_that_is_there(folder):
    properties = dict(line.split("=") for line in (folder / "serving.properties").read_text().splitlines())
    suffix = {"PyTorch": ".pt", "OnnxRuntime": ".onnx"}[properties["engine"]]
    assert (folder / properties["option.modelName"]).with_suffix(suffix).is_file()
