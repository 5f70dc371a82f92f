import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from lightning_finetune.export.model.calls import Arguments
from lightning_finetune.export.model.copying import ModelCopies
from lightning_finetune.export.model.reference import Reference, difference
from lightning_finetune.export.probes.inputs import InputMaker, Padding
from lightning_finetune.export.probes.probe_set import Probes
from lightning_finetune.export.probes.sizes import BUDGET
from lightning_finetune.export.tracing.reads import Limit
from lightning_finetune.models.deepfm import DeepFM
from tests.export import models
from tests.export.models import tokens


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def probes_of(model, *example):
    return Probes(Reference(ModelCopies(model), Arguments(example, {})), (), None, BUDGET)


@pytest.mark.parametrize(
    ("model", "example", "axes"),
    [
        (models.MaskedSum(), tokens(1), [[(0, 0), (1, 0)], [(0, 1), (1, 1)]]),
        (DeepFM([3, 9], 2, 4, [5], 0.0), (torch.tensor([[2, 8], [0, 1]]), torch.randn(2, 2)), [[(0, 0), (1, 0)]]),
        (nn.Conv2d(3, 1, 3), (torch.randn(3, 3, 3, 3),), [[(0, 0)], [(0, 2)], [(0, 3)]]),
        (nn.EmbeddingBag(9, 2), (torch.arange(9), torch.tensor([0, 4])), [[(0, 0)], [(1, 0)]]),
        (
            Calling(lambda first, second: first.mean(1) + second.mean(1)),
            (torch.randn(2, 5), torch.randn(2, 5)),
            [[(0, 0), (1, 0)], [(0, 1)], [(1, 1)]],
        ),
        (
            Calling(lambda steps, lengths: pack_padded_sequence(steps, lengths).data.sum() + steps.sum(0) * lengths),
            (torch.randn(6, 2), torch.tensor([6, 3])),
            [[(0, 0)], [(0, 1), (1, 0)]],
        ),
    ],
)
def test_the_axes_are_those_that_the_model_lets_vary(model, example, axes):
    assert sorted(list(axis.dimensions) for axis in probes_of(model, *example).axes) == axes


def test_a_models_own_limits_are_reported_and_kept():
    ids, mask = tokens(20, 3)
    probes = probes_of(models.tiny_bert(), ids.clamp(max=models.WORDS - 2), mask)  # Leaves room for "plus one".
    assert max(probe.inputs[0].size(1) for probe in probes.all) == 20
    assert "values of input_ids: doubled (the model rejects this)" in probes.not_varied


def test_padding_varies_beside_token_types_that_must_stay_zero():
    table, (ids, mask) = nn.Embedding(1, 2), tokens(4)
    probes = probes_of(Calling(lambda ids, mask, types: table(types) * mask[..., None]), ids, mask, mask * 0)
    assert not probes.typical.inputs[1].all()


def test_a_limit_out_of_reach_is_reported():
    probes = probes_of(models.Plain(), *models.series())
    probes.cross([Limit(500), Limit(10**7)])
    assert {500, 501} < {probe.inputs[0].size(1) for probe in probes.all}
    assert any("sizes above 10000000" in line for line in probes.not_varied)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(1, 6), st.integers(1, 9), st.sampled_from(Padding), st.booleans())
def test_ids_masks_and_lengths_agree(rows, width, padding, cautious):
    ids, mask = tokens(5, 2)
    inputs = InputMaker((ids.masked_fill(mask == 0, 99), mask, mask == 0, mask.sum(1)), "abcd")
    sizes = {(position, 0): rows for position in range(4)} | {(position, 1): width for position in range(3)}
    new_ids, new_mask, is_padding, lengths = inputs.make(sizes, padding, cautious=cautious)
    assert new_ids.shape == (rows, width)
    assert torch.equal(new_ids == 99, is_padding)
    assert torch.equal(new_mask == 0, is_padding)
    assert torch.equal(new_mask.sum(1), lengths)
    assert lengths.min() >= 1


@pytest.mark.parametrize(
    ("actual", "expected", "gap"),
    [
        ([1.0, -torch.inf, torch.nan], [1.5, -torch.inf, torch.nan], 0.5),
        ([torch.nan], [0.0], torch.inf),
        ([0.0], [torch.inf], torch.inf),
        ([1001.0, 0.0], [1000.0, 0.0], 0.01),
        ([-1e9, 1.0], [-1e9, 0.0], 1.0),
        ([10**6 + 1], [10**6], 1.0),
        ([1], [1.0], torch.inf),
        ([1.0], [1.0, 1.0], torch.inf),
    ],
)
def test_difference(actual, expected, gap):
    assert difference([torch.tensor(actual)], [torch.tensor(expected)])[0] == pytest.approx(gap)
