import pytest
import torch

from lightning_finetune import ConfigError, GradientError, Penalty, gather_parameters
from lightning_finetune.torchscript import access
from tests.training import network


def test_gathers_each_trainable_leaf_once_in_order():
    model, free = network(), torch.ones(2, 2, requires_grad=True)
    model.body.bias.requires_grad_(False)
    found = gather_parameters(model.head.weight, [model.named_parameters(), {"a": free}], model, torch.ones(1))
    assert list(map(id, found)) == list(map(id, [model.head.weight, model.body.weight, model.head.bias, free]))
    assert len(gather_parameters(access.script(model))) == 3


def test_what_would_silently_give_nothing_is_refused():
    model = network()
    with pytest.raises(GradientError, match=r"list\(weight\)"):
        gather_parameters(list(model.head.weight))
    generator = model.parameters()
    assert len(gather_parameters(generator)) == 4
    with pytest.raises(GradientError, match="read already"):
        gather_parameters(generator)
    with pytest.raises(ConfigError, match="a str"):
        gather_parameters("head.weight")


def test_penalty_value_and_gradient():
    weight = torch.tensor([[-2.0, 0.0, 3.0]], requires_grad=True)
    value = Penalty(l1=0.5, l2=2)(weight, weight, torch.ones(3))
    value.backward()
    assert value.item() == 0.5 * 5 + 2 * 13
    assert weight.grad.tolist() == [[-8.5, 0, 12.5]]
    assert Penalty(l2=1)().item() == 0
    assert Penalty(l2=1)(torch.full((2,), 300.0, dtype=torch.half, requires_grad=True)).item() == 180_000


@pytest.mark.parametrize("strength", [-1, float("nan"), "1e-3"])
def test_penalty_refuses_a_bad_strength(strength):
    with pytest.raises(ConfigError, match="l2 must be"):
        Penalty(l2=strength)
