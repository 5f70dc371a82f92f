"""Baselines cost little, and nothing after training can take a run's result."""

import errno
import io
import json
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from sklearn.metrics.pairwise import cosine_similarity

from lightning_finetune import FineTuneError
from lightning_finetune.data.text import TextData
from lightning_finetune.tasks import linear


def fail(*arguments):
    raise MemoryError("5.6 GB")


def test_the_result_is_there_before_the_baselines_and_one_that_fails_is_a_warning(command, quick, monkeypatch):
    seen = []

    def look_and_fail(*arguments, **options):
        seen.append(json.loads(Path("run/result.json").read_text()))
        fail()

    monkeypatch.setattr("lightning_finetune.data.text.datamodule.tfidf_baseline", look_and_fail)
    run = command(*quick, "trainer.max_steps=1")
    assert seen[0]["test"] == run.result["test"] and list(run.result["baselines"]) == ["majority", "frozen_encoder"]
    assert "Scoring the TF-IDF baseline" in run.output
    assert "The TF-IDF baseline is left out. MemoryError: 5.6 GB" in run.output
    assert any("baseline is left out" in warning for warning in run.result["warnings"])


def test_a_users_own_code_that_fails_after_training_is_a_warning(command, quick, monkeypatch):
    monkeypatch.setattr(TextData, "baselines", fail)
    monkeypatch.setattr("lightning_finetune.run.job.write_report", fail)
    monkeypatch.setattr("lightning_finetune.run.starting.FrozenHeads.baseline", fail)
    run = command(*quick, "trainer.max_steps=1")
    assert "majority" in run.result["baselines"] and "Report  " not in run.output
    assert run.output.count("5.6 GB") == 3


@pytest.mark.slow
def test_the_scores_outlast_a_failure_to_write_the_clients_files(command, quick, monkeypatch):
    monkeypatch.setattr(TextData, "write_model_files", fail)
    with pytest.raises(MemoryError):
        command(*quick, "trainer.max_steps=1", "export.formats=[torchscript]")
    assert json.loads(Path("run/result.json").read_text())["test"]["loss"] > 0


def test_no_baselines_and_a_full_standard_output(command, light, monkeypatch):
    class Full(io.StringIO):
        def write(self, text):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(sys, "stdout", Full())
    run = command(*light, "trainer.max_steps=1")
    assert run.result["baselines"] == {} and "baseline" not in run.output and (run.folder / "report.html").exists()
    assert "Cannot write to the standard output: No space" in run.output and "this model" in run.output


def words(rows, width):
    rng = np.random.default_rng(0)
    places = np.repeat(np.arange(rows), 10), rng.integers(width, size=10 * rows)
    return sparse.csr_matrix((rng.random(10 * rows), places), shape=(rows, width))


def test_many_classes_get_the_nearest_centroid_in_little_memory():
    features, label_ids = words(4500, 20_000), np.arange(4500) % 1500
    tracemalloc.start()
    (model,) = linear.classifiers(features, label_ids, 1501, [{"C": 1}, {"C": 10}])
    probabilities = model(features[:20])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1500 * 20_000 * 8 / 10
    assert probabilities.sum(1) == pytest.approx(1) and probabilities.argmax(1).tolist() == list(range(20))
    rows = features[label_ids == 7].toarray()
    centroid = (rows / np.linalg.norm(rows, axis=1, keepdims=True)).mean(0, keepdims=True)
    # The last class has no rows, and so the logit 0.
    logits = np.log(probabilities[:, 7] / probabilities[:, 1500])
    assert logits == pytest.approx(20 * cosine_similarity(features[:20], centroid)[:, 0])


def test_a_smaller_budget_gives_up_settings_then_rows_and_then_says_so(monkeypatch):
    fits = []
    monkeypatch.setattr(linear, "_logistic_regression", lambda x, y, classes, options: fits.append((len(y), options)))
    features, settings = words(8000, 100), [{"C": 1}, {"C": 10}]

    def fitted(budget, make, *targets):
        fits.clear()
        monkeypatch.setattr(linear, "_MOST_WORK", budget)
        list(make(features, *targets, settings))
        return sorted({(rows, options["C"]) for rows, options in fits})

    classes, labels = (linear.classifiers, np.arange(8000) % 3, 3), (linear.classifiers_per_label, np.eye(8000, 2))
    assert fitted(1e9, *classes) == fitted(1e9, *labels) == [(8000, 1), (8000, 10)]
    assert fitted(1e8, *classes) == fitted(2e7, *labels) == [(8000, 10)]
    assert fitted(1e7, *classes) == [] and fitted(1e7, *labels) == [(4000, 10)]
    with pytest.raises(FineTuneError, match="too long"):
        fitted(6.1e6, *labels)
