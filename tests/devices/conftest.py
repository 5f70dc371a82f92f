"""These tests need neither Hydra nor a network, which a GPU machine may lack."""

import json
from functools import partialmethod

import pytest
import torch
from lightning.pytorch import Trainer
from torch.amp import GradScaler

from benchmarks.plain_settings import settings_of
from lightning_finetune.commands.launch import launch
from tests import tiny
from tests.data.image import pictures


@pytest.fixture
def placement(device):
    """A Trainer's arguments for the device, in a precision."""

    def arguments(precision="32-true"):
        if device.type != "cuda":
            from tests.devices import simulated

            return simulated.placement(precision)
        if precision == "bf16-mixed" and not torch.cuda.is_bf16_supported(including_emulation=False):
            pytest.skip("this GPU has no bf16")
        return {"accelerator": "cuda", "devices": 1, "precision": precision}

    return arguments


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return tiny.write_bert(tmp_path_factory.mktemp("bert"), positions=256)


@pytest.fixture
def run(device, placement, bert, tmp_path, monkeypatch):
    """Runs an experiment on the device, or on the CPU if the precision is None, and returns its result."""
    # The fitted head of a tiny random encoder is steep. At the usual scale, fp16 would leave out the first steps.
    monkeypatch.setattr(GradScaler, "__init__", partialmethod(GradScaler.__init__, init_scale=64.0))
    reviews = str(tiny.write_reviews(tmp_path / "reviews.csv", count=304))
    text = {"data.path": reviews, "data.tokenizer": str(bert), "data.test_fraction": 0.1}
    table = {"data.path": str(tiny.write_criteo(tmp_path / "clicks.txt"))}
    inputs = {
        "bert_reviews": {**text, "model.name": str(bert)},
        "bert_reviews_lora": {**text, "model.name": str(bert)},
        "torchscript_reviews": {**text, "model.default_encoder": str(bert)},
        "lstm_reviews": {**text, "model.embedding_size": 8, "model.hidden_size": 8},
        "deepfm_criteo": table,
        "deepfm_movielens": {"data.max_rows": 1000},
    }

    def call(experiment, precision, overrides=(), *, into="run", callbacks=()):
        place = placement(precision) if precision else {}
        settings = {"trainer.accelerator": "cpu", "trainer.devices": 1, "precision.mode": "32-true"}
        if place.get("accelerator") == "cuda":
            settings, place = settings | {"trainer.accelerator": "cuda", "precision.mode": precision}, {}

        def placed(trainer, _stock=Trainer.__init__, **options):
            if place:  # The commands know no simulated device, so the Trainer is given it behind their back.
                options |= place | {"precision": None, "plugins": options["plugins"] + place["plugins"]}
            _stock(trainer, **options | {"callbacks": [*options["callbacks"], *callbacks]})

        if experiment == "images":
            folders = {"data.path": tmp_path / "photos", "model.name": tmp_path / "vit"}
            if not folders["data.path"].exists():
                pictures.write_folders(folders["data.path"], count=50)
                pictures.write_vit(folders["model.name"])
            inputs[experiment] = {key: str(folder) for key, folder in folders.items()} | {"model.frozen": False}
        settings |= inputs[experiment] | {"output_dir": str(tmp_path / into), **dict(overrides)}
        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "__init__", placed)
            launch(settings_of(experiment, settings))
        return json.loads((tmp_path / into / "result.json").read_text())

    return call
