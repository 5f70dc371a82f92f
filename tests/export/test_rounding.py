import pytest
import torch
from torch import nn

from lightning_finetune.export.calls import Call
from lightning_finetune.export.copies import Copies
from lightning_finetune.export.reference import Reference, difference
from lightning_finetune.export.signature import Signature
from lightning_finetune.export.verification import _is_rounding


class Cancelling(nn.Module):
    """The sum loses the digits below `offset`'s last, and the factor makes that loss large."""

    def __init__(self, offset):
        super().__init__()
        self.offset = offset

    def forward(self, x):
        return ((x + self.offset) - self.offset) * 1e4, (x > 0).long()


def passes(file, *, offset=1e3, is_ours=True):
    model, inputs = Cancelling(offset), (torch.linspace(-1, 1, 20_001),)
    reference = Reference(Copies(model, {}), Signature.of(model, Call(inputs, {})), inputs)
    probe = reference.derived("ours", inputs) if is_ours else reference.example
    outputs = list(file(*inputs))
    gap, _ = difference(outputs, probe.expected)
    assert gap > 0.01
    return _is_rounding(gap, outputs, probe, reference, [])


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
