"""Objectives that take turns without a branch in the training step, and cuts that only look like them."""

from itertools import cycle
from random import Random

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_finetune import FineTuneModule, GradientCollector, GradientError
from tests.training import MOMENTUM, Own, assert_same, assert_trains_as_without_us, by_hand, examples, fit, network


class TwoObjectives(Own):
    def __init__(self, step):
        super().__init__(network())
        self.step, self.random = step, Random(1)
        self.objectives = {"probe": self.probe, "whole": self.whole}
        self.names, self.pairs = cycle(self.objectives), cycle(self.objectives.items())
        self.functions = cycle(self.objectives.values())

    def probe(self, batch):
        return cross_entropy(self.net.head(self.net.body(batch[0]).detach()), batch[1])

    def whole(self, batch):
        return cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        return self.step(self, batch)


def looked_up(self, batch):
    objective = self.objectives[next(self.names)]
    return objective(batch)


def unpacked(self, batch):
    _, objective = next(self.pairs)
    return objective(batch)


TURNS = {
    "next": lambda self, batch: next(self.functions)(batch),
    "choice": lambda self, batch: self.random.choice([self.probe, self.whole])(batch),
    "getattr": lambda self, batch: getattr(self, next(self.names))(batch),
    "looked up": looked_up,
    "unpacked": unpacked,
}


@pytest.mark.parametrize("name", TURNS)
def test_an_objective_that_is_picked_at_each_step_is_healthy(name):
    assert_trains_as_without_us(lambda: TwoObjectives(TURNS[name]), examples(12))


def with_fixed_functions(self, batch):
    loss, probe = nn.CrossEntropyLoss(), self.objectives["probe"]
    smoothed = nn.CrossEntropyLoss(label_smoothing=0.1)
    output = self.net.head(batch[0])
    return probe(batch) + loss(output, batch[1]) + smoothed(output, batch[1]) + nn.MSELoss()(output, output * 2)


def test_a_cut_among_functions_that_never_change_is_named_at_once():
    module = TwoObjectives(with_fixed_functions)
    with pytest.raises(GradientError, match="detach"):
        fit(module, examples(), GradientCollector())
    assert module.global_step == 0


class Alternating(nn.Module):
    def __init__(self, calls=0):
        super().__init__()
        self.net, self.calls = network(), calls

    def forward(self, x):
        self.calls += 1
        features = self.net.body(x)
        if self.calls % 2:
            features = features.detach()
        return self.net.head(features)


class Toggling(Alternating):
    def pauses(self):
        self.calls = not self.calls
        return self.calls == 1

    def forward(self, x):
        with torch.set_grad_enabled(not self.pauses()):
            features = self.net.body(x)
        return self.net.head(features)


class AlwaysCut(Alternating):
    def forward(self, x, mask=None):
        self.calls += 1
        if mask is not None:
            x = x * mask
        return self.net.head(self.net.body(x).detach())


@pytest.mark.parametrize(("kind", "calls"), [(Alternating, 0), (Alternating, 1), (Toggling, 0)])
def test_a_model_that_counts_its_own_turns_is_healthy(kind, calls):
    fit(FineTuneModule(model := kind(calls), cross_entropy, optimizer=MOMENTUM), examples())
    assert_same(model, by_hand(kind(calls), examples()))


def test_a_counter_that_decides_nothing_hides_no_cut():
    with pytest.raises(GradientError, match="detach"):
        fit(FineTuneModule(model := AlwaysCut(), cross_entropy), examples())
    assert model.calls == 1
