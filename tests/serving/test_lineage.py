"""The rows that a model has trained on are found from every part of its run, and never scored."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from lightning_finetune import ConfigError
from lightning_finetune.data.trained_rows import TrainedRows
from lightning_finetune.models.lineage import rows_behind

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
