"""A run that goes on from an earlier model, whose labels may come and go."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_finetune import ConfigError, Predictor, load_model
from lightning_finetune.data.text import TextData
from lightning_finetune.models.encoder import pretrained_classifier
from lightning_finetune.models.starting_points import _matched
from lightning_finetune.run.starting import prepare_start
from tests import tiny
from tests.finished_runs import write_rows

pytestmark = pytest.mark.filterwarnings("ignore::lightning_finetune.FineTuneWarning")
RELEASES = Path(__file__).parents[1] / "releases"
UNMOVED = ("trainer.max_steps=1", "optimizer.lr=1e-30", "precision=32")


def started(name, path, **options):
    data = TextData(path=path, tokenizer=str(name))
    data.load(0)
    return pretrained_classifier(data, name=str(name), **options).eval(), data


def write_new_class(path, seed=5, count=40):
    """Its name comes first, which moves every other output."""
    return tiny.write_csv(path, [(f"fresh broken {text}", "average") for text, _ in tiny.review_rows(count, seed=seed)])


def test_labels_match_loosely_only_where_that_leaves_no_doubt():
    assert _matched(["new", "GOOD", "1", "bad"], ["bad", "good", "LABEL_1"]) == [None, 1, 2, 0]
    assert _matched(["us", "US", "It"], ["US", "it", "IT"]) == [None, 0, None]


@pytest.mark.slow
def test_a_copy_of_the_model_folder_gains_a_class_and_loses_none(command, quick, reviews):
    first = command(*quick, "baselines=false", "precision=32", "export.formats=[torchscript]", into="first")
    shutil.copytree(first.folder / "model", "deployed")
    assert "_name_or_path" not in Path("deployed/config.json").read_text()
    files = [reviews, write_new_class("new.csv")]
    for name in ("first", "deployed"):
        model, data = started(name, files, lora_rank=2)
        inputs = data.inputs(np.arange(8))
        torch.testing.assert_close(model(*inputs)[:, 1:], load_model("first")(*inputs))
        assert model.head_origin.new_labels == (0,) and model(*inputs).argmax(1).all()

    rows = tiny.review_rows(30, seed=8) + [(f"fresh broken tea {'tea ' * at}", "average") for at in range(10)]
    settings = *quick, *UNMOVED, "model.name=deployed", f"data.test_path={tiny.write_csv('test.csv', rows)}"
    second = command(*settings, f"data.path=[{reviews},new.csv]", into="second")
    answers = Predictor("deployed").predict([text for text, _ in rows])
    accuracy = np.mean([answer.label == label for answer, (_, label) in zip(answers, rows, strict=True)])
    assert second.result["baselines"]["untouched_model"]["accuracy"] == pytest.approx(accuracy)
    assert "is kept. It gains 'average'." in second.output

    tiny.write_csv("good.csv", [row for row in tiny.review_rows(60, seed=6) if row[1] == "good"])
    lacking = *settings, "data.path=[new.csv,good.csv]", "dry_run=true"
    assert "would never give these: 'bad'." in command(*lacking, status=2).output
    forgetting = command(*quick, "model.name=deployed", *lacking[-2:], "model.forget_labels=true")
    assert "It gains 'average' and loses 'bad'." in forgetting.output

    Path("deployed/model.pt").write_bytes(b"half a file")
    assert "is damaged" in command(*quick, "model.name=deployed", status=2).output


@pytest.mark.parametrize(("inputs", "task"), [("text", "multi_label"), ("words", "tagging")])
@pytest.mark.parametrize("part", ["", "model/hf"])
def test_labels_and_kinds_of_spans_come_and_go(finished, tmp_path, inputs, task, part):
    earlier = finished(inputs, task)
    known = Predictor(earlier.folder / "model").labels
    write_rows(tmp_path / "old.csv", inputs, task)
    renamed = known[-1].removeprefix("I-")
    (tmp_path / "new.csv").write_text((tmp_path / "old.csv").read_text().replace(renamed, "aaa"))
    with pytest.raises(ConfigError, match=f"would never give these: '{renamed}'"):
        started(earlier.folder / part, tmp_path / "new.csv")
    model, data = started(earlier.folder / part, [tmp_path / "old.csv", tmp_path / "new.csv"])
    batch = data.inputs(np.arange(4))
    assert len(data.labels) - len(known) == len(model.head_origin.new_labels) > 0
    kept = model(*batch)[..., [data.labels.index(label) for label in known]]
    torch.testing.assert_close(kept, load_model(earlier.folder)(*batch), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("release", "job", "file"),
    [
        ("004faee", "text", "reviews.csv"),
        ("c256e4d", "text", "reviews.csv"),
        ("c256e4d", "native", "reviews.csv"),
        ("c256e4d", "pairs", "pairs.csv"),
        ("c256e4d", "label_lists", "label_lists.csv"),
        ("c256e4d", "tags", "tags.conll"),
    ],
)
def test_the_model_folder_of_a_release_is_a_start(tmp_path, release, job, file):
    folder = shutil.copytree(RELEASES / release / job / "finished/model", tmp_path / "deployed")
    model, data = started(folder, RELEASES / release / file)
    inputs = data.inputs(np.arange(4))
    assert model.head_origin.is_kept
    torch.testing.assert_close(model(*inputs), torch.jit.load(folder / "model.pt")(*inputs), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("part", ["004faee/text/finished/model", "c256e4d/native/finished", "c256e4d/text/finished"])
def test_the_class_weights_in_the_head_of_a_release_count_once(monkeypatch, reviews, part):
    monkeypatch.chdir(RELEASES / part.partition("/")[0])
    data = TextData(path=reviews, tokenizer="bert")
    data.load(0)
    model = pretrained_classifier(data, name=str(RELEASES / part))
    bias = model.head.bias.clone()
    start = prepare_start(model, data, torch.device("cpu"), "32-true", may_cache=False, with_baseline=False)
    start.apply(model, data)
    assert start.kept and data.label_weights() is not None and torch.equal(model.head.bias, bias)


def test_no_calibration_rests_on_rows_that_the_model_may_have_learned(command, bare):
    folder = RELEASES / "c256e4d/native/finished/model"
    test, validation = (tiny.write_reviews(f"{seed}.csv", 40, seed) for seed in (7, 8))
    settings = *bare, *UNMOVED, f"model.name={folder}", f"data.test_path={test}"
    run = command(*settings, "data.validation_fraction=0.2")
    assert run.result["scoring"]["calibrated_on"] == 0 and "needs data.validation_path" in run.output
    run = command(*settings, f"data.validation_path={validation}", into="vouched")
    assert run.result["scoring"]["calibrated_on"] == 40


def test_an_archive_gains_a_class_month_after_month(command, quick):
    folder, old = RELEASES / "004faee/text/finished/model", RELEASES / "004faee/reviews.csv"
    write_new_class("new.csv")
    settings = [*quick, *UNMOVED, f"data.path=[{old},new.csv]", f"data.test_path={write_new_class('test.csv', 6, 10)}"]
    assert "no LoRA" in command(*settings, f"model.name={folder}", "model.lora_rank=1", status=2).output
    run = command(*settings, f"model.name={folder}", "export.formats=[torchscript]")
    assert run.result["baselines"]["untouched_model"]["accuracy"] == 0
    model, data = started(folder, [old, "new.csv"])
    inputs = data.inputs(np.arange(4))
    torch.testing.assert_close(model(*inputs)[:, 1:], torch.jit.load(folder / "model.pt")(*inputs))
    assert "blueprint" not in json.loads((run.folder / "model/config.json").read_text())
    assert started(run.folder, [old, "new.csv"])[0].head_origin[:3:2] == (True, ())
