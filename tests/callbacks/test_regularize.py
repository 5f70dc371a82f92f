from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_finetune import ConfigError, FineTuneModule, FineTuneWarning, GradientCollector, Penalty, Regularize
from tests.training import (
    FUSED,
    MOMENTUM,
    SIZE,
    Manual,
    Own,
    Through,
    assert_same,
    by_hand,
    examples,
    fit,
    linear,
    network,
    with_nan,
)


def penalties(prefix="net."):
    return Regularize({f"{prefix}body.*": Penalty(l1=0.03), f"{prefix}*.weight": Penalty(l2=0.2)})


def in_the_loss(model):
    l1 = sum(weight.abs().sum() for weight in model.body.parameters())
    weights = [weight for name, weight in model.named_parameters() if name.endswith("weight")]
    return 0.03 * l1 + 0.2 * sum(weight.square().sum() for weight in weights)


@pytest.mark.parametrize(("accumulate", "clip"), [(1, None), (3, None), (2, 0.3)])
def test_it_trains_as_if_the_penalty_were_in_the_loss(accumulate, clip):
    model = network()
    module = FineTuneModule(model, cross_entropy, optimizer=MOMENTUM)
    fit(module, examples(), penalties(""), accumulate_grad_batches=accumulate, gradient_clip_val=clip)
    assert_same(model, by_hand(network(), examples(), extra=in_the_loss, accumulate=accumulate, clip=clip))


@pytest.mark.parametrize("clip", [None, 0.3])
def test_manual_optimization(clip):
    model = network()
    fit(Manual(model, clip=clip), examples(), GradientCollector(), penalties())
    assert_same(model, by_hand(network(), examples(), extra=in_the_loss, clip=clip))


def test_frozen_weights_are_spared_and_unused_and_tied_ones_count_once():
    def build():
        model = network(lambda: Through(lambda self, x: self.tied(x), unused=linear(), tied=linear()))
        model.middle.tied.weight = model.body.weight
        model.head.requires_grad_(False)
        return model

    model = build()
    fit(Own(model), examples(), penalties())
    assert_same(model, by_hand(build(), examples(), extra=in_the_loss))


def test_after_a_cast():
    model = network()
    fit(Own(model), examples(), penalties(), precision="64-true")
    doubled = [(features.double(), labels) for features, labels in examples()]
    assert_same(model, by_hand(network().double(), doubled, extra=in_the_loss), 1e-12)


@pytest.mark.parametrize("optimizer", [MOMENTUM, FUSED])
def test_under_a_loss_scaler(optimizer):
    model, plugin = network(), MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))
    fit(Own(model, optimizer), examples(), penalties(), GradientCollector(), plugins=[plugin])
    assert_same(model, by_hand(network(), examples(), optimizer, extra=in_the_loss), 2e-3)


def test_a_skipped_step_gets_no_penalty_even_if_the_collector_comes_first():
    model = network()
    with pytest.warns(FineTuneWarning, match="skipped"):
        fit(Own(model), with_nan(examples(), 0), GradientCollector(), penalties())
    assert_same(model, by_hand(network(), examples()[1:], extra=in_the_loss))


@pytest.mark.parametrize(
    ("optimizer", "dense_optimizer"),
    [(MOMENTUM, MOMENTUM), (partial(torch.optim.SparseAdam, lr=0.01), partial(torch.optim.Adam, lr=0.01))],
)
def test_a_sparse_embedding_is_penalized_in_every_row(optimizer, dense_optimizer):
    def table(sparse):
        torch.manual_seed(0)
        return nn.Embedding(6, SIZE, sparse=sparse)

    model, batches = table(sparse=True), [(torch.tensor([0, 2, 2, 1, 2, 0]), labels) for _, labels in examples()]
    fit(Own(model, optimizer), batches, Regularize({"*": Penalty(l2=0.1)}), GradientCollector())
    assert_same(model, by_hand(table(sparse=False), batches, dense_optimizer, extra=Penalty(l2=0.1)), 1e-4)


def test_mistakes_are_named():
    with pytest.raises(ConfigError, match=r"(?s)'body.\*' matches no parameter.*net.body.bias.*mean '\*.body.\*'"):
        fit(Own(network()), examples(), penalties(""))
    with pytest.raises(ConfigError, match="needs a Penalty"):
        Regularize({"*": 0.1})
    with pytest.raises(ConfigError, match="takes a mapping"):
        Regularize(Penalty(l2=0.1))
    with pytest.raises(ConfigError, match="line search"):
        fit(Own(network(), partial(torch.optim.LBFGS, line_search_fn="strong_wolfe")), examples(), penalties())
