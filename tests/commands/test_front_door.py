"""What a new user types first."""

import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from lightning_finetune.commands import check, evaluate, predict, train
from lightning_finetune.commands.arguments import for_hydra
from lightning_finetune.commands.front_door import spelled_out
from lightning_finetune.run import habits
from lightning_finetune.run.settings import GROUPS, RULES
from tests import tiny


def parsed(*typed):
    overrides = [each for each in for_hydra(spelled_out(typed)) if "=" in each]
    return {each.key_or_group: each.value() for each in OverridesParser.create().parse_overrides(overrides)}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("module", [train, predict, evaluate, check])
def test_each_command_has_a_version(serve, module):
    assert serve(module, "--version") == f"lightning-finetune {version('lightning-finetune')}\n"


def test_the_help_is_short_and_has_only_keys_that_exist(command):
    said = command("--help").output
    assert len(said.splitlines()) <= 60 and max(map(len, said.splitlines())) <= 110
    assert {"model.name", "data.label_column"} <= set(re.findall(r"([a-z_.]+)=", said)) <= {*RULES, *GROUPS}
    assert "hidden_size: 128" in command("+experiment=lstm_reviews", "--help").output


def test_files_alone_are_enough(command, bert):
    tiny.write_reviews("März (1).csv"), tiny.write_csv("year=2.csv", tiny.review_rows(10, seed=4))
    run = command("März (1).csv", f"model.name={bert}", "year=2.csv", "dry_run=true")
    assert run.result["data"]["rows_read"] == len(tiny.review_rows()) + 10
    assert "Did you mean year=2.csv?" in command("year2.csv", status=2).output
    assert "which is set too" in command("a.csv", "data.path=b.csv", status=2).output
    assert "+experiment=bert_reviews" in command("bert_reviews", status=2).output


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (["-m", "a,b.csv"], {"experiment": "bert_reviews", "data.path": "a,b.csv"}),
        (["data.path=[a.csv,b.csv]"], {"experiment": "bert_reviews", "data.path": ["a.csv", "b.csv"]}),
        (["a.csv", "+experiment=lstm_reviews"], {"experiment": "lstm_reviews", "data.path": "a.csv"}),
        (["a.csv", "data.sparse_columns=[a]"], {"experiment": "deepfm_criteo"}),
        (["a.csv", "model=lstm", "data=reviews"], {"experiment": None}),
        (["--config-dir", ".", "+experiment=own", "~optimizer.lr"], {"data.path": None}),
        (["+lr=0.1", "optimizer.lr=${lr}"], {"lr": 0.1}),
    ],
)
def test_what_is_spelled_out(typed, expected):
    assert {key: parsed(*typed).get(key) for key in expected} == expected


def test_pictures_get_their_experiment():
    Path("photos/cats").mkdir(parents=True)
    Path("photos/cats/0.jpg").touch()
    shutil.make_archive("photos", "zip", "photos")
    rows = tiny.review_rows(20)
    tiny.write_csv("paths.csv", [(f"{at}.png", label) for at, (_, label) in enumerate(rows)], ("file", "label"))
    for name, place in (("notes.csv", "photos/cats/0.jpg"), ("avatars.csv", "avatars/0.jpg")):
        tiny.write_csv(name, [(*row, place) for row in rows], ("text", "label", "picture"))
    with zipfile.ZipFile("texts.zip", "w") as archive:
        archive.write("avatars.csv")
    assert {parsed(path)["experiment"] for path in ("photos", "photos.zip", "paths.csv", "notes.csv")} == {"images"}
    assert {parsed(path)["experiment"] for path in ("avatars.csv", "texts.zip")} == {"bert_reviews"}
    assert parsed("notes.csv", "data.text_column=text")["experiment"] == "bert_reviews"


@pytest.mark.parametrize(
    ("typed", "reply"),
    [
        ("epochs=2", "trainer.max_epochs"),
        ("training.learning_rate=0.1", "optimizer.lr"),
        ("+epochs=2", "trainer.max_epochs=2"),
        ("--epochs 2 --lr=1e-3", "trainer.max_epochs=2\n.*optimizer.lr=1e-3"),
        ("--model org/bert", "model.name=org/bert"),
        ("model=org/bert", "model.name=org/bert"),
        ("data=a.csv", "data.path=a.csv"),
        ("-b 8", "data.batch_size=8"),
        ("--output-dir out", "output_dir=out"),
        ("--fp16", "precision=16"),
        ("--dry-run a.csv", "dry_run=true"),
        ("--trainer.max_steps 5", "trainer.max_steps=5"),
        ("--experiment images", r"\+experiment=images"),
        ("--min-delta 2", "early_stopping.min_delta"),
    ],
)
def test_a_habit_gets_our_key(command, typed, reply):
    assert re.search(reply, command("+experiment=bert_reviews", *typed.split(), status=2).output)


def test_each_habit_leads_to_a_key():
    assert {setting.partition("=")[0] for setting in habits._NAMES_OF_SETTING} <= {*RULES, *GROUPS}


@pytest.mark.slow
def test_a_file_is_looked_at_with_no_torch():
    program = "import sys; sys.modules['torch'] = None; from lightning_finetune.commands.train import main; main()"
    arguments = [sys.executable, "-c", program, tiny.write_reviews("rows.csv"), "lr=1"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 2 and "Did you mean optimizer.lr?" in done.stderr
    assert not Path("outputs").exists()


def test_a_python_that_hydra_lacks_is_named(command, monkeypatch):
    monkeypatch.setattr(train, "_FIRST_PYTHON_WITHOUT_HYDRA", (3, 0))
    assert "needs Python 3.10 to 3.13" in command("rows.csv", status=2).output
    assert "Usage" in command("--help").output
