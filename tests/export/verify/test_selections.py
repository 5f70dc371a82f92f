"""Sizes that follow values, and outputs that say nothing."""

import pytest
import torch
from torch import nn

from lightning_finetune import ExportError, FineTuneWarning, export_model
from tests.export.models import assert_agrees

RARE = 1e5


class ByCount(nn.Module):
    def forward(self, x, **extra):
        kept = x[x > RARE]
        if kept.numel() == 0:
            return x.sum(1)
        return x.sum(1) - kept.mean()


class ByLength(nn.Module):
    def forward(self, x, **extra):
        rows = torch.where(x.amax(1) > RARE)[0]
        if len(rows) > 0:
            return x.sum(1) * 0
        return x.sum(1)


class ByShape(nn.Module):
    def forward(self, x, **extra):
        found = (x > RARE).nonzero().float().sqrt()
        if found.shape[0]:
            return x.sum(1) + found.sum()
        return x.sum(1)


@pytest.mark.parametrize(
    ("build", "suffix", "line"),
    [
        (ByCount, ".pt", "if kept.numel() == 0:"),
        (ByLength, ".pt", "if len(rows) > 0:"),
        (ByShape, ".pt", "if found.shape[0]:"),
        pytest.param(ByCount, ".onnx", "if kept.numel() == 0:", marks=pytest.mark.slow),
        pytest.param(ByCount, ".pt2", "if kept.numel() == 0:", marks=pytest.mark.slow),
    ],
)
def test_a_branch_on_how_many_were_selected_is_refused(build, suffix, line, path):
    with pytest.raises(ExportError) as caught:
        export_model(build(), path.with_suffix(suffix), torch.randn(3, 4))
    assert line in str(caught.value)
    assert not list(path.parent.iterdir())


class Compiles(nn.Module):
    def forward(self, x):
        kept = x[x > 1e5]
        return x.sum(1) if kept.numel() == 0 else x.sum(1) - kept.mean()


def test_the_compiler_keeps_both_sides(path):
    export_model(Compiles(), path, torch.randn(3, 4))
    assert_agrees(path, Compiles(), [(torch.randn(5, 4),), (torch.rand(5, 4) * 10 * RARE,)])


class NothingFound(nn.Module):
    def forward(self, x):
        return x[x > 1e5]


def test_outputs_that_are_always_empty_are_said_to_prove_little(path):
    with pytest.warns(FineTuneWarning, match=r"output 0 empty\), so comparing model.pt with it proves little"):
        report = export_model(NothingFound(), path, torch.randn(3, 4))
    assert "output 0: empty on every input" in report.not_varied


class HidesAConstant(nn.Module):
    def forward(self, x, **extra):
        return x[x > RARE] / int(x.size(1))


@pytest.mark.slow
def test_an_empty_output_does_not_vouch_for_a_size_that_is_baked_in(path):
    with pytest.warns(FineTuneWarning, match="proves little"):
        export_model(HidesAConstant(), path, torch.randn(3, 4))
    assert_agrees(path, HidesAConstant(), [(torch.rand(2, 9) * 10 * RARE,)])
