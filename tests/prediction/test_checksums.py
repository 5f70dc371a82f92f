import json
import shutil
from pathlib import Path

import pytest

from lightning_finetune import ConfigError, Predictor
from lightning_finetune.model_folder import intact_files
from tests.run.runs import names_in

RELEASE = Path(__file__).parents[1] / "releases" / "004faee"


@pytest.fixture
def folder(classifier, tmp_path):
    return Path(shutil.copytree(classifier.folder, tmp_path / "run")) / "model"


def test_the_list_has_every_file(folder):
    present = {file.relative_to(folder).as_posix() for file in folder.rglob("*.*")}
    assert set(json.loads((folder / "config.json").read_text())["files"]) == present - {"config.json"}
    assert "serving.properties" not in present, "it would name a file that is not there"


@pytest.mark.parametrize("name", ["hf/model.safetensors", "tokenizer.json"])
def test_one_changed_bit_is_named(folder, name):
    contents = bytearray((folder / name).read_bytes())
    contents[-20] ^= 1
    (folder / name).write_bytes(contents)
    with pytest.raises(ConfigError, match=f"{name}' is damaged"):
        Predictor(folder)


def test_a_stray_model_is_not_served_and_the_card_may_be_edited(folder):
    shutil.copy(RELEASE / "text/finished/model/model.pt", folder)
    (folder / "hf/README.md").write_text("Mine.")
    assert Predictor(folder).format == "huggingface"


def test_overwrite_leaves_only_the_users_own_files(folder, command, quick):
    (folder / "notes.txt").write_text("Mine.")
    (folder / "hf/notes.txt").write_text("Mine.")
    command(*quick, "trainer.max_steps=1", "baselines=false", "overwrite=true")
    assert names_in(folder) == ["hf", "notes.txt"] and names_in(folder / "hf") == ["notes.txt"]


def test_a_folder_without_a_list_keeps_its_model_when_a_format_is_added():
    assert [file.name for file in intact_files(RELEASE / "text/finished/model")] == ["model.pt"]
