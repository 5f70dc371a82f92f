"""Runs on few rows: cross-validation, the starting weights as a rival, and calibration in what is served."""

import os
import signal

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

from lightning_finetune import DataError, Predictor, load_model
from lightning_finetune.data.baselines import Estimates
from lightning_finetune.data.text import TextData
from lightning_finetune.models.encoder import pretrained_classifier
from lightning_finetune.run import folds
from lightning_finetune.run.task_module import TaskModule
from lightning_finetune.tasks import Task
from tests import tiny
from tests.finished_runs import write_rows
from tests.run.runs import assert_same_bits

# A rate that wrecks the encoder, while every number stays finite.
WRECK = ["optimizer.lr=30", "optimizer.head_lr_factor=1"]


@pytest.fixture
def few(bare, tmp_path):
    path = tiny.write_reviews(tmp_path / "few.csv", count=80)
    return [
        *(each for each in bare if "fraction" not in each),
        f"data.path={path}",
        "precision=32",
        "data.batch_size=80",
    ]


def loaded(tmp_path, rows, trained_before=None, **options):
    data = TextData(path=str(tiny.write_csv(tmp_path / "rows.csv", rows)), **options)
    data.can_cross_validate = data.folds_are_allowed = True
    data.trained_before = trained_before or data.trained_before
    data.load(seed=0)
    return data


def test_folds_keep_copies_together_and_leave_out_what_an_ancestor_has_learned(tmp_path):
    rows = tiny.review_rows(150)
    earlier = loaded(tmp_path, rows[:50]).trained_rows
    data = loaded(tmp_path, [*rows, *((text.upper(), label) for text, label in rows)], earlier)
    assert len(data.splits["train"]) == 300 and len(data.folds) == 5
    assert data.scored_rows.tolist() == [*range(50, 150), *range(200, 300)]
    for fold in data.folds:
        assert len(fold) == 40 and len(set(fold % 150)) == 20 and (data.label_ids[fold] == 0).sum() == 8
        assert not set(fold) & set(data.with_fold_held_out(fold).splits["train"])


@pytest.mark.parametrize(
    ("count", "options", "folds_run"),
    [(100, {}, 5), (800, {}, 2), (1900, {}, 1), (2000, {}, 0), (100, {"validation_fraction": 0.1}, 0)],
)
def test_no_more_folds_run_than_the_score_needs(tmp_path, count, options, folds_run):
    assert len(loaded(tmp_path, tiny.review_rows(count), **options).folds) == folds_run


def test_a_text_with_very_many_copies_only_trains(tmp_path):
    data = loaded(tmp_path, [*tiny.review_rows(600), *[("thanks", "bad")] * 300])
    assert len(data.splits["train"]) == 900 and len(data.scored_rows) >= 300 and data.scored_rows.max() < 600


def test_the_thresholds_of_several_labels_are_chosen_on_calibrated_estimates(tmp_path):
    data = loaded(
        tmp_path,
        [
            (text, '["a"]' if kind == "bad" else '["b"]' * (at % 2) or "[]")
            for at, (text, kind) in enumerate(tiny.review_rows(200))
        ],
    )
    rows, targets = data.scored_rows, data.row_targets[data.scored_rows]
    outputs = 5 * (targets + np.random.default_rng(0).normal(size=targets.shape))
    task, calibration, count = data.calibration_from(Estimates(rows, outputs))
    assert count == 200 and calibration.factor < 0.4
    assert (
        task.thresholds
        == task.choices(targets, task.estimates(calibration.applied(outputs)))["thresholds"]
        != [0.5] * 2
    )


def test_a_file_that_an_ancestor_has_wholly_learned_asks_for_new_rows(tmp_path):
    rows = tiny.review_rows(100)
    with pytest.raises(DataError, match=r"has trained on them[\s\S]*data.test_path"):
        loaded(tmp_path, rows, loaded(tmp_path, rows).trained_rows)


def test_every_row_trains_none_is_scored_by_a_model_that_saw_it_and_a_stop_in_a_fold_changes_nothing(
    command, few, monkeypatch
):
    trained, validated = {}, {}

    def noting(seen, step):
        def noted(module, batch, *more):
            seen.setdefault(module, set()).update(batch[-1].rows.tolist())
            return step(module, batch, *more)

        return noted

    with monkeypatch.context() as patch:
        patch.setattr(TaskModule, "training_step", noting(trained, TaskModule.training_step))
        patch.setattr(TaskModule, "validation_step", noting(validated, TaskModule.validation_step))
        whole = command(*few, "baselines=true", into="whole")
    (_, of_all), *of_folds = trained.items()
    assert of_all == set(range(80)) and len(of_folds) == 5
    assert all(rows == of_all - validated[module] and len(rows) == 64 for module, rows in of_folds)
    result = whole.result
    assert result["scoring"] == {
        "method": "cross_validation",
        "rows": 80,
        "folds": 5,
        "folds_run": 5,
        "calibrated_on": 80,
    }
    assert (
        result["data"]["splits"] == {"train": 80, "validation": 0, "test": 0} and result["validation"] == result["test"]
    )
    assert list(result["baselines"]) == ["majority", "tfidf", "frozen_encoder"]

    titles, assemble = [], folds.assemble_fold

    def stopping_in_the_fourth(*arguments):
        trainer, module = assemble(*arguments)
        titles.append(arguments[-1])
        if len(titles) == 4:
            module.on_train_epoch_end = lambda: os.kill(os.getpid(), signal.SIGTERM)
        return trainer, module

    monkeypatch.setattr(folds, "assemble_fold", stopping_in_the_fourth)
    assert "resume=true" in command(*few, status=143).output
    assert_same_bits(command(*few, "resume=true"), whole)
    assert [title.split()[1] for title in titles] == list("123445")


@pytest.mark.slow
@pytest.mark.parametrize("split", [[], ["data.validation_fraction=0.4"]], ids=["folds", "held_out"])
def test_training_that_does_not_gain_leaves_the_frozen_baseline(command, few, bert, split, monkeypatch):
    monkeypatch.setattr(Task, "largest_reach", np.inf)
    arguments = [*few, *split, *WRECK, "baselines=true", f"data.path={tiny.write_reviews('rows.csv', count=200)}"]
    run = command(*arguments)
    result = run.result
    assert (result["training"]["weights"], result["training"]["best_step"]) == ("start", 0)
    assert result["test"] == pytest.approx(result["baselines"]["frozen_encoder"], abs=1e-3)
    assert "Train longer" not in run.output
    stock = torch.nn.Module.state_dict(type(load_model(run.folder).encoder).from_pretrained(bert))
    for name, weight in load_model(run.folder).encoder.state_dict().items():
        assert torch.equal(weight, stock[name])
    again = command(*arguments, "resume=true").result
    assert again["test"] == result["test"] and again["training"] == result["training"]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", "multi_label", "regression"])
def test_the_files_of_a_cross_validated_run_agree(command, few, shallow_bert, task):
    rows, _ = write_rows("rows.csv", "text", task, count=100)
    formats = (
        "export.formats=[torchscript,onnx_int8,huggingface]" if task == "classification" else "export.formats=[onnx]"
    )
    settings = f"model.name={shallow_bert}", "data.path=rows.csv", "data.max_length=24", "data.batch_size=16"
    run = command(*few, *settings, formats)
    assert run.result["scoring"]["method"] == "cross_validation"
    for name, entry in run.result["export"].items():
        assert entry["test"]["loss"] == pytest.approx(
            run.result["test"]["loss"], abs=0.05 if name == "onnx_int8" else 0
        )
    if task == "classification":
        ours, theirs = (Predictor(run.folder / "model", format=name) for name in ("torchscript", "huggingface"))
        np.testing.assert_allclose(ours.probabilities(rows), theirs.probabilities(rows), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_processes_cross_validate_as_one(command, few, strategy):
    one = command(*few, "model.dropout=0", into="one").result
    two = command(*few, "model.dropout=0", "trainer.devices=2", f"strategy={strategy}").result
    assert two["test"] == pytest.approx(one["test"], abs=1e-3) and two["scoring"] == one["scoring"]


class StopAfterTwoSteps(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step >= 2


@pytest.mark.slow
def test_the_folds_stop_where_a_callback_has_stopped_the_run(command, few, monkeypatch):
    trainers, assemble = [], folds.assemble_fold

    def noted(*arguments):
        trainer, module = assemble(*arguments)
        trainers.append(trainer)
        return trainer, module

    monkeypatch.setattr(folds, "assemble_fold", noted)
    run = command(*few, "trainer.max_epochs=6", f"+callbacks.stop._target_={__name__}.StopAfterTwoSteps")
    assert run.result["training"]["steps"] == 2 and [each.global_step for each in trainers] == [2] * 5
    assert all(each.validate_loop.batch_progress.total.completed for each in trainers)


def frozen_classifier(data, **settings):
    model = pretrained_classifier(data, **settings)
    model.encoder.requires_grad_(False)
    model.encoder.register_forward_hook(lambda encoder, inputs, outputs: PASSES.append(len(outputs[0])))
    return model


PASSES = []


@pytest.mark.slow
def test_a_frozen_encoder_reads_each_row_once(command, few):
    PASSES.clear()
    run = command(*few, "baselines=true", f"model._target_={__name__}.frozen_classifier")
    assert sum(PASSES) == 80 and run.result["training"]["steps"] == 2 and "frozen_encoder" in run.result["baselines"]


@pytest.mark.slow
def test_the_served_rates_of_a_model_with_no_head_are_true_under_class_weights(command, tmp_path):
    rng = np.random.default_rng(0)
    kinds = rng.integers(2, size=3000)
    rows = [(f"k{kind}", int(rng.random() < (0.02, 0.3)[kind])) for kind in kinds]
    columns = "data.label_column=label", "data.sparse_columns=[kind]", "data.class_weights=balanced"
    path = tiny.write_csv("rows.csv", rows, ("kind", "label"))
    run = command(
        "+experiment=deepfm_criteo", f"data.path={path}", *columns, "trainer.accelerator=cpu", "baselines=false"
    )
    predictor, new = Predictor(run.folder / "model"), [{"kind": "k0"}, {"kind": "k1"}]
    rates = predictor.probabilities(new)[:, 1]
    assert rates == pytest.approx([0.02, 0.3], abs=0.05)
    assert [each.label for each in predictor.predict(new)] == ["0", "1"]
    logits = load_model(run.folder)(torch.tensor([[1], [2]]), torch.zeros(2, 0))
    assert logits.softmax(1)[:, 1].tolist() == pytest.approx(rates, abs=1e-5)
