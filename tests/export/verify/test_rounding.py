import pytest
import torch
from torch import nn

from lightning_finetune.export.failures import RouteError
from lightning_finetune.export.model.calls import Arguments
from lightning_finetune.export.model.copying import ModelCopies
from lightning_finetune.export.model.reference import TOLERANCE, Reference, difference
from lightning_finetune.export.verify.comparison import Comparison, is_rounding


class Cancelling(nn.Module):
    """The sum loses the digits below `offset`'s last, and the factor makes that loss large."""

    def __init__(self, offset):
        super().__init__()
        self.offset = offset

    def forward(self, x):
        return ((x + self.offset) - self.offset) * 1e4, (x > 0).long()


def reference_of(model, *inputs):
    return Reference(ModelCopies(model), Arguments(inputs, {}))


def passes(file, *, offset=1e3, is_ours=True):
    reference = reference_of(Cancelling(offset), x := torch.linspace(-1, 1, 20_001))
    probe = reference.derived("ours", (x,)) if is_ours else reference.example
    assert difference(file(x), probe.expected)[0] > 0.01
    try:
        return verdict(list(file(x)), probe, reference) > 0.01  # The real difference is reported.
    except RouteError:
        return False


def verdict(outputs, probe, reference):
    comparison = Comparison()
    comparison.tolerance, comparison._ask = TOLERANCE, lambda *_: {"outputs": outputs}
    return comparison._compare(probe, reference, [1.0] * len(outputs), 1)


def exact(x):
    return x * 1e4, (x > 0).long()


def test_a_file_may_round_otherwise_than_the_model_on_an_input_of_ours():
    assert passes(exact)


def test_on_the_users_input_it_may_not_by_as_much():
    assert not passes(exact, is_ours=False)


def test_rounding_that_swamps_the_output_excuses_nothing():
    assert not passes(exact, offset=1e7)


@pytest.mark.parametrize(
    "file",
    [
        lambda x: (x * 1e4 + 20, (x > 0).long()),
        lambda x: ((x * 1e4).clamp(max=9e3), (x > 0).long()),
        lambda x: (x * 1e4, (x > 0.5).long()),
        lambda x: (x[1:] * 1e4, (x > 0).long()),
        lambda x: ((x * 1e4).where(x < 1, torch.nan), (x > 0).long()),
    ],
    ids=["shifted", "cut off", "other integers", "other shape", "a NaN"],
)
def test_a_fault_does_not_pass_for_rounding(file):
    assert not passes(file)


class Columns(nn.Module):
    def forward(self, x):
        return torch.stack([x + 1e4, (x + 1e8).sin(), x.tanh()], 1)


@pytest.mark.parametrize("error", [0.002, 0.6])
def test_a_column_that_rounds_badly_excuses_no_other(error):
    reference = reference_of(Columns(), x := torch.linspace(-1, 1, 9))
    probe = reference.derived("ours", (x,))
    with pytest.raises(RouteError, match=f"off by {error}"):
        verdict([probe.expected[0] + torch.tensor([0, 0, error])], probe, reference)


@pytest.mark.parametrize("seed", range(3))
def test_sums_in_another_order_pass_in_every_element_and_a_fault_in_one_does_not(seed):
    torch.manual_seed(seed)
    reference = reference_of(model := nn.Linear(256, 64, bias=False), x := torch.randn(200, 256) * 1e4)
    probe = reference.derived("ours", (x,))
    output = x.flip(1) @ model.weight.detach().flip(1).T
    assert difference([output], probe.expected)[0] > TOLERANCE
    assert is_rounding([output], probe, reference, [1.0], TOLERANCE)
    output.view(-1)[output.abs().argmin()] += 1
    assert not is_rounding([output], probe, reference, [1.0], TOLERANCE)
