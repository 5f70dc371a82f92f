import pytest
import torch
from torch import nn

from lightning_finetune import CloneInferenceTensors, GradientCollector, GradientError
from lightning_finetune.autograd.provenance import computed_from
from tests.training import SIZE, Own, assert_same, by_hand, examples, fit, linear, network, no_warning


class ConstantsBesideUnusedWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask_token, self.pooler = nn.Parameter(torch.empty(SIZE)), linear()
        nn.init.normal_(self.mask_token)
        self.register_buffer("mean", torch.full((SIZE,), 0.5), persistent=False)
        self.table = None

    def forward(self, x, mask=None):
        if mask is not None:
            x = torch.where(mask, self.mask_token, x)
        if self.table is None:
            self.table = torch.arange(x.shape[1], device=self.pooler.weight.device).cos()
        return (x - self.mean) * self.table


class CachesOfWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.part, self.gate = linear(), nn.Parameter(torch.ones(SIZE))
        with torch.no_grad():
            squashed = self.gate.sigmoid()
        self.register_buffer("early", squashed, persistent=False)
        self.by_length, self.filled, self.given = {}, torch.zeros(SIZE), None

    def project(self, length):
        return self.part(torch.ones(length))

    def store(self, value):
        self.filled.copy_(value)

    def refresh(self):
        self.store(self.gate)
        self.total = sum(weight.sum() for weight in self.parameters())

    def forward(self, x):
        if SIZE not in self.by_length:
            self.by_length[SIZE] = self.project(SIZE)
        return x * self.gate + self.by_length[SIZE]


@pytest.mark.parametrize(
    ("attribute", "weights"),
    [("early", {"gate"}), ("by_length", {"part"}), ("filled", {"gate"}), ("given", None), ("total", None)],
)
def test_flows_through_variables_methods_and_containers(attribute, weights):
    sources = computed_from(CachesOfWeights(), attribute)
    assert (sources and sources & {"gate", "part"}) == weights


def test_constants_beside_unused_weights_are_no_fault():
    model = network(ConstantsBesideUnusedWeights)
    with no_warning():
        fit(Own(model), examples(), GradientCollector(), validate=True)
    assert_same(model, by_hand(network(ConstantsBesideUnusedWeights), examples()), 0)


@pytest.mark.filterwarnings("ignore::lightning_finetune.FineTuneWarning")
def test_nor_are_they_when_a_prediction_left_one():
    model = network(ConstantsBesideUnusedWeights)
    torch.inference_mode()(model)(examples()[0][0])
    fit(Own(model), examples(), GradientCollector(), CloneInferenceTensors())
    assert_same(model, by_hand(network(ConstantsBesideUnusedWeights), examples()), 0)


def test_a_normal_cache_of_a_part_is_refused():
    model = network(CachesOfWeights)
    torch.no_grad()(model)(examples()[0][0])
    with pytest.raises(GradientError, match=r"(?s)'net.middle.part.weight' and 1 more.*'net.middle.by_length"):
        fit(Own(model), examples(), GradientCollector())
