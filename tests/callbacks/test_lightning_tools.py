"""Beside Lightning's weight averaging, pruning and Tuner."""

import pytest
from lightning.pytorch.callbacks import ModelPruning, StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_finetune import FineTuneModule, GradientCollector, Penalty, Regularize, Unfreeze
from tests.training import (
    MOMENTUM,
    SIZE,
    Own,
    Stepping,
    assert_same,
    by_hand,
    examples,
    fit,
    make_trainer,
    network,
    no_warning,
    serve,
)


@pytest.mark.parametrize("wrapped", [False, True])
def test_weight_averaging_keeps_frozen_statistics_and_measures_the_others_again(wrapped):
    model = network(lambda: nn.Sequential(nn.BatchNorm1d(SIZE), nn.BatchNorm1d(SIZE)))
    frozen, learning = model.middle
    frozen.requires_grad_(not wrapped).running_mean.fill_(5.0)
    module = FineTuneModule(model, cross_entropy) if wrapped else Own(model)
    callbacks = [] if wrapped else [Unfreeze({"net.middle.0.*": None})]
    with no_warning():
        fit(module, examples(), StochasticWeightAveraging(0.01, 1, 1), *callbacks, max_epochs=3)
    assert frozen.running_mean.tolist() == [5.0] * SIZE
    assert learning.num_batches_tracked == len(examples())


def pruning():
    return ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False)


def test_a_penalty_follows_a_weight_through_pruning():
    def penalized(self, x, labels):
        weight = getattr(self.net.body, "weight_orig", self.net.body.weight)
        return cross_entropy(self.net(x), labels) + 0.1 * weight.square().sum()

    module, reference = Own(network()), Stepping(network(), penalized)
    with no_warning():
        penalty = Regularize({"net.body.weight": Penalty(l2=0.1)})
        fit(module, examples(), penalty, GradientCollector(), pruning(), validate=True, max_epochs=3)
    fit(reference, examples(), pruning(), validate=True, max_epochs=3)
    assert_same(module, reference)


def test_a_weight_is_unfrozen_after_it_was_pruned():
    class ByHand(Own):
        def on_train_epoch_start(self):
            getattr(self.net.body, "weight_orig", self.net.body.weight).requires_grad_(self.current_epoch >= 2)

    module, reference = Own(network()), ByHand(network())
    with no_warning():
        fit(module, examples(), Unfreeze({"net.body.weight": 2}), GradientCollector(), pruning(), max_epochs=3)
    fit(reference, examples(), pruning(), max_epochs=3)
    assert_same(module, reference)


def test_lr_find_tries_only_what_trains_at_first_and_sets_the_rate(tmp_path):
    def search(model, *callbacks):
        module = FineTuneModule(model, cross_entropy, optimizer=MOMENTUM)
        trainer = make_trainer(*callbacks, default_root_dir=tmp_path, max_epochs=2)
        with no_warning():
            found = Tuner(trainer).lr_find(module, serve(examples(15)), num_training=30, early_stop_threshold=None)
        return module, trainer, found

    def thaw(model, epoch):
        model.body.requires_grad_(epoch >= 1)

    frozen = network()
    thaw(frozen, 0)
    module, trainer, found = search(network(), Unfreeze({"body.*": 1}))
    assert found.results == search(frozen)[2].results
    with no_warning():
        trainer.fit(module, serve(examples(15)))
    rate = found.suggestion()
    assert_same(module.model, by_hand(network(), examples(15), lambda p: MOMENTUM(p, lr=rate), each_epoch=thaw))
