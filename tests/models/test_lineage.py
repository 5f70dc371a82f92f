"""The rows that a model has trained on are found from every part of its run, and never scored."""

import csv
import shutil
from itertools import compress
from pathlib import Path

import numpy as np
import pytest

from lightning_finetune import ConfigError, FineTuneWarning, Predictor
from lightning_finetune.data.text.hashes import text_hashes
from lightning_finetune.data.trained_rows import TrainedRows
from lightning_finetune.models.lineage import rows_behind
from tests import tiny

RELEASE = Path(__file__).parents[1] / "releases" / "c256e4d"
BRIEFLY = ("trainer.max_steps=1", "baselines=false")


def test_every_part_of_a_run_leads_to_its_rows(classifier, bert, tmp_path):
    run = classifier.folder
    hashes = rows_behind(run).hashes
    assert len(hashes) == classifier.result["data"]["splits"]["train"] and (hashes[1:] > hashes[:-1]).all()
    copy = shutil.copytree(run / "model", tmp_path / "deployed")
    (copy / "model.pt").touch()
    shutil.copytree(run / "checkpoints", tmp_path / "killed" / "checkpoints")
    (tmp_path / "link").symlink_to(copy / "hf")
    for part in (run / "model", run / "model/hf", copy, copy / "model.pt", tmp_path / "killed", tmp_path / "link"):
        assert rows_behind(part).is_complete and np.array_equal(rows_behind(part).hashes, hashes), part
    assert rows_behind(bert).is_complete and len(rows_behind(bert).hashes) == 0
    (copy / "trained_rows.npz").write_bytes(b"PK")
    with pytest.raises(ConfigError, match="damaged"):
        TrainedRows.of_model_folder(copy)


def test_the_rows_of_an_old_model_and_of_a_lone_file_are_not_known(tmp_path):
    old = RELEASE / "native/finished/model"
    alone = Path(shutil.copy(old / "model.pt", tmp_path / "encoder.pt")), shutil.copytree(old / "hf", tmp_path / "hf")
    for part in (RELEASE / "text/stopped", old, old / "hf", old / "model.pt", *alone):
        assert not rows_behind(part).is_complete, part


def test_a_child_adds_its_rows_and_resumes_in_its_parents_place(command, quick, classifier):
    before = rows_behind(classifier.folder).hashes
    shutil.copytree(classifier.folder, "run")
    settings = [*quick, *BRIEFLY, "model.name=run", f"data.tokenizer={classifier.folder}"]
    child = command(*settings, "overwrite=true")
    after, facts = rows_behind(child.folder).hashes, child.result["data"]
    assert (
        np.isin(before, after).all()
        and len(after) == len(before) + facts["splits"]["train"] - facts["rows_trained_before"]
    )
    assert "are in order" in command(*settings, "resume=true", "dry_run=true").output


def test_a_published_folder_asks_for_a_test_file(command, quick, classifier):
    shutil.copytree(classifier.folder / "model/hf", "published", ignore=shutil.ignore_patterns("README.md"))
    settings = [*quick, "model.name=published", "dry_run=true"]
    assert "data.test_path=FILE" in command(*settings, status=2).output
    command(*settings, f"data.test_path={classifier.file}")


def test_evaluation_scores_the_new_rows_apart(classifier, tmp_path):
    trained, new = (
        list(csv.reader(classifier.file.with_name(name).read_text().splitlines())) for name in ("rows.csv", "test.csv")
    )
    rows = [*new[1:], *((f"{text}!", label) for text, label in trained[1:41])]
    predictor = Predictor(classifier.folder / "model")
    with pytest.warns(FineTuneWarning, match="has trained on"):
        result = predictor.evaluate(tiny.write_csv(tmp_path / "mixed.csv", rows, header=new[0]))
    is_new = ~rows_behind(classifier.folder).holds(text_hashes(text for text, _ in rows))
    alone = predictor.evaluate(tiny.write_csv(tmp_path / "new.csv", compress(rows, is_new), header=new[0]))
    assert is_new[: len(new) - 1].all() and 30 <= result["data"]["rows_trained_before"] == (~is_new).sum()
    assert result["test_on_new_rows"] == pytest.approx(alone["test"], abs=1e-5)
    assert alone["data"]["rows_trained_before"] == 0 and "test_on_new_rows" not in alone


@pytest.mark.slow
def test_a_tables_hashes_stay_out_of_the_folder_that_is_passed_on(command):
    path = tiny.write_criteo("log.txt", count=200)
    settings = ["+experiment=deepfm_criteo", f"data.path={path}", "trainer.accelerator=cpu", *BRIEFLY]
    run = command(*settings)
    with pytest.warns(FineTuneWarning, match="has trained on 160 of the 200 rows"):
        Predictor(run.folder / "model").evaluate(path)
    alone = Predictor(shutil.copytree(run.folder / "model", "deployed"))
    assert alone.evaluate(path)["data"]["rows_trained_before"] is None
