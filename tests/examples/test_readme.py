"""The README's code blocks, given the names that they leave to the reader."""

import copy
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from lightning_finetune import FineTuneModule, GradientError, Predictor
from tests import tiny
from tests.data.image.pictures import write_folders, write_vit
from tests.examples.pages import code_blocks, default_folder, run_lines, write_default_encoder
from tests.forks import ROOT
from tests.run.runs import read_rows

BLOCKS = code_blocks("README.md")
# The first is run by tests/commands/test_check.py.
NOT_YET_RUN = set(BLOCKS[1:])


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def runs(**words):
    """Each argument of that name gets the one block that has these words."""

    def decorate(test):
        for name, each in words.items():
            (block,) = (block for block in BLOCKS if each in block)
            NOT_YET_RUN.discard(block)
            test = pytest.mark.parametrize(name, [block], ids=[name])(test)
        return pytest.mark.slow(test)

    return decorate


def test_every_block_is_run():
    assert BLOCKS[0].startswith("$ lightning-finetune-check ") and not NOT_YET_RUN


def in_a_shell(line, **environment):
    others = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PYTEST", "PIP_"))}
    done = subprocess.run(line, shell=True, env=others | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@runs(block="pip install", shown="Read 5,000 rows")
def test_a_checkout_installs_trains_and_tests(block, shown):
    """With no network: the dependencies are those of this environment, which the installers must find sufficient."""
    install, train, test = block.splitlines()
    for folder in ("lightning_finetune", "conf"):
        shutil.copytree(ROOT / folder, folder)
    for file in ("pyproject.toml", "constraints.txt", "README.md", "Makefile", "train.py"):
        shutil.copy(ROOT / file, file)
    tools = Path(sys.executable).parent

    venv.create(".venv", symlinks=True)
    (packages,) = Path(".venv").glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    # pip reads "no" as: build with the setuptools that is there.
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "no", "PIP_NO_COMPILE": "no"}
    path = f"{tools}{os.pathsep}{os.environ['PATH']}"
    said = in_a_shell(install, PATH=path, PIP_PYTHON=str(Path(".venv/bin/python").absolute()), **offline)
    assert "does not provide the extra" not in said and (packages / "lightning_finetune/conf/config.yaml").exists()

    # So make trains and tests in this environment, and uv only works out what it would install there.
    here = {"MAKEFLAGS": f"BIN={tools} INSTALL={tools}/uv\\ pip\\ install\\ --dry-run\\ --offline"}
    here |= {"UV_PYTHON": sys.executable, "HF_HUB_OFFLINE": "1", "WORKERS": "0"}
    write_default_encoder()
    said = in_a_shell(train, ARGS="data.max_rows=100 data.validation_fraction=0.1 trainer.max_steps=2", **here)
    (folder,) = Path("outputs").iterdir()
    by_chance = ("...", "  Left ", "The model ")
    expected = [line for line in shown.splitlines() if not line.startswith(by_chance)]
    found = map(without_figures, said.replace(f"{Path.cwd()}/", "").replace(folder.name, "RUN").splitlines())
    assert set(map(without_figures, expected)) <= set(found), said

    Path("tests").mkdir()
    Path("tests/test_two.py").write_text("import pytest\ndef test_a(): pass\n@pytest.mark.slow\ndef test_b(): 1 / 0")
    tested = in_a_shell(test, **here)
    assert "1 passed, 1 deselected" in tested and "does not have an extra" not in said + tested


def without_figures(line):
    return " ".join(re.sub(r"\d[\d,.e+-]*", "N", line).split())


def small_job():
    features = torch.randn(128, 8)
    loader = DataLoader(TensorDataset(features, features[:, :3].argmax(1)), batch_size=16)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)), loader


@runs(block="with watch(")
def test_watch_stops_a_loop_that_cuts_a_layer_off(block):
    model, loader = small_job()

    def train():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for features, labels in [*loader] * 10:
            optimizer.zero_grad()
            with torch.no_grad():
                hidden = model[0](features)
            cross_entropy(model[2](hidden), labels).backward()
            optimizer.step()

    with pytest.raises(GradientError, match="no_grad"):
        exec(block, {"model": model, "trainer": SimpleNamespace(train=train)})


@runs(block="GradientCollector()")
def test_the_callbacks_export_the_trained_model(block):
    model, loader = small_job()
    untrained, features = copy.deepcopy(model), torch.randn(5, 8)
    names = {"your_module": FineTuneModule(model, cross_entropy), "loader": loader}
    exec(block, names | {"Trainer": partial(Trainer, max_epochs=2, accelerator="cpu")})
    torch.testing.assert_close(torch.jit.load("model.pt")(features), model(features))
    assert not torch.equal(model(features), untrained(features))


@runs(block="lightning-finetune-predict")
def test_a_file_or_a_folder_alone_gives_a_model_that_answers(block, capfd):
    write_default_encoder()
    rows = tiny.review_rows(2050)
    tiny.write_csv("reviews.csv", rows[50:]), tiny.write_csv("labelled_reviews.csv", rows[:50])
    tiny.write_csv("new_reviews.csv", [row[:1] for row in rows[:50]], ["text"])
    train, *later, train_on_photos = block.splitlines()
    run_lines(train, capfd)
    (folder,) = Path("outputs").iterdir()
    said = run_lines("\n".join(later).replace("RUN", folder.name), capfd)
    answers = [row["prediction"] for row in read_rows(Path("answers.csv"))]
    accuracy = np.mean([answer == label for answer, (_, label) in zip(answers, rows[:50], strict=True)])
    assert accuracy > 0.85 and f"{accuracy:.3f}" in said

    write_vit(default_folder("backbone")), write_folders("photos")
    run_lines(train_on_photos, capfd)
    (other,) = set(Path("outputs").iterdir()) - {folder}
    assert Predictor(other / "model").predict([Path("photos/top/0.jpg")])[0].label == "top"


@runs(block="export_model(")
def test_the_exported_file_gives_the_models_logits(block, bert):
    from onnxruntime import InferenceSession
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(bert, num_hidden_layers=1, initializer_range=1.0)
    tokenizer, texts = AutoTokenizer.from_pretrained(bert), [text for text, _ in tiny.review_rows(7)]
    exec(block, {"model": model, "tokenizer": tokenizer, "texts": texts[:2]})
    inputs = tokenizer(texts[2:], padding=True, return_tensors="pt")
    logits = InferenceSession("model.onnx").run(None, {name: each.numpy() for name, each in inputs.items()})[0]
    np.testing.assert_allclose(logits, model(**inputs).logits.detach(), atol=1e-4)
