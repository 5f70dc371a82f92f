"""What each release stored, opened by today's code."""

import csv
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from lightning_finetune import ConfigError, Predictor, load_model, load_torchscript
from lightning_finetune.model_folder import FILE_OF_FORMAT
from lightning_finetune.unpadding import is_unpadded
from tests.releases import jobs
from tests.unpadding.tiny import outputs_and_gradients, tokens_computed

HERE = Path(jobs.__file__).parent
RELEASES = sorted(path.parent.name for path in HERE.glob("*/reviews.csv"))
RUNS = [(release, job) for release in RELEASES for job in jobs.JOBS if (HERE / release / job).exists()]
QUICK = [("004faee", "text"), ("c256e4d", "lora"), ("c256e4d", "lstm"), ("c256e4d", "table")]
FILES = [
    (release, job, format_name)
    for release, job in RUNS
    for format_name in (None, *FILE_OF_FORMAT)
    if (HERE / release / jobs.answers_file(job, format_name)).exists()
]
BATCH = {
    "input_ids": torch.tensor([[2, 5, 14, 9, 3], [2, 7, 3, 0, 0]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]),
}


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(autouse=True)
def in_a_copy_of_the_release(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / release, tmp_path, dirs_exist_ok=True))


def assert_holds(now, before, key="result"):
    """`now` may have more keys."""
    if isinstance(before, dict):
        for name, value in before.items():
            assert_holds(now[name], value, f"{key}.{name}")
    else:
        rounding = 1e-6 if isinstance(before, float) else None  # fp32 holds no four decimals of a price.
        assert now == pytest.approx(before, abs=1e-4, rel=rounding), key


def read_answers(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return [as_value(cell) for row in csv.reader(file) for cell in row]


def as_value(cell):
    try:
        return float(cell)
    except ValueError:
        return cell


@pytest.mark.parametrize(
    ("release", "job"), [pytest.param(*run, marks=() if run in QUICK else pytest.mark.slow) for run in RUNS]
)
def test_a_stopped_run_resumes_to_the_releases_result(command, job):
    run = command(*jobs.JOBS[job], "resume=true", "export.formats=[]", into=f"{job}/stopped")
    assert "starts from the beginning" not in run.output and "Since the checkpoint" not in run.output
    before = json.loads(Path(job, "finished", "result.json").read_text())
    assert_holds(run.result, {key: before[key] for key in ("data", "test", "validation", "baselines", "training")})
    assert run.result.keys() >= before.keys() and run.result["speed"].keys() >= before["speed"].keys()
    assert len(run.checkpoint()["callbacks"]["History"]["losses"]) == before["training"]["steps"]


@pytest.mark.parametrize(("release", "job"), RUNS)
def test_a_finished_run_is_not_overwritten(command, job):
    assert "already holds a run" in command(*jobs.JOBS[job], into=f"{job}/finished", status=2).output


@pytest.mark.parametrize(("release", "job", "format_name"), FILES)
def test_a_model_folder_gives_the_releases_answers(job, format_name):
    Predictor(f"{job}/finished/model", format=format_name).predict_file(jobs.ROWS_OF_MODEL_FOLDER[job], "now.csv")
    before = read_answers(jobs.answers_file(job, format_name))
    # Processors differ in how they round sums of 8-bit products.
    tolerance = 2e-2 if format_name == "onnx_int8" else 2e-4
    near = [cell if isinstance(cell, str) else pytest.approx(cell, rel=1e-5, abs=tolerance) for cell in before]
    assert read_answers("now.csv") == near


@pytest.mark.parametrize(("release", "job"), [("c256e4d", job) for job in ("text", "native", "label_lists", "tags")])
def test_a_blueprint_builds_the_model_that_was_exported(job):
    exported = torch.jit.load(f"{job}/finished/model/model.pt")
    inputs = [tensor[:1] for tensor in BATCH.values()]
    torch.testing.assert_close(load_model(f"{job}/finished")(*inputs), exported(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("release", ["c256e4d"])
def test_an_old_folder_can_abstain_once_its_run_is_resumed(command):
    with pytest.raises(ConfigError, match="resume=true"):
        Predictor("table/finished/model", abstain=0.5)
    command(*jobs.JOBS["table"], "resume=true", "baselines=false", "export.formats=[torchscript]", into="table/stopped")
    Predictor("table/stopped/model", abstain=0.5).predict_file(jobs.ROWS_OF_MODEL_FOLDER["table"], "now.csv")
    with Path("now.csv").open(encoding="utf-8-sig") as file:
        assert {bool(row["prediction"]) for row in csv.DictReader(file)} == {True, False}


def test_a_pickled_unpadded_model_still_skips_padding():
    unpadded = pickle.loads(Path("unpadded.pickle").read_bytes())
    assert is_unpadded(unpadded) and tokens_computed(unpadded, BATCH) == 8
    stock = transformers.AutoModel.from_pretrained("bert")
    torch.testing.assert_close(*(outputs_and_gradients(model, BATCH) for model in (unpadded, stock)))


def test_a_pickled_archive_still_trains():
    archives = pickle.loads(Path("archive.pickle").read_bytes()), load_torchscript("text/finished/model/model.pt")
    pickled, loaded = (torch.autograd.grad(each(*BATCH.values())[0, 0], list(each.parameters())) for each in archives)
    torch.testing.assert_close(pickled, loaded)


def test_a_checkpoint_of_a_users_trainer_resumes():
    trainer = jobs.fit_with_the_callbacks(epochs=4, checkpoint="own_trainer.ckpt")
    expected = torch.load("own_trainer_weights.pt", weights_only=True)
    torch.testing.assert_close(dict(trainer.lightning_module.state_dict()), dict(expected))
