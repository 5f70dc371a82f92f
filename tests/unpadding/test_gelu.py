import copy

import pytest
import torch
from transformers.activations import GELUActivation

from lightning_finetune.unpadding import linear
from lightning_finetune.unpadding.gelu import MarkingGelu, is_gelu
from tests.unpadding.tiny import batch_of, stock_and_unpadded


@pytest.fixture(params=["torch", "oneDNN"])
def blocks(request, monkeypatch):
    """A stock feed-forward block, and one of ours."""
    monkeypatch.setattr(linear, "_FEWEST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(linear, "onednn_is_faster_than_blas", lambda: request.param == "oneDNN")
    stock = torch.nn.Sequential(torch.nn.Linear(5, 9), GELUActivation(), torch.nn.Linear(9, 4))
    lean = copy.deepcopy(stock)
    MarkingGelu.install(lean[1])
    linear.OneDnnLinear.install(lean[2])
    return stock, lean


def rows():
    return torch.linspace(-2, 2, 30).view(2, 3, 5).requires_grad_()


def gradients(block):
    trainable = [each for each in block.parameters() if each.requires_grad]
    return torch.autograd.grad(block(rows()).sin().sum(), trainable)


def kept_storages(model, batch, width):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        model(**batch)
    weights = {each.data_ptr() for each in model.parameters()}
    return {each.data_ptr() for each in kept if each.dim() > 1 and each.size(-1) == width} - weights


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "xlm-roberta", "electra"])
def test_each_layer_keeps_one_wide_tensor_and_not_two(family):
    counts = [len(kept_storages(model, batch_of(), width=24)) for model in stock_and_unpadded(family)]
    assert counts == [4, 2]


def test_gradients_under_autocast(blocks):
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(*map(gradients, blocks), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("frozen", [None, 0, 2])
def test_gradients(blocks, frozen):
    if frozen is not None:
        for block in blocks:
            block[frozen].requires_grad_(False)
    torch.testing.assert_close(*map(gradients, blocks))


@pytest.mark.parametrize("change", [lambda output: output[..., 3].zero_(), lambda output: output.data[1, 2].mul_(2)])
def test_a_hook_may_change_the_output_in_place(blocks, change):
    def hook(module, inputs, output):
        change(output)

    for block in blocks:
        block[1].register_forward_hook(hook)
    torch.testing.assert_close(*map(gradients, blocks))


def test_second_derivative(blocks):
    results = []
    for block in blocks:
        weights = list(block.parameters())
        slopes = torch.autograd.grad(block(rows()).sin().sum(), weights, create_graph=True)
        results.append(torch.autograd.grad(sum(each.square().sum() for each in slopes), weights))
    torch.testing.assert_close(*results)


def test_other_activations_are_left_alone():
    assert is_gelu(GELUActivation())
    assert not any(map(is_gelu, [GELUActivation(use_gelu_python=True), torch.nn.GELU("tanh"), torch.nn.ReLU()]))
