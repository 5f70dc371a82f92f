"""Leaked, ordered, repeated and unscaled rows, beside the sound data that looks like them."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.overrides import has_torch_function
from torch.utils.data import DataLoader, IterableDataset

from tests.audit.checks.loops import found, found_in, labelled, train


def in_batches(x, y=None, rows=16):
    return list(zip(x.split(rows), (x[:, :3].argmax(1) if y is None else y).split(rows), strict=True))


def shuffled(x):
    return x[torch.randperm(len(x))]


# What is evaluated, from the rows that are trained on and from new ones.
VALIDATIONS = {
    "some leaked": (lambda old, new: in_batches(shuffled(torch.cat([old[:12], new]))), "validation-leak"),
    "all leaked": (lambda old, new: in_batches(shuffled(old)[:32]), "validation-leak"),
    "one copy": (lambda old, new: in_batches(torch.cat([old[:1], new])), ""),
    "the training set": (lambda old, new: in_batches(shuffled(old)), ""),
    "the first training batches": (lambda old, new: in_batches(old[:32]), ""),
    "both sets": (lambda old, new: in_batches(old) + in_batches(new), ""),
    "a sample beside new rows": (lambda old, new: in_batches(shuffled(old)[:40]) + in_batches(new), ""),
}


@pytest.mark.parametrize("name", VALIDATIONS)
def test_rows_in_a_validation(name):
    (make, check), old, new = VALIDATIONS[name], torch.randn(96, 4), torch.randn(48, 4)
    assert found(nn.Linear(4, 3), in_batches(old), epochs=3, validation=make(old, new)) == check


@pytest.mark.parametrize("bits", [4, 7, 9, 11])
def test_discrete_rows_repeat_by_chance(bits):
    x = torch.randint(2, (256, bits)).float()
    assert not found(nn.Linear(bits, 3), in_batches(x[:192], rows=48), epochs=2, validation=in_batches(x[192:]))


def test_a_sample_of_the_training_set_that_is_scored_within_the_first_epoch():
    model, x = nn.Linear(4, 3), torch.randn(96, 4)
    validation = in_batches(shuffled(x)[:32]) + in_batches(-x[:32])
    assert not found_in(model, lambda: [train(model, in_batches(part), validation=validation) for part in x.split(32)])


def test_an_agent_that_looks_at_its_replayed_rows():
    model, memory = nn.Linear(4, 3), torch.randn(100, 4)

    def loop():
        for _ in range(8):
            train(model, in_batches(shuffled(memory)[:16]), validation=in_batches(shuffled(memory)[:32]))

    assert not found_in(model, loop)


def test_a_text_is_known_again_with_other_padding():
    class Bag(nn.EmbeddingBag):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids, per_sample_weights=attention_mask.float())

    def padded(ids, width):
        ids = nn.functional.pad(ids, (0, width), value=1)
        return [(part, part != 1) for part in ids.split(16)]

    model, ids = Bag(99, 3, mode="sum"), torch.randint(2, 99, (96, 5))
    loss = lambda ids, mask: model(attention_mask=mask, input_ids=ids).square().mean()  # noqa: E731
    assert found(model, padded(ids[:72], 1), loss, validation=padded(ids[64:], 4)) == "validation-leak"


ORDERS = {
    "many small classes": (lambda: torch.arange(20).repeat_interleave(5), "class-order"),
    "long classes in any order": (lambda: torch.tensor([2, 0, 1]).repeat_interleave(200), "class-order"),
    "a rare class": (lambda: (torch.arange(200) == 190).long(), ""),
    "a few of each class in a batch": (lambda: torch.randperm(20).repeat_interleave(4)[:80], ""),
    "balanced batches": (lambda: torch.arange(2).repeat_interleave(4).repeat(10), ""),
    "a curriculum of classes": (lambda: torch.cat([torch.randint(2, (64,)), 2 + torch.randint(2, (64,))]), ""),
    "a class for each batch": (lambda: torch.arange(3).repeat_interleave(8).repeat(4), ""),
}


@pytest.mark.parametrize("name", ORDERS)
def test_the_order_of_the_classes(name):
    y = ORDERS[name][0]()
    assert found(nn.Linear(4, 20), in_batches(torch.randn(len(y), 4), y, 8)) == ORDERS[name][1]


def test_binary_labels_in_order_and_those_of_a_discriminator():
    model, x = nn.Linear(4, 1), torch.randn(64, 4)

    def loss(x, y):
        return binary_cross_entropy_with_logits(model(x), y.expand(len(x), 1))

    assert found(model, in_batches(x, (torch.arange(64) < 32).float()[:, None], 8), loss) == "class-order"
    assert not found(model, in_batches(x, rows=8), lambda x, _: loss(x, torch.ones(1)) + loss(-x, torch.zeros(1)))


class Noisy:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.full((4,), index + self.draw()), index % 3


class Stream(IterableDataset):
    def __init__(self, is_shared):
        self.is_shared, self.rows = is_shared, list(zip(*labelled(1, 4, rows=16)[0], strict=True))

    def __iter__(self):
        return iter(self.rows[torch.utils.data.get_worker_info().id :: 2] if self.is_shared else self.rows)


OWN = np.random.default_rng(0)
WORKERS = {
    "a global generator": (lambda: Noisy(lambda: OWN.random()), None, "workers-repeat"),
    "one seed": (lambda: Noisy(lambda: np.random.rand()), lambda _: np.random.seed(0), "workers-repeat"),
    "a whole stream each": (lambda: Stream(False), None, "workers-repeat"),
    "a seed each": (lambda: Noisy(lambda: random.random()), random.seed, ""),
    "a generator that is not drawn from": (lambda: Noisy(lambda: OWN and 0.0), None, ""),
    "a share of a stream": (lambda: Stream(True), None, ""),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("name", WORKERS)
def test_workers(name):
    make, start, check = WORKERS[name]
    loader = DataLoader(make(), 4, num_workers=2, worker_init_fn=start, multiprocessing_context="fork")
    assert found(nn.Linear(4, 3), loader) == check


@pytest.mark.parametrize(
    ("pretraining", "batches", "now", "check"),
    [
        (lambda x: x, 60, lambda x: (0.22 * x + 0.45).clamp(0, 1), "input-statistics"),
        (lambda x: x, 10, lambda x: 58 * x + 120, "input-statistics"),
        (lambda x: 58 * x + 120, 60, lambda x: x, "input-statistics"),
        (lambda x: x, 60, lambda x: 0.4 * x + 1, ""),
        (lambda x: x / 50, 10, lambda x: x / 50, ""),
        (None, 0, lambda x: 58 * x + 120, ""),
    ],
)
def test_inputs_against_stored_statistics(pretraining, batches, now, check):
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), nn.Flatten(), nn.Linear(32, 3))
    for x, _ in labelled(batches, 3, 6) if batches else ():
        model(pretraining(x))
    assert found(model, labelled(2, 3, 6), lambda x, y: cross_entropy(model(now(x)), y)) == check


def test_rows_that_were_oversampled_before_the_split():
    x = torch.randn(96, 6)
    x = shuffled(torch.cat([x, x[:16].repeat(4, 1)]))
    assert found(nn.Linear(6, 3), in_batches(x[:128]), epochs=2, validation=in_batches(x[128:])) == "validation-leak"
    assert not found(nn.Linear(6, 3), in_batches(x), epochs=2, validation=in_batches(-x[:32]))


def test_a_run_that_ends_within_its_first_epoch_may_have_scored_a_sample():
    model, x = nn.Linear(4, 3), torch.randn(192, 4)

    def loop():
        train(model, in_batches(x[:96]), validation=in_batches(shuffled(x)[:64]))
        train(model, in_batches(x[96:128]))

    assert not found_in(model, loop)


def test_a_sorted_validation_with_gradients_on():
    model, y = nn.Linear(4, 3), torch.arange(3).repeat_interleave(32)

    def loop():
        for batch in labelled(8, 4):
            for x, labels in in_batches(torch.randn(96, 4), y, 8):
                cross_entropy(model(x), labels)
            train(model, [batch])

    assert not found_in(model, loop)


@pytest.mark.parametrize("labels", [lambda step: torch.zeros(8).long(), lambda step: torch.tensor([step])])
def test_labels_that_never_come_back_after_another_are_not_watched_for_long(labels):
    model, watched = nn.Linear(4, 60), []

    def loss(x, step):
        watched.append(has_torch_function((x,)))
        scores = model(x)
        return cross_entropy(scores[: len(labels(step))], labels(step))

    assert not found(model, [(torch.randn(8, 4), step) for step in range(60)], loss)
    assert watched[0] and not any(watched[40:])


def test_rows_that_share_only_a_part():
    users, items = torch.randn(96, 6), torch.randn(128, 6)
    pairs = list(zip(torch.cat([users, users[:32]]).split(16), items.split(16), strict=True))
    both, each = nn.Bilinear(6, 6, 1), nn.Linear(6, 6)
    for model, loss in ((both, lambda *pair: both(*pair).mean()), (each, lambda *pair: torch.dist(*map(each, pair)))):
        mixed = [(shuffled(torch.cat([user[:8], -user[8:]])), item) for user, item in pairs[6:]]
        assert not found(model, pairs[:6], loss, epochs=2, validation=mixed)
