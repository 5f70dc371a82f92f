"""Runs on pictures, beyond what tests/test_contract.py holds for every kind of input."""

import csv
import io
import json
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_finetune import DataError, Predictor, load_model
from lightning_finetune.commands import evaluate, predict
from lightning_finetune.models.image_classifier import ImageClassifier
from tests.data.image.pictures import picture, write_folders, write_timm_resnet, write_vit
from tests.run.hooks import DISTURB
from tests.run.runs import TRAIN, TRAIN_PY, Run, assert_same_bits


@pytest.fixture(scope="module")
def on_pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for seed, (split, count) in enumerate({"train": 19, "val": 4, "test": 6}.items()):
        write_folders(folder / "photos" / split, count, seed)
    return ["+experiment=images", f"data.path={folder}/photos", "trainer.accelerator=cpu", "precision=32"]


@pytest.fixture(scope="module")
def tuning(on_pictures, tmp_path_factory):
    """Ten steps of a backbone with batch norm."""
    backbone = write_timm_resnet(tmp_path_factory.mktemp("timm") / "resnet")
    settings = ["model.frozen=false", "data.augment=[crop,flip]", "data.batch_size=9", "trainer.max_epochs=2"]
    return [*on_pictures, f"model.name={backbone}", *settings, "baselines=false", "export.formats=[]", DISTURB]


def test_folders_pictures_and_paths_get_the_answers_of_the_file(finished, serve):
    folder = finished("image", "classification").folder
    root, model = write_folders("new", 3, suffix="png"), Predictor(folder / "model")
    for name, other in (("bottom", "bad"), ("top", "good")):
        (root / name).rename(root / other)
    picture(7, size=(900, 31)).save(root / "good" / "mistaken.png")
    paths = sorted(root.glob("*/*"))
    pixels = [torch.tensor(np.array(Image.open(path)))[None] for path in paths]
    for network in (torch.jit.load(folder / "model/model.pt"), load_model(folder)):
        expected = torch.cat(list(map(network, pixels))).softmax(1).detach()
        for rows in (paths, map(str, paths), map(Image.open, paths), [each[0].numpy() for each in pixels]):
            np.testing.assert_allclose(model.probabilities(rows), expected, atol=1e-5)
    with pytest.raises(DataError, match=r"Row 1 cannot be answered: 'gone\.jpg' does not exist"):
        model.predict([paths[0], "gone.jpg"])

    (root / "good" / "z.jpg").write_bytes(b"broken")
    shutil.make_archive("new", "zip", root)
    for place in ("new", "new.zip"):
        assert "z.jpg" in serve(predict, folder / "model", place, "--output", "answers.csv")
        *rows, broken = csv.DictReader(io.StringIO(Path("answers.csv").read_text(encoding="utf-8-sig")))
        assert [row["path"] for row in rows] == [f"{place}/{path.relative_to(root)}" for path in paths]
        assert [row["prediction"] for row in rows] == [answer.label for answer in model.predict(paths)]
        assert not broken["prediction"]
    assert "good" in serve(predict, folder / "model", paths[-2])
    serve(evaluate, folder / "model", "new.zip", "--output", "scores")
    assert json.loads(Path("scores/result.json").read_text())["test"]["accuracy"] == pytest.approx(6 / 7)
    assert Path("scores/report.html").read_text().count('src="data:image/jpeg;base64,') == 1


def test_a_frozen_backbone_sees_each_training_picture_once(command, on_pictures, tmp_path, monkeypatch):
    seen, vectors = [], ImageClassifier.vectors
    monkeypatch.setattr(ImageClassifier, "vectors", lambda self, x: seen.append(len(x)) or vectors(self, x))
    run = command(*on_pictures, f"model.name={write_vit(tmp_path / 'vit')}", "export.formats=[]")
    assert run.result["training"]["steps"] > 10 and sum(seen) == 1 + 38 + 8 + 12
    assert run.result["test"]["accuracy"] == run.result["baselines"]["frozen_encoder"]["accuracy"] == 1


@pytest.mark.slow
def test_a_backbone_trains_and_the_next_run_goes_on_from_it(command, tuning, on_pictures):
    from safetensors.torch import load_file

    run, backbone = command(*tuning), next(each for each in tuning if each.startswith("model.name="))[11:]
    before, after = load_file(f"{backbone}/model.safetensors"), load_model(run.folder).encoder.timm_model.state_dict()
    assert all(
        torch.equal(before[key], value) == (key.split(".")[-1] not in ("weight", "bias"))
        for key, value in after.items()
    )
    later = command(*on_pictures, f"model.name={run.folder}", "export.formats=[]", into="later")
    assert "has these labels, and is kept" in later.output and later.result["data"]["rows_trained_before"] == 38
    torch.testing.assert_close(load_model(later.folder).encoder.timm_model.state_dict(), after, rtol=0, atol=0)


def test_a_model_of_texts_is_refused(command, on_pictures, bert):
    assert "does not take pictures" in command(*on_pictures, f"model.name={bert}", status=2).output


@pytest.mark.slow
@pytest.mark.parametrize("frozen", ["false", "true"])
def test_a_killed_run_resumes_bit_for_bit(command, tuning, tmp_path, monkeypatch, frozen):
    arguments = [*tuning, f"model.frozen={frozen}", "checkpoint.every_n_steps=2"]
    whole = command(*arguments, into="whole")
    with monkeypatch.context() as patch:
        patch.setenv("DISTURB", "SIGKILL 7")
        patch.setenv("PYTHONPATH", str(TRAIN_PY.parent))
        assert subprocess.run([*TRAIN, *arguments, "output_dir=run"]).returncode == -signal.SIGKILL
    assert Run(tmp_path / "run").checkpoint()["global_step"] == 6
    assert_same_bits(command(*arguments, "resume=true"), whole)


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "frozen"), [("ddp", "false"), ("ddp", "true"), ("fsdp2", "false")])
def test_two_processes_give_the_weights_of_one(command, tuning, monkeypatch, strategy, frozen):
    monkeypatch.setenv("PYTHONPATH", str(TRAIN_PY.parent))
    arguments = [*tuning, f"model.frozen={frozen}", "optimizer.lr=3e-4"]
    one, two = command(*arguments, into="one"), command(*arguments, f"strategy={strategy}", "trainer.devices=2")
    torch.testing.assert_close(two.weights(), one.weights(), rtol=0, atol=1e-4)
    assert two.result["test"] == pytest.approx(one.result["test"], abs=1e-3)


def test_a_copied_model_goes_on_with_a_second_folder_and_a_new_class(command, finished):
    shutil.copytree(finished("image", "classification").folder / "model", "deployed")
    for root, names in (("may", ("bad", "good")), ("june", ("bad", "new"))):
        write_folders(root, 6, seed=len(root))
        for name, other in zip(("bottom", "top"), names, strict=True):
            Path(root, name).rename(Path(root, other))
    settings = "model.name=deployed", "dry_run=true"
    assert "would never give these: 'good'" in command("june", *settings, status=2).output
    run = command("may", "june", *settings)
    assert run.result["data"]["classes"] == {"bad": 12, "good": 6, "new": 6} and "It gains 'new'" in run.output
