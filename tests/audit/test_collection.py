from contextlib import nullcontext

import pytest
import torch

from lightning_finetune import FineTuneWarning, GradientError, collect_gradients
from tests.training import MOMENTUM, Through, assert_same, by_hand, examples, linear, loss_of, network, with_nan


def test_a_whole_loop_in_one_block_skips_a_nan_step():
    model = network(lambda: Through(lambda self, x: x.tanh(), unused=linear()))
    optimizer = MOMENTUM(model.parameters())
    with pytest.warns(FineTuneWarning, match="NaN"), collect_gradients(model) as collector:
        for batch in with_nan(examples(), 0) * 2:
            collector.backward(loss_of(model, batch))
            if collector.finite:
                optimizer.step()
            collector.zero()
        assert collector.gradients() == {}
    reference = network(lambda: Through(lambda self, x: x.tanh(), unused=linear()))
    assert_same(model, by_hand(reference, examples()[1:]), 0)


@pytest.mark.parametrize("outer", [nullcontext, torch.no_grad, torch.inference_mode])
def test_backward_sums_and_accumulates_in_any_grad_mode(outer):
    model, features = network(), examples()[0][0]
    expected = torch.autograd.grad(2 * model(features).sum(), list(model.parameters()))
    with outer(), collect_gradients(model) as collector:
        for _ in range(2):
            collector.backward(model(features))
    assert list(collector.gradients()) == [name for name, _ in model.named_parameters()]
    torch.testing.assert_close(tuple(collector.gradients().values()), expected)


def test_the_grad_mode_comes_back_after_an_error_and_after_a_refused_nesting():
    model = network()
    with torch.no_grad():
        with pytest.raises(KeyError), collect_gradients(model):
            raise KeyError
        assert not torch.is_grad_enabled()
    with collect_gradients(model), torch.no_grad():
        with pytest.raises(GradientError, match="already collecting"), collect_gradients(model.head):
            pass
        assert not torch.is_grad_enabled()
    assert torch.is_grad_enabled()


def test_a_cut_is_named():
    model = network(lambda: Through(lambda self, x: x.detach()))
    with pytest.raises(GradientError, match=r"(?s)'body.*'middle' .*`detach`"), collect_gradients(model) as collector:
        collector.backward(loss_of(model, examples()[0]))
