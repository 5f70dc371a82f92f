"""What the tasks compute, against scikit-learn and against loops."""

import json
import random
from itertools import pairwise

import numpy as np
import pytest
import torch
from sklearn import metrics

from lightning_finetune.tasks import MultiLabel, Tagging
from lightning_finetune.tasks.base import ragged
from lightning_finetune.tasks.lists import items_of
from lightning_finetune.tasks.spans import Span, bio_tags, spans_of
from lightning_finetune.tasks.tagging import IGNORED

TAGGING = Tagging(["O", "B-a", "I-a", "B-b", "I-b"])


def test_any_names_come_back_from_a_printed_list():
    rng = random.Random(0)
    for _ in range(500):
        names = ["".join(rng.choices("ab ,;'\"[]()\\\né😋", k=rng.randint(1, 5))) for _ in range(rng.randint(0, 3))]
        assert [items_of(spell(names)) for spell in (json.dumps, repr, ascii)] == [names] * 3


def test_spans_come_back_from_their_tags_in_each_scheme():
    rng = random.Random(0)
    for _ in range(200):
        cuts = sorted({0, 12, *rng.sample(range(12), 5)})
        spans = [Span(rng.choice("ab"), *ends) for ends in pairwise(cuts) if rng.random() < 0.7]
        bio = bio_tags(spans, 12)
        bioes = bio.copy()
        for label, start, end in spans:
            bioes[end - 1] = f"{'S' if end - start == 1 else 'E'}-{label}"
        bilou = [tag.replace("S-", "U-").replace("E-", "L-") for tag in bioes]
        assert spans_of(bio) == spans_of(bioes) == spans_of(bilou) == spans


def test_a_span_is_right_only_with_its_kind_and_both_ends():
    targets = ragged([np.array([1, 2, 0, 3]), np.array([3, 4, 1])])
    # The first span is cut short, the second is right though it starts with I-, and the last is of another kind.
    estimates = ragged([np.eye(5)[[1, 0, 0, 4]], np.eye(5)[[3, 4, 3]]])
    assert TAGGING.score(targets, estimates)["span_f1"] == 2 * 2 / (4 + 4)


def test_the_loss_of_tags_leaves_out_what_is_no_word():
    outputs, targets = torch.randn(2, 3, 5), torch.tensor([[IGNORED, 1, 2], [IGNORED] * 3])
    expected = torch.nn.functional.cross_entropy(outputs[0, 1:], targets[0, 1:])
    torch.testing.assert_close(TAGGING.row_losses(outputs, targets), torch.stack([expected, torch.tensor(0.0)]))


def test_a_words_later_tokens_learn_to_go_on_with_its_span_and_weigh_little():
    ((first, later),) = TAGGING.loss_targets(ragged([np.array([1])]))[0]
    outputs = torch.randn(1, 3, 5)
    losses = torch.nn.functional.cross_entropy(outputs[0], torch.tensor([1, 2, 2]), reduction="none")
    actual = TAGGING.row_losses(outputs, torch.tensor([[first, later, later]]))
    torch.testing.assert_close(actual[0], losses[0] + 0.05 * losses[1:].sum())


def test_a_word_outside_of_spans_weighs_half():
    outputs = torch.randn(1, 2, 5)
    outside, inside = torch.nn.functional.cross_entropy(outputs[0], torch.tensor([0, 3]), reduction="none")
    torch.testing.assert_close(TAGGING.row_losses(outputs, torch.tensor([[0, 3]]))[0], (outside / 2 + inside) / 2)


def test_each_common_label_gets_the_threshold_that_is_best_for_it():
    rng = np.random.default_rng(0)
    targets = rng.random((600, 3)) < [0.5, 0.2, 0.02]
    estimates = np.clip(targets * 0.25 + rng.normal([0.5, 0.1, 0.3], 0.1, targets.shape), 0, 1)
    task = MultiLabel(list("abc"), thresholds=[0.5] * 3)
    tuned = task.with_choices(task.choices(targets, estimates))

    grid = np.arange(1, 50) / 50
    for label in (0, 1):
        scores = [metrics.f1_score(targets[:, label], estimates[:, label] >= each) for each in grid]
        assert scores[round(tuned.thresholds[label] * 50) - 1] == max(scores)
    assert tuned.thresholds[2] == max(grid, key=lambda at: metrics.f1_score(targets, estimates >= at, average="micro"))
    for average in ("micro", "macro"):
        expected = metrics.f1_score(targets, estimates >= tuned.thresholds, average=average)
        assert tuned.score(targets, estimates)[f"{average}_f1"] == pytest.approx(expected)
