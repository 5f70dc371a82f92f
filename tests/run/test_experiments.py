"""Each experiment for a few steps, through to its exported file and the predictions from it."""

import csv
import random
from pathlib import Path

import pytest
import torch

from lightning_finetune import FineTuneWarning, Predictor
from lightning_finetune.torchscript import access
from tests import tiny

SHORT = ["trainer.accelerator=cpu", "trainer.max_steps=4"]


def predicted_loss(run, path, label_column, **options):
    """The log loss of two classes, from the answers that the model folder gives."""
    Predictor(run.folder / "model").predict_file(path, "answers.csv", **options)
    with Path("answers.csv").open() as file:
        rows = list(csv.DictReader(file))
    confidence = torch.tensor([float(row["confidence"]) for row in rows])
    right = torch.tensor([row["prediction"] == row[label_column] for row in rows])
    return -torch.where(right, confidence, 1 - confidence).log().mean().item()


@pytest.fixture
def text_run(command, reviews):
    test = tiny.write_reviews("test.csv", count=40, seed=1)

    def run(experiment, *more, into="run"):
        done = command(
            f"+experiment={experiment}", f"data.path={reviews}", f"data.test_path={test}", *SHORT, *more, into=into
        )
        assert predicted_loss(done, test, "label") == pytest.approx(done.result["test"]["loss"], abs=1e-4)
        return done

    return run


@pytest.mark.slow
def test_lora_trains_adapters_alone_and_exports_them_merged(text_run, bert):
    run = text_run("bert_reviews_lora", f"model.name={bert}", "optimizer.lr=0.03")
    trained = [name for name in run.weights() if "lora_" in name or name.startswith("model.head.")]
    assert len(run.checkpoint()["optimizer_states"][0]["state"]) == len(trained) < len(run.weights())
    exported = access.load(str(run.folder / "model" / "model.pt"))
    assert [name for name in exported.state_dict() if "lora" in name or "base_layer" in name] == []


@pytest.mark.slow
def test_the_lstm_archive_is_right_at_every_batch_size_and_length(text_run):
    from lightning_finetune.models.heads import calibrate_head
    from lightning_finetune.models.lstm import LSTMClassifier
    from lightning_finetune.models.saved import BLUEPRINT_KEY, calibration_in

    run = text_run("lstm_reviews", "model.hidden_size=8", "model.embedding_size=8")
    weights = {name.removeprefix("model."): weight for name, weight in run.weights("best").items()}
    model = LSTMClassifier(len(weights["embedding.weight"]), 2, 8, 8, dropout=0.0)
    model.load_state_dict(weights)
    calibrate_head(model, calibration_in(run.checkpoint("best")[BLUEPRINT_KEY]))
    exported = access.load(str(run.folder / "model" / "model.pt"))
    torch.manual_seed(0)
    for rows, width in [(1, 1), (1, 300), (2, 5), (9, 40), (64, 3)]:
        ids, lengths = torch.randint(20, (rows, width)), torch.randint(1, width + 1, (rows,))
        alone = [model(row[None, :length], torch.ones(1, length)) for row, length in zip(ids, lengths, strict=True)]
        mask = (torch.arange(width) < lengths[:, None]).long()
        torch.testing.assert_close(exported(ids, mask), torch.cat(alone), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_an_archive_goes_in_and_our_own_is_fine_tuned_again(text_run, command, bert):
    first = text_run("torchscript_reviews", f"model.default_encoder={bert}", "data.validation_fraction=0.05")
    # With so few validation rows, no calibration moves the head.
    second = text_run(
        "torchscript_reviews",
        f"model.name={first.folder / 'model' / 'model.pt'}",
        "baselines=false",
        "data.validation_fraction=0.05",
        into="second",
    )
    before, after = first.weights("best"), second.weights()
    assert before.keys() == after.keys()
    moved = [(before[name] - after[name]).abs().max().item() for name in before if name.endswith("weight")]
    assert min(moved) > 0 and max(moved) < 0.01

    refused = command(
        "+experiment=torchscript_reviews",
        "model.name=second/model",
        "export.formats=[pt2]",
        "data.path=test.csv",
        into="pt2",
        status=2,
    )
    assert "Keep export.formats to torchscript and onnx" in refused.output

    tiny.write_csv("three.csv", [(text, "abc"[len(text) % 3]) for text, _ in tiny.review_rows()])
    third = command(
        "+experiment=torchscript_reviews",
        "model.name=second/model",
        "data.path=three.csv",
        "model.forget_labels=true",
        *SHORT,
        "baselines=false",
        into="third",
    )
    assert third.weights()["model.head.weight"].shape == (3, 16)
    assert Predictor(third.folder / "model").predict(["great tea"])[0].label in "abc"


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["bert_reviews", "lstm_reviews"])
def test_onnx_and_pt2_serve_predictions_too(text_run, shallow_bert, experiment):
    model = [f"model.name={shallow_bert}"] * (experiment == "bert_reviews")
    run = text_run(experiment, "export.formats=[onnx,pt2]", *model)
    assert all(run.result["export"][name]["max_difference"] < 1e-4 for name in ("onnx", "pt2"))
    (run.folder / "model" / "model.onnx").unlink()
    assert predicted_loss(run, "test.csv", "label") == pytest.approx(run.result["test"]["loss"], abs=1e-4)


@pytest.mark.slow
def test_deepfm_on_a_criteo_log(command):
    train, test = tiny.write_criteo("train.txt"), tiny.write_criteo("test.txt", count=100, seed=1)
    run = command("+experiment=deepfm_criteo", f"data.path={train}", f"data.test_path={test}", *SHORT)
    assert predicted_loss(run, test, "column_1") == pytest.approx(run.result["test"]["loss"], abs=1e-4)

    unlabelled = tiny.write_criteo("unlabelled.txt", count=100, seed=1, labelled=False)
    Predictor(run.folder / "model").predict_file(unlabelled, "unlabelled.csv")
    answers = [
        [row[-2:] for row in csv.reader(Path(name).read_text().splitlines())]
        for name in ("answers.csv", "unlabelled.csv")
    ]
    assert answers[0] == answers[1]


@pytest.mark.slow
def test_deepfm_on_movielens_handles_unseen_ids(command):
    run = command("+experiment=deepfm_movielens", "data.max_rows=3000", *SHORT)
    assert set(run.result["test"]) == set(run.result["baselines"]["logistic_regression"]) == {"auc", "loss"}

    predictor = Predictor(run.folder / "model")
    known = {"userId": 15, "movieId": 10, "genres": "Drama", "year": None, "timestamp": 1e9}
    seen, unseen, another = predictor.predict([known | {"userId": user} for user in (15.0, "new", -4)])
    assert predictor.predict([known]) == [pytest.approx(seen)] and seen != unseen == pytest.approx(another)

    tiny.write_csv("rows.csv", [known.values(), (known | {"year": "old"}).values()], header=known)
    with pytest.warns(FineTuneWarning, match="line 3: year is 'old'"):
        assert predictor.predict_file("rows.csv", "answers.csv") == 2


@pytest.mark.slow
def test_deepfm_learns_from_pairs_what_logistic_regression_cannot(command):
    rng = random.Random(0)
    pairs = [(rng.randrange(20), rng.randrange(20)) for _ in range(4000)]
    tiny.write_csv("pairs.csv", [(a, b, (a + b) % 2) for a, b in pairs], header=("a", "b", "label"))
    run = command(
        "+experiment=deepfm_criteo", "data.path=pairs.csv", "data.sparse_columns=[a,b]", "trainer.accelerator=cpu"
    )
    assert run.result["test"]["auc"] > 0.95 and run.result["baselines"]["logistic_regression"]["auc"] < 0.6


def test_a_task_of_the_users_own(command, monkeypatch):
    project = Path(__file__).parents[2] / "examples" / "own_experiment"
    monkeypatch.syspath_prepend(project)
    run = command("--config-dir", project / "conf", "+experiment=digits", "trainer.accelerator=cpu")
    assert run.result["test"]["accuracy"] > 0.9
    assert access.load(str(run.folder / "model" / "model.pt"))(torch.zeros(3, 64)).shape == (3, 10)
