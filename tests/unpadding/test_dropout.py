import math

import pytest
import torch

from lightning_finetune.unpadding.attention_cpu import attend_row_by_row
from lightning_finetune.unpadding.dropout import CheapDropout, draw_seed, dropped_by
from tests.unpadding.tiny import batch_of, outputs_and_gradients, packing_of, stock_and_unpadded, without_dropout


def assert_rate(events, rate):
    """To within five standard deviations."""
    assert abs(events.double().mean() - rate) <= 5 * math.sqrt(rate * (1 - rate) / events.numel())


def dropped_among(count, rate):
    return torch.zeros(count, dtype=torch.bool).index_fill_(0, *dropped_by(draw_seed(), [count], rate), 1)


def cheap_dropout(rate):
    dropout = torch.nn.Dropout(rate)
    CheapDropout.install(dropout)
    return dropout


@pytest.mark.parametrize("rate", [1e-5, 0.008, 0.1, 0.5, 0.9, 0.999])
def test_elements_are_dropped_at_the_rate(rate):
    dropped = dropped_among(2_000_000, rate)
    for part in (*dropped.view(-1, 4).T, *dropped.view(4, -1)):
        assert_rate(part, rate)


def test_the_first_and_the_last_element_have_the_rate_too():
    for position in torch.stack([dropped_among(5, 0.3) for _ in range(4000)]).T:
        assert_rate(position, 0.3)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_decisions_are_independent(rate):
    dropped, next_draw = (dropped_among(1_000_000, rate) for _ in range(2))
    assert_rate(dropped & next_draw, rate**2)
    for lag in (1, 2, 3, 4, 8, 384, 1248):
        assert_rate(dropped[lag:] & dropped[:-lag], rate**2)
    patterns = (dropped.view(-1, 4) * torch.tensor([1, 2, 4, 8])).sum(1)
    for pattern in range(16):
        assert_rate(patterns == pattern, rate ** pattern.bit_count() * (1 - rate) ** (4 - pattern.bit_count()))


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (3, 7)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gradient_has_the_mask_and_scale_of_the_output(shape, dtype):
    ones = torch.ones(shape, dtype=dtype, requires_grad=True)
    output = cheap_dropout(0.5)(ones)
    output.sum().backward()
    assert (output.shape, output.dtype) == (shape, dtype)
    assert set(output.flatten().tolist()) <= {0, 2}
    assert ones.grad.equal(output)


def test_the_backward_pass_draws_nothing_again(monkeypatch):
    loss = stock_and_unpadded()[1].train()(**batch_of()).logits.sum()
    monkeypatch.setattr("numpy.random.SFC64", lambda seed: pytest.fail("It drew again."))
    loss.backward()


def test_a_seed_that_is_written_over_drops_other_elements():
    seed = draw_seed()
    (first,) = dropped_by(seed, [1000], 0.5)
    assert not first.equal(*dropped_by(seed.copy_(draw_seed()), [1000], 0.5))


def test_the_rate_and_mode_are_read_at_each_call():
    dropout, ones = cheap_dropout(0.1), torch.ones(200_000)
    for dropout.p in (0.0, 0.3, 1.0):
        assert_rate(dropout(ones) == 0, dropout.p)
    assert dropout.eval()(ones).equal(ones)


def test_the_seed_alone_decides_a_step():
    _, model = stock_and_unpadded()

    def step(seed):
        torch.manual_seed(seed)
        return outputs_and_gradients(model.train(), batch_of())

    first, other, again = step(1), step(2), step(1)
    torch.testing.assert_close(again, first, atol=0, rtol=0)
    assert not other["logits"].equal(first["logits"])


def test_attention_drops_weights_at_the_rate_and_keeps_their_mean():
    packing = packing_of(["1" * 64] * 4)
    # Equal scores and one-hot values make the output the attention weights.
    values = torch.eye(64).repeat(4, 1)[:, None].expand(-1, 8, -1)
    weights = attend_row_by_row(values * 0, values, values, packing, 1.0, 0.25, None)
    assert weights.unique().tolist() == pytest.approx([0, 1 / 64 / 0.75])
    dropped = weights == 0
    assert_rate(dropped, 0.25)
    assert_rate(dropped[:128] & dropped[128:], 0.25**2)
    assert_rate(dropped[:, :4] & dropped[:, 4:], 0.25**2)


@pytest.mark.parametrize("reach", [None, 1])
def test_attention_with_dropout_has_the_numerical_gradient(reach):
    packing = packing_of(["11110", "00111", "00000"])
    inputs = [torch.randn(len(packing.places), 2, 2, dtype=torch.float64, requires_grad=True) for _ in range(3)]

    def attend(*inputs):
        torch.default_generator.manual_seed(1)
        return attend_row_by_row(*inputs, packing, 0.7, 0.3, reach)

    assert torch.autograd.gradcheck(attend, inputs)


def test_a_model_spreads_under_dropout_as_the_stock_one_does():
    batch = {name: each[3:].expand(1500, -1) for name, each in batch_of().items()}
    models = [without_dropout(model) for model in stock_and_unpadded(num_hidden_layers=1)]
    for model in models:
        model.bert.encoder.layer[0].attention.self.dropout.p = 0.4
        model.bert.encoder.layer[0].output.dropout.p = 0.2
    with torch.no_grad():
        expected, actual = (model(**batch).logits for model in models)
    torch.testing.assert_close(actual.std(0), expected.std(0), atol=0, rtol=0.1)
    assert ((actual.mean(0) - expected.mean(0)).abs() < 5 * expected.std(0) * math.sqrt(2 / 1500)).all()
