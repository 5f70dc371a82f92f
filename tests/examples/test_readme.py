"""The README's code blocks, given the names that they leave to the reader. tests/commands runs the opening one."""

import copy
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

from lightning_finetune import FineTuneModule, GradientError
from tests import tiny
from tests.examples.pages import code_blocks, run_lines, write_default_encoder
from tests.run.runs import read_rows

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def block_with(words):
    (block,) = (each for each in code_blocks("README.md") if words in each)
    return block


def small_job():
    features = torch.randn(128, 8)
    loader = DataLoader(TensorDataset(features, features[:, :3].argmax(1)), batch_size=16)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)), loader


def test_watch_stops_a_loop_that_cuts_a_layer_off():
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
        exec(block_with("with watch("), {"model": model, "trainer": SimpleNamespace(train=train)})


def test_the_callbacks_export_the_trained_model():
    model, loader = small_job()
    untrained, features = copy.deepcopy(model), torch.randn(5, 8)
    names = {"your_module": FineTuneModule(model, cross_entropy), "loader": loader}
    exec(block_with("GradientCollector()"), names | {"Trainer": partial(Trainer, max_epochs=2, accelerator="cpu")})
    torch.testing.assert_close(torch.jit.load("model.pt")(features), model(features))
    assert not torch.equal(model(features), untrained(features))


def test_a_file_alone_gives_a_model_that_answers(capfd):
    write_default_encoder()
    rows = tiny.review_rows(2050)
    tiny.write_csv("reviews.csv", rows[50:]), tiny.write_csv("labelled_reviews.csv", rows[:50])
    tiny.write_csv("new_reviews.csv", [row[:1] for row in rows[:50]], ["text"])
    train, later = block_with("lightning-finetune-predict outputs/RUN").split("\n", 1)
    run_lines(train, capfd)
    (folder,) = Path("outputs").iterdir()
    said = run_lines(later.replace("RUN", folder.name), capfd)
    answers = [row["prediction"] for row in read_rows(Path("answers.csv"))]
    accuracy = np.mean([answer == label for answer, (_, label) in zip(answers, rows[:50], strict=True)])
    assert accuracy > 0.85 and f"{accuracy:.3f}" in said


def test_the_exported_file_gives_the_models_logits(bert):
    from onnxruntime import InferenceSession
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(bert, num_hidden_layers=1, initializer_range=1.0)
    tokenizer, texts = AutoTokenizer.from_pretrained(bert), [text for text, _ in tiny.review_rows(7)]
    exec(block_with("export_model("), {"model": model, "tokenizer": tokenizer, "texts": texts[:2]})
    inputs = tokenizer(texts[2:], padding=True, return_tensors="pt")
    logits = InferenceSession("model.onnx").run(None, {name: each.numpy() for name, each in inputs.items()})[0]
    np.testing.assert_allclose(logits, model(**inputs).logits.detach(), atol=1e-4)
