import copy
import platform

import pytest
import torch

from lightning_finetune.unpadding import linear
from tests.unpadding.tiny import FAMILIES, MASKS, assert_same, batch_of, stock_and_unpadded

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is chosen on x86 processors only")


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """Sends every product to oneDNN, whatever its size and the processor, and counts them."""
    assert linear.onednn_linear_works()
    calls, real = [], linear.onednn_linear
    monkeypatch.setattr(linear, "_FEWEST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(linear, "onednn_is_faster_than_blas", lambda: True)
    monkeypatch.setattr(linear, "onednn_linear", lambda *tensors: calls.append(1) or real(*tensors))
    return calls


def stock_and_fast(*sizes, bias=True):
    torch.manual_seed(0)
    stock = torch.nn.Linear(*sizes, bias=bias)
    fast = copy.deepcopy(stock)
    linear.OneDnnLinear.install(fast)
    return stock, fast


@pytest.mark.parametrize("sizes", [(5, 9), (9, 5), (1, 1), (70, 1), (1, 70), (96, 130)])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("rows", [1, 67])
def test_output_and_gradients(sizes, bias, rows, products):
    layers = stock_and_fast(*sizes, bias=bias)
    strided = torch.randn(2, sizes[0], rows).mT.requires_grad_()
    results = []
    for layer in layers:
        output = layer(strided)
        results.append([output, *torch.autograd.grad(output.sin().sum(), [strided, *layer.parameters()])])
    torch.testing.assert_close(results[1], results[0], atol=1e-4, rtol=1e-4)
    assert len(products) == 3


def test_a_frozen_layer_computes_no_gradient_of_its_own(products):
    stock, fast = stock_and_fast(5, 9)
    rows = torch.randn(3, 5, requires_grad=True)
    gradients = [torch.autograd.grad(layer(rows).relu_().sum(), rows) for layer in (fast.requires_grad_(False), stock)]
    torch.testing.assert_close(*gradients)
    assert len(products) == 2


@pytest.mark.parametrize("shape", [(6, 5), (1, 6, 5), (2, 1, 3, 5)])
def test_the_output_can_be_changed_in_place(shape):
    rows = torch.linspace(-1, 1, 30).view(shape)
    gradients = [torch.autograd.grad(layer(rows).relu_().sum(), layer.weight) for layer in stock_and_fast(5, 9)]
    torch.testing.assert_close(*gradients)


def test_torch_func_is_left_to_torch(products):
    torch.testing.assert_close(*(torch.func.jacrev(layer)(torch.ones(3, 5)) for layer in stock_and_fast(5, 9)))
    assert not products


def test_second_derivative():
    results = []
    for layer in stock_and_fast(5, 9):
        rows = torch.linspace(-1, 1, 15).view(3, 5).requires_grad_()
        (slope,) = torch.autograd.grad(layer(rows).tanh().sum(), rows, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), list(layer.parameters())))
    torch.testing.assert_close(*results)


@pytest.mark.skipif(not linear.bf16_is_faster_on_cpu(), reason="this processor has no bf16")
@pytest.mark.parametrize("bias", [True, False])
def test_autocast_to_bf16(bias, products):
    rows, results = torch.randn(2, 7, 5, requires_grad=True), []
    for layer in stock_and_fast(5, 9, bias=bias):
        with torch.autocast("cpu", torch.bfloat16):
            output = layer(rows)
        results.append([output, *torch.autograd.grad(output.sin().sum(), [rows, *layer.parameters()])])
    torch.testing.assert_close(results[1], results[0], atol=0.03, rtol=0.02)
    assert len(products) == 1


def test_other_dtypes_are_left_to_torch(products, monkeypatch):
    monkeypatch.setattr(linear, "bf16_is_faster_on_cpu", lambda: False)
    _, fast = stock_and_fast(5, 9)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert fast(torch.ones(3, 5)).dtype == dtype
    assert fast.double()(torch.ones(3, 5).double()).dtype == torch.float64
    assert not products


def test_a_torch_without_the_operator_is_noticed(monkeypatch):
    monkeypatch.setattr(linear, "onednn_linear", lambda *tensors: torch.ops.mkldnn.no_such_operator(*tensors))
    assert not linear.onednn_linear_works.__wrapped__()


@pytest.mark.parametrize("family", FAMILIES)
def test_whole_model(family, products):
    stock, unpadded = stock_and_unpadded(family)
    products.clear()
    assert_same(unpadded, stock, batch_of(MASKS["holes"]))
    assert products
