"""A tensor that the model keeps beside an unused weight is a constant, or a cache of that weight."""

import pytest
import torch
from torch import nn

from lightning_finetune import CloneInferenceTensors, FineTuneWarning, GradientCollector, GradientError
from tests.training import SIZE, Own, Through, assert_same, by_hand, examples, fit, linear, network, no_warning


class ConstantsBesideUnusedWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask_token, self.pooler = nn.Parameter(torch.randn(SIZE)), linear()
        self.register_buffer("mean", torch.full((SIZE,), 0.5), persistent=False)
        self.table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(x.shape[1], device=self.pooler.weight.device).cos()
        return (x - self.mean) * self.table


@pytest.mark.parametrize("validate", [False, True])
def test_constants_beside_unused_weights_are_no_fault_in_this_fit_or_the_next(validate):
    module, reference = Own(network(ConstantsBesideUnusedWeights)), network(ConstantsBesideUnusedWeights)
    for _ in range(2):
        with no_warning():
            fit(module, examples(2), GradientCollector(), validate=validate)
        assert_same(module.net, by_hand(reference, examples(2)), 0)


def test_a_constant_far_above_an_unused_weight_is_no_fault():
    def middle():
        return Through(lambda self, x: self.encoder(x) * self.scale, encoder=encoder, scale=torch.ones(SIZE))

    encoder = Through(lambda self, x: x, pooler=linear())
    with no_warning():
        fit(Own(network(middle)), examples(2), GradientCollector())


@pytest.mark.filterwarnings("ignore::lightning_finetune.FineTuneWarning")
def test_what_a_prediction_left_beside_unused_weights_needs_the_ignore_that_the_error_gives():
    model = network(ConstantsBesideUnusedWeights)
    torch.inference_mode()(model)(examples()[0][0])
    with pytest.raises(GradientError, match=r'(?s)uses .net.middle.table.*ignore=\["net.middle.\*"\]'):
        fit(Own(model), examples(), GradientCollector(), CloneInferenceTensors())
    fit(Own(model), examples(), GradientCollector(ignore=["net.middle.*"]), CloneInferenceTensors())
    assert_same(model, by_hand(network(ConstantsBesideUnusedWeights), examples()), 0)


def test_a_normal_cache_of_a_part_is_named():
    def cached(self, x):
        if SIZE not in self.by_length:
            self.by_length[SIZE] = self.part(torch.ones(SIZE))
        return x + self.by_length[SIZE]

    model = network(lambda: Through(cached, part=linear(), by_length={}))
    torch.no_grad()(model)(examples()[0][0])
    with pytest.warns(FineTuneWarning, match=r"(?s)'net.middle.part.weight' and 1 more.*'net.middle.by_length"):
        fit(Own(model), examples(), GradientCollector())
