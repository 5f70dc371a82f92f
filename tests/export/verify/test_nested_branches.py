"""A branch on values that the captured call never reaches, because another branch stands before it."""

import pytest
import torch
from torch import nn

from lightning_finetune import ExportError, export_model
from tests.export.models import assert_agrees

pytestmark = pytest.mark.filterwarnings("ignore")


class UnderSize(nn.Module):
    def forward(self, x, **unused):  # TorchScript cannot compile **kwargs.
        if x.size(0) > 40 and x.abs().max() > 1e6:
            return x * 0
        return x + 1


class UnderLength(nn.Module):
    def forward(self, x, **unused):
        if len(x) == 1:  # noqa: SIM102
            if x.abs().max().item() > 1e6:
                return x * 0
        return x + 1


class UnderValue(nn.Module):
    def forward(self, x, **unused):
        if x.abs().max() > 20:  # noqa: SIM102
            if x.abs().max() > 1e6:
                return x * 0
        return x + 1


class SecondCondition(nn.Module):
    def forward(self, x, **unused):
        if x.abs().max() > 20 and x.abs().max() > 1e6:
            return x * 0
        return x + 1


def rows(count):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((kind, "model.pt") for kind in (UnderSize, UnderLength, UnderValue, SecondCondition)),
        (UnderSize, "model.onnx"),
        (UnderSize, "model.pt2"),
    ],
)
def test_a_hidden_branch_that_no_input_takes_is_refused(kind, name, tmp_path):
    with pytest.raises(ExportError, match="> 1e6"):
        export_model(kind(), tmp_path / name, (rows(3),))
    assert not list(tmp_path.iterdir())


class Harmless(nn.Module):
    def forward(self, x, **unused):
        if x.size(0) > 40 and x.abs().max() > 1e6:
            return 1 + x
        return x + 1


@pytest.mark.slow
def test_check_inputs_can_show_that_a_hidden_branch_changes_nothing(tmp_path):
    export_model(Harmless(), tmp_path / "model.pt", (rows(3),), check_inputs=[(rows(50) * 1e7,)])
    assert_agrees(tmp_path / "model.pt", Harmless(), [(rows(60) * 1e7,)])


class Guard(nn.Module):
    def forward(self, x):
        if x.size(0) > 40 and x.abs().max() > 1e6:
            return x * 0
        return x


class AroundGuard(nn.Module):
    def __init__(self):
        super().__init__()
        self.guard = Guard()

    def forward(self, x, **unused):
        return self.guard(x) + 1 if x.size(1) > 0 else x


def test_a_hidden_branch_in_a_compiled_part_is_kept(tmp_path):
    export_model(AroundGuard(), tmp_path / "model.pt", (rows(3),))
    assert_agrees(tmp_path / "model.pt", AroundGuard(), [(rows(60) * 1e7,), (rows(60),)])
