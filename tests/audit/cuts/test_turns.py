"""Objectives that take turns, and cuts that only look like them."""

from itertools import cycle
from random import Random

import pytest
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_finetune import FineTuneModule, GradientCollector, GradientError, watch
from tests.training import (
    MOMENTUM,
    Own,
    assert_same,
    assert_trains_as_without_us,
    by_hand,
    examples,
    fit,
    network,
    no_warning,
)


class TwoObjectives(Own):
    def __init__(self, step):
        super().__init__(network())
        self.step, self.random = step, Random(1)
        self.objectives = [self.probe, self.whole]
        self.functions = cycle(self.objectives)

    def probe(self, batch):
        return cross_entropy(self.net.head(self.net.body(batch[0]).detach()), batch[1])

    def whole(self, batch):
        return cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        return self.step(self, batch)


TURNS = {
    "in order": lambda self, batch: next(self.functions)(batch),
    "by chance": lambda self, batch: self.random.choice([self.probe, self.whole])(batch),
    "by the batch": lambda self, batch: self.objectives[int(batch[1][0])](batch),
}


@pytest.mark.parametrize("name", TURNS)
def test_an_objective_that_is_picked_at_each_step_is_healthy(name):
    assert_trains_as_without_us(lambda: TwoObjectives(TURNS[name]), examples(12))


def test_a_cut_beside_a_branch_stops_the_twentieth_step():
    def step(self, batch):
        if self.global_step % 100 == 0:
            self.last_rows = len(batch[0])
        return self.probe(batch)

    module = TwoObjectives(step)
    with pytest.raises(GradientError, match=r'(?s)detach.*in 20 steps.*ignore=\["net.body.\*"\]'):
        fit(module, examples(30), GradientCollector())
    assert module.global_step == 19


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


@pytest.mark.parametrize("calls", [0, 1])
def test_a_model_that_counts_its_own_turns_is_healthy(calls):
    fit(FineTuneModule(model := Alternating(calls), cross_entropy, optimizer=MOMENTUM), examples())
    assert_same(model, by_hand(Alternating(calls), examples()))


class Tasks(nn.Module):
    """Its loss is `self.tasks[k]`, and one of them is a probe on detached features."""

    def __init__(self, pick):
        super().__init__()
        self.net, self.pick, self.random, self.calls = network(), pick, Random(3), 0
        self.tasks = [lambda x: self.net.head(self.net.body(x).detach()), self.net]

    def forward(self, x):
        self.calls += 1
        return self.tasks[self.pick(self)](x)


PICKS = {
    "in long turns": lambda self: self.calls // 12 % 2,
    "seldom": lambda self: int(self.random.random() < 0.15),
    "once, then after a long pause": lambda self: int(self.calls in (3, 40)),
}


@pytest.mark.parametrize("name", PICKS)
def test_a_part_that_is_detached_in_most_steps_is_healthy(name):
    with no_warning():
        fit(Own(Tasks(PICKS[name])), examples(22), GradientCollector())
        with watch(model := Tasks(PICKS[name])):
            by_hand(model, examples(22))
