import re
import subprocess
import sys
from dataclasses import FrozenInstanceError
from pathlib import Path

import hydra
import pytest
from hydra import compose, initialize_config_module
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from benchmarks.plain_settings import config_of, settings_of
from lightning_finetune import ConfigError
from lightning_finetune.commands.arguments import for_hydra
from lightning_finetune.model_folder import FILE_OF_FORMAT
from lightning_finetune.run.formats import FORMATS
from lightning_finetune.run.instantiate import factory
from lightning_finetune.run.settings import CONFIG_FOLDER, EXPERIMENTS, RULES, Settings, check_config
from tests import tiny

OPTIONS = [
    f"{group}={path.stem}"
    for group in ("strategy", "precision", "logger")
    for path in (CONFIG_FOLDER / group).iterdir()
]


@pytest.mark.parametrize(
    "overrides",
    [[f"+experiment={name}"] for name in EXPERIMENTS]
    + [["+experiment=bert_reviews", option] for option in sorted(OPTIONS)],
    ids=" ".join,
)
def test_every_config_composes_and_fits_its_target(overrides):
    with hydra.initialize_config_dir(str(CONFIG_FOLDER), version_base="1.3"):
        composed = OmegaConf.to_container(hydra.compose("config", for_hydra(overrides)), resolve=True)
    check_config(composed)
    assert Settings.of(composed).config == composed
    for section in ("model", "data"):
        assert set(factory(section, composed[section]).keywords) == set(composed[section]) - {"_target_"}


def test_each_key_reaches_its_field_and_stays():
    given = {"optimizer.lr": 0.5, "trainer.num_nodes": 3, "precision.mode": "32-true", "regularize.own.pattern": "a"}
    settings = settings_of("lstm_reviews", given | {"password": "madeupsecret"})
    assert (settings.optimizer.lr, settings.machine.num_nodes, settings.machine.precision) == (0.5, 3, "32-true")
    assert (settings.regularize["own"].pattern, settings.regularize["own"].l2) == ("a", 0)
    assert settings.into("there").as_stored()["output_dir"] == settings.into("there").output_dir == "there"
    assert "madeupsecret" not in f"{settings} {settings.as_stored()}"
    with pytest.raises(FrozenInstanceError):
        settings.optimizer.lr = 1


def test_every_format_that_can_be_asked_for_can_be_written():
    assert FORMATS.keys() == FILE_OF_FORMAT.keys()


def test_the_manual_explains_every_key():
    manual = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text(encoding="utf-8")
    keys = {key.replace("*", "NAME") for key in RULES} - {"strategy.name", "precision.mode"}
    assert sorted(key for key in keys if f"`{key}`" not in manual) == []


def test_all_mistakes_are_named_at_once(command):
    run = command(
        "+experiment=bert_reviews", "data.pth=a.csv", "seed=x", "trainer.max_epoch=2", "export.formats=[tf]", status=2
    )
    for expected in (
        "4 problems",
        "Did you mean data.path?",
        "Did you mean trainer.max_epochs?",
        "seed is 'x'",
        "onnx, pt2",
    ):
        assert expected in run.output
    assert not run.folder.exists()


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        ("strategy=dpp", r"(?s)dpp.*auto.*ddp.*fsdp2"),
        ("precision=8", r"(?s)16.*32.*auto.*bf16"),
        ("precision=16", r"cannot run on this machine's CPU. It can run: .*precision=bf16"),
        ("presicion=32", r"Did you mean precision\?"),
        ("batch_size=3", r"Did you mean data.batch_size\?"),
        ("+data.min_count=3", r"no key data.min_count"),
        ("data.max_length=65", r"from 3 to 64"),
        ("data.label_column=stars", r"(?s)stars.*text.*label"),
        ("+trainer.limit_trian_batches=3", r"Did you mean trainer.limit_train_batches\?"),
        ("+trainer.limit_val_batches=-2", r"limit_val_batches"),
        ("trainer.num_nodes=2", r"MASTER_ADDR"),
        ("model.name=./no/such/model", r"(?s)no/such/model.*all-MiniLM-L6-v2"),
        ("regularize.head.pattern=haed.*", r"(?s)haed.*head"),
        ("+callbacks.mine._target_=no.such.Class", r"no.such.Class cannot be loaded"),
        ("optimizer.lr=${nothing}", r"optimizer.lr: .*nothing"),
        ("optimizer=3", r"optimizer"),
        ("~optimizer.lr", r"optimizer.lr was removed"),
        ("+trainer.val_check_interval=1000", r"an epoch has only 8 batches"),
        ("+trainer.limit_train_batches=0.01", r"leaves no batch"),
        ("+callbacks.stop._target_=lightning.pytorch.callbacks.EarlyStopping", r"callbacks.stop: .*monitor"),
        ("model.name=nope.pt", r"nope.pt does not exist"),
        ("stray", r"'stray' cannot be read as KEY=VALUE"),
    ],
)
def test_a_mistake_ends_with_status_2_before_training(command, quick, light, mistake, expected):
    job = quick if mistake.startswith(("model.", "regularize.", "data.max_length")) else light
    # A dry run starts no processes, so it cannot miss their addresses.
    assert "num_nodes" in mistake or re.search(expected, command(*job, mistake, "dry_run=true", status=2).output)
    run = command(*job, mistake, status=2)
    assert re.search(expected, run.output), run.output
    assert not (run.folder / "checkpoints").exists()


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("data.bach_size", 3, r"Did you mean data.batch_size\?"),
        ("sead", 3, r"Did you mean seed\?"),
        ("data.batch_size", 0, r"data.batch_size is 0, but it must be a whole number from 1"),
        ("model.dropout", 1.5, r"model.dropout is 1.5"),
        ("data.path", "nowhere.csv", r"nowhere.csv, but that file does not exist"),
        ("trainer.precision", 32, r"Use precision="),
        ("trainer.accelerator", "tpu", r"one of auto, cpu, gpu"),
        ("unfreeze.encoder.epoch", 1, r"needs \+unfreeze.encoder.pattern"),
    ],
)
def test_a_mistake_that_the_config_alone_shows(key, value, expected):
    with pytest.raises(ConfigError, match=expected):
        check_config(config_of("bert_reviews", {key: value}))


def test_a_model_and_columns_need_the_data_that_they_are_for(command, reviews):
    assert (
        "takes TableData"
        in command("+experiment=lstm_reviews", "model=deepfm", f"data.path={reviews}", status=2).output
    )
    assert "data.path=FILE is missing" in command("+experiment=lstm_reviews", "data.text_column=body", status=2).output


def test_no_experiment_lists_them(command):
    assert all(name in command(status=2).output for name in EXPERIMENTS)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [(lambda row: "good", "only one class, 'good'"), (lambda row: f"R{row}", "looks like an id")],
)
def test_labels_that_cannot_be_learned_are_refused(command, quick, labels, expected):
    tiny.write_csv("odd.csv", [(text, labels(row)) for row, (text, _) in enumerate(tiny.review_rows())])
    assert expected in command(*quick, "data.path=odd.csv", "data.label_column=label", status=2).output


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["--help"], ["+experiment=bert_reviews", "data.pth=a.csv"]])
def test_help_and_a_misspelt_key_need_no_torch(arguments, tmp_path):
    program = "import sys; sys.modules['torch'] = None; from lightning_finetune.commands.train import main; main()"
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, cwd=tmp_path)
    if arguments == ["--help"]:
        assert done.returncode == 0 and all(name in done.stdout for name in EXPERIMENTS)
    else:
        assert done.returncode == 2 and "Did you mean data.path?" in done.stderr
    assert list(tmp_path.iterdir()) == []


@settings(deadline=None, derandomize=True, max_examples=60)
@given(
    st.text(alphabet="a1 ,()[]='\"\\:çı#*", min_size=1).filter(
        lambda name: name[0] not in "'\"" and name[0] + name[-1] != "[]"
    )
)
def test_any_file_name_reaches_the_config_as_typed(name):
    (override,) = OverridesParser.create().parse_overrides(for_hydra([f"data.path={name}"]))
    assert override.value() == name


def test_flags_may_stand_between_overrides():
    typed = ["experiment=a", "--config-dir", "my=conf", "precision=32,bf16", "-m", "seed=1", "--cfg", "job"]
    expected = ["+experiment=a", "precision='32',bf16", "seed=1", "--config-dir", "my=conf", "-m", "--cfg", "job"]
    assert for_hydra(typed) == expected


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_the_settings_for_machines_without_hydra_are_hydras(experiment):
    with initialize_config_module("lightning_finetune.conf", version_base=None):
        composed = OmegaConf.to_container(compose("config", [f"+experiment={experiment}", "logger=none", "seed=3"]))
    assert config_of(experiment, {"seed": 3}) == composed
