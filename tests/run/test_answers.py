"""The same weights answer a validation row once, and other weights answer it again."""

import io

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

from lightning_finetune.data.baselines import Estimates
from lightning_finetune.models import frozen
from lightning_finetune.models.classifiers import TextClassifier
from lightning_finetune.run import answers, job, task_module
from lightning_finetune.run.answers import Answers, checksum_of
from lightning_finetune.tasks.base import ragged

SHORT = ["trainer.max_steps=2", "data.validation_fraction=0.2", "precision=32"]


class ChangeAtTheEnd(Callback):
    """As SWA does."""

    def on_train_end(self, trainer, pl_module):
        pl_module.model.head.weight.data.mul_(3)


@pytest.fixture
def answered(monkeypatch):
    """The number of rows in each call of the encoder, but for training and for trials on a row or two."""
    counts, vectors = [], TextClassifier.vectors

    def counting(model, input_ids, *rest):
        counts.extend([] if torch.is_grad_enabled() else [len(input_ids)])
        return vectors(model, input_ids, *rest)

    monkeypatch.setattr(TextClassifier, "vectors", counting)
    monkeypatch.setattr(frozen, "_LEAST_SPREAD", 0)
    return counts


def test_rows_are_answered_once_with_the_result_of_answering_again(command, bare, answered, monkeypatch):
    run = command(*bare, *SHORT)
    train, validation, test = run.result["data"]["splits"].values()
    assert sum(answered) == train + 2 * validation + test and run.result["scoring"]["calibrated_on"] == validation
    answered.clear()
    assert command(*bare, *SHORT, "resume=true").result["test"] == run.result["test"]
    assert sum(answered) == train + validation + test  # The frozen pass, and the test.
    answered.clear()
    for module in (job, task_module):
        monkeypatch.setattr(module, "checksum_of", lambda model: None)
    reference = command(*bare, *SHORT, into="reference").result
    assert sum(answered) == train + 4 * validation + test
    assert run.result["training"] == reference["training"]
    for scores in ("validation", "test"):
        assert run.result[scores] == pytest.approx(reference[scores], abs=1e-4)


@pytest.mark.slow
def test_weights_that_changed_after_their_validation_answer_again(command, light, monkeypatch):
    arguments = [*light, *SHORT, f"+callbacks.change._target_={__name__}.ChangeAtTheEnd"]
    run = command(*arguments)
    monkeypatch.setattr(answers, "_MOST_VALUES", 0)
    assert run.result["test"] == command(*arguments, into="reference").result["test"]
    assert run.result["scoring"]["calibrated_on"] > 0


def test_the_checksum_sees_one_bit_of_a_weight_or_a_statistic():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    seen = {checksum_of(model), checksum_of(model)}
    for tensor in (model[0].weight.data, model[1].running_var):
        tensor.view(torch.int32).view(-1)[1] += 1
        seen.add(checksum_of(model))
    assert len(seen) == 3


@pytest.mark.parametrize("values", [np.eye(3) / 3, ragged([np.ones((2, 4)) / 3, np.ones((0, 4)), np.eye(4)])])
def test_answers_come_back_from_a_checkpoint_as_they_were(values):
    torch.save(Answers(7, Estimates(np.array([1, 5, 6]), values)).as_stored(), file := io.BytesIO())
    checksum, (rows, found) = Answers.from_stored(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert (checksum, rows.tolist(), found.dtype) == (7, [1, 5, 6], values.dtype)
    assert [each.tolist() for each in found] == [each.tolist() for each in values]
