"""Rows that sway each other by mistake, and the many models in which they do on purpose."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader

from tests.audit.checks.loops import found
from tests.training import Through

WIDTH = 6


def model_of(function):
    layers = {
        "lstm": nn.LSTM(WIDTH, WIDTH),
        "gru": nn.GRU(WIDTH, WIDTH, batch_first=True),
        "both": nn.GRU(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True),
        "attention": nn.MultiheadAttention(WIDTH, 2),
        "norm": nn.BatchNorm1d(WIDTH),
        "score": nn.Linear(WIDTH, 1),
        "body": nn.Linear(WIDTH, WIDTH),
        "head": nn.Linear(WIDTH, 3),
    }
    return Through(lambda self, x: self.head(function(self, x)), **layers)


def attend(self, x):
    return self.attention(x, x, x)[0]


def fused(x):
    return functional.scaled_dot_product_attention(x, x, x)


# From [rows, positions, WIDTH] to [rows, WIDTH].
FAULTY = {
    "lstm": lambda self, x: self.lstm(x)[0][:, -1],
    "attention": lambda self, x: attend(self, x)[:, 0],
    "fused attention": lambda self, x: fused(self.body(x).transpose(0, 1))[0],
    "turned for a layer that is batch_first": lambda self, x: self.gru(x.transpose(0, 1))[0][-1],
    "pooling by a softmax over the rows": lambda self, x: (self.score(x).softmax(0) * x)[:, 0],
    "softmax with no dim": lambda self, x: functional.softmax(self.body(x), dim=None, _stacklevel=9)[:, 0],
}
SCRAMBLED = {
    "into a layer": lambda self, x: self.lstm(x.view(x.shape[1], len(x), -1))[0][-1],
    "for its last state": lambda self, x: self.lstm(x.view(x.shape[1], len(x), -1))[1][0][0],
    "out of a layer": lambda self, x: self.lstm(x.transpose(0, 1))[0].reshape(len(x), -1, WIDTH)[:, -1],
    "of two directions": lambda self, x: self.both(x)[1].view(len(x), -1),
}
SOUND = {
    "batch_first": lambda self, x: self.gru(x)[0].mean(1),
    "turned": lambda self, x: attend(self, x.permute(1, 0, 2)).mean(0),
    "fused attention": lambda self, x: fused(self.body(x).unflatten(2, (2, 3)).transpose(1, 2))[:, :, 0].flatten(1),
    "two directions": lambda self, x: self.both(x)[1].transpose(0, 1).reshape(len(x), -1),
    "pooling": lambda self, x: (self.score(x).softmax(1) * x).sum(1),
    "batch norm": lambda self, x: self.norm(self.body(x).mT).mean(2),
    "batch norm by hand": lambda self, x: (self.body(x) - self.body(x).mean(0)).mean(1),
    "ghost batches": lambda self, x: (self.body(x).view(2, -1, *x.shape[1:]).cumsum(1)).view(x.shape).mean(1),
    "graph": lambda self, x: ((points := self.body(x[:, 0])) @ points.T).softmax(0) @ points,
    "experts with a capacity": lambda self, x: (self.body(x).softmax(2).cumsum(0) < 2).mul(self.body(x)).mean(1),
    "windows": lambda self, x: self.gru(x.reshape(-1, 2, WIDTH))[0].reshape(x.shape).mean(1),
    "packed": lambda self, x: self.gru(nn.utils.rnn.pack_sequence(list(x)))[1][0],
    "ranking of the rows": lambda self, x: self.score(x[:, 0]).softmax(0) * x[:, 0],
}
SHAPES = [(8, 4), (4, 8), (6, 4), (2, 6), (4, 4)]


def batches_of(*shape, rows=None):
    return [(torch.randn(*shape, WIDTH), torch.randint(3, rows or shape[:1]))]


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("shape", [(8, 4), (6, 3), (4, 4)])
@pytest.mark.parametrize("name", FAULTY)
def test_a_layer_that_runs_along_the_rows(name, shape):
    assert found(model_of(FAULTY[name]), batches_of(*shape)) == "rows-mix"


@pytest.mark.parametrize("shape", [(8, 5), (4, 8)])
@pytest.mark.parametrize("name", SCRAMBLED)
def test_a_view_in_place_of_a_permute(name, shape):
    assert found(model_of(SCRAMBLED[name]), batches_of(*shape)) == "rows-mix"


@pytest.mark.slow
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_whatever_sizes_coincide(name):
    assert [found(model_of(SOUND[name]), batches_of(*shape)) for shape in SHAPES] == [""] * len(SHAPES)


@pytest.mark.parametrize("shape", SHAPES)
def test_time_first_sequences(shape):
    for pool in (lambda states: states[-1], lambda states: states.mean(0)):
        model = model_of(lambda self, x, pool=pool: pool(self.lstm(x)[0]))
        assert not found(model, batches_of(*shape, rows=shape[1:]))
    tagger = model_of(lambda self, x: self.lstm(x)[0])
    assert not found(tagger, batches_of(*shape, rows=shape), lambda x, y: mse_loss(tagger(x)[..., 0], y.float()))
    assert not found(tagger, batches_of(*shape, rows=shape), lambda x, y: cross_entropy(tagger(x).mT, y))
    mistaken = model_of(lambda self, x: self.gru(x)[0][-1])
    assert found(mistaken, batches_of(*shape, rows=shape[1:])) == "rows-mix"


def test_one_sequence_is_a_fault_only_if_a_loader_has_batched_its_rows():
    model, (batch,) = model_of(lambda self, x: self.lstm(x[:, None])[0][:, 0]), batches_of(7)
    assert not found(model, [batch])
    assert found(model, DataLoader(list(zip(*batch, strict=True)), 7)) == "rows-mix"


def test_heads_that_attend_over_the_nodes_of_one_graph():
    model = model_of(lambda self, x: fused(self.body(x).view(-1, 2, 3).transpose(0, 1)).transpose(0, 1).flatten(1))
    assert not found(model, batches_of(7))


def test_padding_shows_where_the_rows_of_a_tagger_are():
    ids = torch.randint(1, 30, (4, 7)) * (torch.arange(7) < torch.tensor([[7], [5], [3], [4]]))
    model = nn.Sequential(nn.Embedding(30, WIDTH), model_of(lambda self, x: self.lstm(x)[0]))

    def loss(ids):
        return cross_entropy(model(ids).flatten(0, 1), (ids % 3).masked_fill(ids == 0, -100).flatten())

    assert found(model, [(ids,)], loss) == "rows-mix"
    assert not found(model, [(ids.T,)], loss)


def test_a_softmax_in_the_loss():
    model, batches = nn.Linear(WIDTH, 3), batches_of(8)
    assert found(model, batches, lambda x, y: functional.nll_loss(model(x).log_softmax(0), y)) == "rows-mix"

    def in_batch_negatives(x, _):
        scores, own = model(x) @ model(x + 1).T, torch.arange(len(x))
        return functional.nll_loss(scores.log_softmax(0) + scores.log_softmax(1), own)

    assert not found(model, batches, in_batch_negatives)
    assert not found(model, batches, lambda x, y: mse_loss((model(x).softmax(0) * model(x)).sum(0), x[0, :3]))  # a set


def test_a_softmax_over_as_many_rows_as_features():
    for axis, check in ((0, "rows-mix"), (1, "")):
        model = nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Softmax(axis), nn.Linear(8, 3))
        assert found(model, batches_of(8)) == check


def test_rows_that_are_sorted_by_length_look_padded_in_both_directions():
    ids = torch.randint(1, 30, (6, 9)) * (torch.arange(9) < torch.tensor([[9], [6], [5], [3], [2], [2]]))
    for layer, given in (("gru", ids), ("lstm", ids.T)):
        through = model_of(lambda self, x, layer=layer: getattr(self, layer)(x)[0])
        model = nn.Sequential(nn.Embedding(30, WIDTH, padding_idx=0), through)
        labels = (given % 3).masked_fill(given == 0, -100).flatten()
        assert not found(model, [(given, labels)], lambda x, y, model=model: cross_entropy(model(x).flatten(0, 1), y))


def test_a_shape_that_changes_in_place():
    assert not found(model_of(lambda self, x: self.gru(x)[0].mean(1, keepdim=True).squeeze_(1)), batches_of(8, 4))
