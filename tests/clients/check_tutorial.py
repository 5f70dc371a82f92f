"""The Java block of docs/tutorial.md, in a real shell. run.sh has fetched what Maven needs."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

from lightning_finetune import Predictor
from tests import tiny
from tests.clients.check_clients import CACHE, ROOT, run
from tests.examples.pages import code_blocks, run_lines, write_default_encoder
from tests.finished_runs import without_export_trials


@pytest.mark.skipif(bool(os.environ.get("MODEL_FOLDER")), reason="the tutorial trains its own model")
def test_the_tutorials_java_gives_the_probabilities_of_python(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MAVEN_OPTS", f"{os.environ.get('MAVEN_OPTS', '')} -Dmaven.repo.local={CACHE / 'maven'}")
    Path("examples").symlink_to(ROOT / "examples")
    write_default_encoder()
    tiny.write_reviews("reviews.csv", count=200)
    *earlier, java = code_blocks("docs/tutorial.md")
    train = next(block for block in earlier if "output_dir=second" in block).strip()
    with without_export_trials():
        run_lines(f"{train} trainer.max_steps=1 baselines=false", capfd)  # tests/examples runs it at full length.

    said, predictor = run(["bash", "-ec", java]), Predictor("second/model")
    expected = predictor.probabilities(Path("texts.txt").read_text().splitlines())
    assert expected.std(0).max() > 0.005, "these texts could not tell a wrong client from a right one"
    found = [list(map(float, re.findall(rf"{label}=(\S+)", said))) for label in predictor.labels]
    np.testing.assert_allclose(np.transpose(found), expected, atol=1e-4)
