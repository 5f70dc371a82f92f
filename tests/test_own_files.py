import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer

from lightning_finetune import ConfigError, Export, Predictor, export_model
from lightning_finetune.commands.arguments import for_hydra, with_home
from lightning_finetune.model_folder import FILE_OF_FORMAT, complete_config
from lightning_finetune.own_files import atomic_path, remove, require_replaceable, write_text
from lightning_finetune.run.output import OutputFolder, refuse_used_folder
from lightning_finetune.torchscript import access

RELEASES = Path(__file__).parent / "releases"


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path):
    target = tmp_path / "result.json"
    write_text(target, old := '{"format_version": 1, "data": {}}')

    with pytest.raises(OSError, match="disk full"), atomic_path(target) as scratch:
        scratch.write_text("half")
        raise OSError("disk full")

    assert target.read_text() == old
    assert list(tmp_path.iterdir()) == [target]


def test_missing_folders_are_made(tmp_path):
    write_text(tmp_path / "a" / "b.txt", "çé")
    assert (tmp_path / "a" / "b.txt").read_text(encoding="utf-8") == "çé"


def test_the_scratch_folder_has_the_usual_rights(tmp_path):
    """On Windows a file keeps the rights of the folder that it was made in."""
    (tmp_path / "usual").mkdir()
    with atomic_path(tmp_path / "result.json") as scratch:
        scratch.touch()
        assert scratch.parent.stat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("result.json", b'{"mine": 1, "baselines": {}}'),
        ("report.html", b"<!doctype html>\n<html><head></head></html>"),
        ("model/config.json", b'{"model_type": "bert"}'),
        ("model/tokenizer.json", b"{}"),
        ("model/hf/README.md", b"Mine."),
        ("model/model.onnx", b"\x08\x09"),
        ("model/model.pt", RELEASES / "004faee/own_trainer_weights.pt"),
        ("checkpoints/best.ckpt", RELEASES / "004faee/own_trainer.ckpt"),
        ("checkpoints/last.ckpt", b"Mine."),
    ],
)
def test_a_users_file_is_neither_replaced_nor_cleared(tmp_path, name, content):
    content = content.read_bytes() if isinstance(content, Path) else content
    (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    for attempt in (lambda: write_text(path, "new"), lambda: overwriting(tmp_path)):
        with pytest.raises(ConfigError, match=f"{path.name} already exists"):
            attempt()
    OutputFolder(tmp_path).clear(keep_checkpoints=False)
    assert path.read_bytes() == content


def overwriting(folder):
    refuse_used_folder(OutputFolder(folder), FILE_OF_FORMAT, overwrite=True, resume=False)


def files_in(folder):
    return [file for file in folder.rglob("*") if file.is_file()]


def test_the_runs_of_every_release_can_be_overwritten(tmp_path):
    runs = [*RELEASES.glob("*/*/finished"), *RELEASES.glob("*/*/stopped")]
    assert len(runs) > 5
    for at, run in enumerate(runs):
        copy = shutil.copytree(run, tmp_path / str(at))
        overwriting(copy)
        OutputFolder(copy).clear(keep_checkpoints=False)
        assert files_in(copy) == [], run


def test_in_a_run_a_damaged_file_is_ours_and_one_that_the_user_put_there_is_not(tmp_path):
    run = shutil.copytree(RELEASES / "004faee/text/finished", tmp_path / "run")
    shutil.copytree(RELEASES / "004faee/text/stopped/checkpoints", run / "checkpoints")
    complete_config(run / "model", files_in(run / "model"))
    for damaged in (run / "checkpoints/last.ckpt", run / "model/tokenizer.json"):
        damaged.write_bytes(damaged.read_bytes()[:1000])
    own = [run / "checkpoints/best.ckpt", run / "model/model.pt", run / "model/model.onnx"]
    for path in own:
        shutil.copy(RELEASES / "004faee/own_trainer_weights.pt", path)
    OutputFolder(run).clear(keep_checkpoints=False)
    assert sorted(files_in(run)) == sorted(own)


@pytest.mark.skipif(sys.platform == "win32", reason="needs modes and links")
@pytest.mark.parametrize("is_cleared_first", [False, True])
def test_a_replaced_file_keeps_its_mode_and_its_link(tmp_path, is_cleared_first):
    plain, link, linked = (tmp_path / folder / "result.json" for folder in ("plain", "link", "linked"))
    old, new = (json.dumps({"format_version": 1, "data": age}) for age in ("old", "new"))
    for path in (plain, linked):
        write_text(path, old)
        path.chmod(0o640)
    link.parent.mkdir()
    link.symlink_to("../linked/result.json")
    for path in (plain, link):
        if is_cleared_first:
            remove(path)
            with pytest.raises(OSError, match="disk full"), atomic_path(path):
                raise OSError("disk full")
            assert not path.exists() and linked.read_text() == old
        write_text(path, new)
    assert link.is_symlink()
    assert [(path.read_text(), path.stat().st_mode & 0o777) for path in (plain, linked)] == [(new, 0o640)] * 2


def test_each_command_replaces_only_its_own_kind_of_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    shutil.copytree(RELEASES / "004faee/table/finished", "run")
    shutil.copy(RELEASES / "004faee/orders.csv", "orders.csv")
    model = Predictor("~/run/model")
    for probabilities in (False, True, False):
        model.predict_file("~/orders.csv", "~/answers.csv", probabilities=probabilities)
    for _ in range(2):
        model.evaluate("~/orders.csv", "~/scores")
    before = {file: file.read_bytes() for file in files_in(tmp_path)}
    for output in ("orders.csv", "run/model/model.pt", "scores/report.html", "run"):
        with pytest.raises(ConfigError, match="never replaced"):
            model.predict_file("orders.csv", output)
    with pytest.raises(ConfigError, match=r"result\.json already exists"):
        model.evaluate("orders.csv", "run")
    assert {file: file.read_bytes() for file in files_in(tmp_path)} == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["answers.csv", "orders.csv", "run", "scores"]


def test_an_export_replaces_an_export_and_not_the_weights_that_training_began_from(tmp_path):
    model, path = torch.nn.Linear(4, 2), tmp_path / "model.pt"
    for save in (lambda: torch.save(model.state_dict(), path), lambda: access.save(access.script(model), path)):
        save()
        with pytest.raises(ConfigError, match="never replaced"):
            export_model(model, path, torch.ones(2, 4))
        with pytest.raises(ConfigError, match="never replaced"):
            Export(path).setup(Trainer(accelerator="cpu", logger=False), None, "fit")
    path.unlink()
    for _ in range(2):
        torch.nn.init.normal_(model.weight)
        export_model(model, path, torch.ones(2, 4))
    assert torch.equal(access.load(path).weight, model.weight)


def test_a_model_folder_with_no_list_of_files_keeps_a_state_dict(tmp_path):
    (tmp_path / "config.json").write_text('{"format_version": 1, "task": "classification"}')
    model, path = torch.nn.Linear(4, 2), tmp_path / "model.pt"
    access.save(access.script(model), path)
    require_replaceable(path)
    torch.save(model.state_dict(), path)
    with pytest.raises(ConfigError, match="never replaced"):
        require_replaceable(path)


def test_a_tilde_is_the_home_folder_in_every_setting(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert for_hydra(["--config-dir=~/conf", "+logger.save_dir=~/logs", "~optimizer.lr", "output_dir=~"]) == [
        f"+logger.save_dir='{tmp_path}/logs'",
        "~optimizer.lr",
        f"output_dir='{tmp_path}/'",
        f"--config-dir={tmp_path}/conf",
    ]
    settings = {"data": {"tokenizer": ["~/bert", None], "tag_names": ["~"]}}
    assert with_home(settings) == {"data": {"tokenizer": [f"{tmp_path}/bert", None], "tag_names": ["~"]}}
    assert Export("~/model.pt").path == tmp_path / "model.pt"
