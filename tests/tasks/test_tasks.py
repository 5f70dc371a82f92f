"""What the tasks compute, against scikit-learn and against loops."""

import json
import random
from itertools import pairwise

import numpy as np
import pytest
import torch
from sklearn import metrics

from lightning_finetune.reading.lists import items_of
from lightning_finetune.reading.spans import Span, bio_tags, scheme_of, spans_of
from lightning_finetune.tasks import Classification, MultiLabel, Tagging
from lightning_finetune.tasks.base import ragged
from lightning_finetune.tasks.multi_label import UNJUDGED
from lightning_finetune.tasks.sections import Tested as Rows
from lightning_finetune.tasks.tagging import IGNORED

TAGGING = Tagging(["O", "B-a", "I-a", "B-b", "I-b"])


def test_any_names_come_back_from_a_printed_list():
    rng = random.Random(0)
    for _ in range(500):
        names = ["".join(rng.choices("ab ,;'\"[]()\\\né😋", k=rng.randint(1, 5))) for _ in range(rng.randint(0, 3))]
        assert [items_of(spell(names)) for spell in (json.dumps, repr, ascii)] == [names] * 3


def test_bare_items_keep_their_brackets_and_inner_spaces():
    gap = " " * 200_000
    assert items_of(f"[np.int64(3), Jazz (live) , a{gap}b;{gap}c]") == ["3", "Jazz (live)", f"a{gap}b", "c"]
    assert items_of(f'[a{gap}"b]') is None


def test_spans_come_back_from_their_tags_in_each_scheme():
    rng = random.Random(0)
    for _ in range(200):
        cuts = sorted({0, 12, *rng.sample(range(12), 5)})
        spans = [Span(rng.choice(["name", "city"]), *ends) for ends in pairwise(cuts) if rng.random() < 0.7]
        bio = bio_tags(spans, 12)
        bioes = bio.copy()
        for label, start, end in spans:
            bioes[end - 1] = f"{'S' if end - start == 1 else 'E'}-{label}"
        bilou = [tag.replace("S-", "U-").replace("E-", "L-") for tag in bioes]
        bmewo = [tag.replace("S-", "W-").replace("I-", "M-") for tag in bioes]
        for tags in (bio, bioes, bilou, bmewo):
            for spell in (str, str.lower, lambda tag: "_".join(reversed(tag.split("-")))):
                written = list(map(spell, tags))
                assert spans_of(written, scheme_of(set(written))) == spans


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


def test_unjudged_cells_have_no_part_in_loss_scores_thresholds_or_baselines():
    rng = np.random.default_rng(0)
    truth = rng.random((400, 3)) < 0.4
    judged = rng.random(truth.shape) < 0.6
    targets, logits = np.where(judged, truth, UNJUDGED), rng.normal(truth * 2.0 - 1)
    task, other_logits = MultiLabel(list("abc"), thresholds=[0.5] * 3), np.where(judged, logits, 9)
    estimates, other = task.estimates(logits), task.estimates(other_logits)

    scores = task.score(targets, other)
    assert scores["micro_f1"] == pytest.approx(metrics.f1_score(truth[judged], estimates[judged] >= 0.5))
    assert scores["loss"] == pytest.approx(metrics.log_loss(truth[judged], estimates[judged]))
    assert task.choices(targets, other) == task.choices(targets, estimates)
    shares = [truth[judged[:, at], at].mean() for at in range(3)]
    assert task.constant_estimates(targets, targets)[0] == pytest.approx(shares)
    (model,) = task.linear_models(np.zeros((400, 1)), targets, [{"C": 1e4}])
    assert model(np.zeros((1, 1)))[0] == pytest.approx(shares, abs=1e-3)
    pages = [Rows(targets, each, str, str) for each in (estimates, other)]
    # Abstaining goes by all of a row's labels, as it does in prediction.
    ours, theirs = ({**task.sections(page), "Abstaining": None} for page in pages)
    assert ours == theirs

    losses = task.row_losses(torch.tensor(other_logits).float(), torch.tensor(task.loss_targets(targets)))
    cells = -np.log(np.where(truth, estimates, 1 - estimates))
    assert losses.tolist() == pytest.approx(
        [row[ok].mean() if ok.any() else 0 for row, ok in zip(cells, judged, strict=True)], abs=1e-5
    )


def test_a_class_that_the_model_lacks_lowers_every_score():
    estimates = np.array([[0.9, 0.1, 0], [0.2, 0.8, 0], [0.3, 0.7, 0], [0.6, 0.4, 0]])
    task = Classification(["1", "5"], ("accuracy", "auc", "mae"), [1.0, 5.0]).with_names(["unrated"])
    assert task.score(np.array([0, 1, 2, 2]), estimates) == {"accuracy": 0.5, "auc": 0.5, "mae": 2.0}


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
