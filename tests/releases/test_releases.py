"""What each release stored, opened by today's code."""

import csv
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from lightning_finetune import Predictor, load_torchscript
from lightning_finetune.unpadding import is_unpadded
from tests.releases import jobs
from tests.unpadding.tiny import outputs_and_gradients, tokens_computed

RELEASES = sorted(path.parent for path in Path(jobs.__file__).parent.glob("*/reviews.csv"))
BATCH = {
    "input_ids": torch.tensor([[2, 5, 14, 9, 3], [2, 7, 3, 0, 0]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]),
}


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda folder: folder.name)
def in_a_copy_of_the_release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path, dirs_exist_ok=True))


def assert_holds(now, before, key="result"):
    """`now` may have more keys."""
    if isinstance(before, dict):
        for name, value in before.items():
            assert_holds(now[name], value, f"{key}.{name}")
    else:
        assert now == pytest.approx(before, abs=1e-4), key


def read_answers(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return [row | {"confidence": float(row["confidence"])} for row in csv.DictReader(file)]


@pytest.mark.parametrize("job", jobs.JOBS)
def test_a_stopped_run_resumes_to_the_releases_result(command, job):
    run = command(*jobs.JOBS[job], "resume=true", "export.formats=[]", into=f"{job}/stopped")
    assert "starts from the beginning" not in run.output and "Since the checkpoint" not in run.output
    before = json.loads(Path(job, "finished", "result.json").read_text())
    assert_holds(run.result, {key: before[key] for key in ("data", "test", "validation", "baselines", "training")})
    assert run.result.keys() >= before.keys() and run.result["speed"].keys() >= before["speed"].keys()
    assert len(run.checkpoint()["callbacks"]["History"]["losses"]) == before["training"]["steps"]


@pytest.mark.parametrize("job", jobs.JOBS)
def test_a_finished_run_is_not_overwritten(command, job):
    assert "already holds a run" in command(*jobs.JOBS[job], into=f"{job}/finished", status=2).output


@pytest.mark.parametrize(("job", "rows"), jobs.ROWS_OF_MODEL_FOLDER.items())
def test_a_model_folder_gives_the_releases_answers(job, rows):
    Predictor(f"{job}/finished/model").predict_file(rows, "now.csv")
    assert read_answers("now.csv") == [pytest.approx(row, abs=2e-4) for row in read_answers(f"{job}/answers.csv")]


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
