"""Predictor pads a row only where that cannot change its answer."""

import json
import random
import shutil

import numpy as np
import pytest

from lightning_finetune import Predictor
from lightning_finetune.data.text.encoder import TokenRows, Tokens
from lightning_finetune.prediction.served import PADDING_KEY, ServedModel


@pytest.mark.parametrize("count", [1, 30, 300, 3000])
def test_each_example_is_in_one_batch_with_little_padding(count):
    rng = random.Random(count)
    lengths = [min(600, 1 + int(rng.lognormvariate(4, 1))) for _ in range(count)]
    rows, some = TokenRows((Tokens([1] * each, [], None) for each in lengths), 0), np.arange(0, count, 2)
    batches, unpadded = list(rows.padded_batches(some)), list(rows.batches(some))
    assert sorted(np.concatenate(batches)) == list(some)
    assert sum(rows.inputs(batch)[0].size for batch in batches) <= 1.1 * rows.lengths[some].sum()
    assert len(batches) < len(unpadded) or count == 1
    assert list(rows.padded_batches(some[:0])) == []


def masks_given(model, rows):
    masks, forward = [], model._model._forward
    model._model._forward = lambda *inputs: masks.append(inputs[1]) or forward(*inputs)
    model.predict(rows)
    return masks


@pytest.mark.parametrize(
    ("inputs", "task"), [("text", "classification"), ("pair", "classification"), ("words", "tagging")]
)
def test_a_padded_row_gets_the_answer_that_it_gets_alone(finished, inputs, task):
    run = finished(inputs, task)
    model, rows = Predictor(run.folder / "model"), run.rows[:12]
    assert not all(mask.all() for mask in masks_given(model, rows))
    for row, together in zip(rows, model.probabilities(rows), strict=True):
        np.testing.assert_allclose(together, model.probabilities([row])[0], atol=1e-6)


def test_a_file_that_the_run_has_not_listed_gets_no_padding(classifier, tmp_path):
    file = shutil.copytree(classifier.folder / "model", tmp_path / "model") / "config.json"
    config = json.loads(file.read_text())
    assert config.pop(PADDING_KEY) == ["huggingface"]
    for listed in ({}, {PADDING_KEY: ["onnx"]}):
        file.write_text(json.dumps(config | listed))
        assert all(mask.all() for mask in masks_given(Predictor(file.parent), classifier.rows))


def test_a_file_is_listed_only_if_padding_was_seen_to_have_no_say(classifier):
    served = ServedModel(classifier.folder / "model", None)
    rows, forward = served.encoder.parse_rows(classifier.rows), served._forward
    assert served.ignores_padding(rows) and not served.ignores_padding(["great tea", "stale box"])
    for sway in (1e-3, np.nan):
        served._forward = lambda ids, mask, sway=sway: forward(ids, mask) + np.where(mask.all(1), 0, sway)[:, None]
        assert not served.ignores_padding(rows)
    served._forward = lambda ids, mask: forward(ids, mask) if mask.all() else 1 / 0
    assert not served.ignores_padding(rows)
