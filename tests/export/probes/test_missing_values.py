import pytest
import torch
from torch import nn

from lightning_finetune import ExportError, export_model
from lightning_finetune.export.probes.probe_set import looked_for
from lightning_finetune.export.routes import onnx_edits
from tests.export.models import assert_agrees, keep_only_route
from tests.export.probes.test_probe_set import Calling
from tests.export.verify.test_rounding import reference_of

ALL = ["NaN", "infinity", "minus infinity"]


@pytest.mark.parametrize(
    ("function", "kinds"),
    [
        (lambda x: x.nan_to_num(), ["NaN"]),
        (lambda x: x.nan_to_num_(posinf=1.0), ["NaN", "infinity"]),
        (lambda x: x.nanmean(1), ["NaN"]),
        (lambda x: x.where(x == x, 0), ["NaN"]),
        (lambda x: x.where(x.isfinite(), 0), ALL),
        (lambda x: x.masked_fill(x.isinf(), 0), ALL[1:]),
        (lambda x: (x > 0).float().softmax(1).argmax(1), []),
    ],
)
def test_a_model_is_tried_on_what_it_looks_for(function, kinds):
    reference = reference_of(Calling(function), torch.randn(2, 3))
    assert looked_for(reference, reference.example) == kinds


class FillsOneColumn(nn.Module):
    def forward(self, x):
        pooled = nn.functional.max_pool1d(x[:, :1], 2).flatten(1)
        filled = torch.cat([pooled, x[:, :1].amin(2), x[:, :1].max(2).values], 1).nan_to_num(7.0)
        return filled + x[:, 1, :1]


@pytest.mark.slow
def test_onnx_keeps_the_nan_that_the_model_looks_for_behind_a_maximum(tmp_path):
    model, x = FillsOneColumn(), torch.randn(20, 2, 6)
    report = export_model(model, tmp_path / "model.onnx", x[:2], dynamic_axes={"x": [0]})
    assert "with NaN once in each row" in " ".join(report.varied)
    x[:, 0][torch.rand(20, 6) < 0.2] = torch.nan
    assert_agrees(tmp_path / "model.onnx", model, [(x,)])


@pytest.mark.slow
def test_a_file_that_treats_a_nan_otherwise_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_edits, "keep_nans", lambda graph: None)
    keep_only_route(monkeypatch, ".onnx", "torch.export")
    with pytest.raises(ExportError, match=r"(?s)off by .* values of x with NaN.*Fill them in at the start"):
        export_model(FillsOneColumn(), tmp_path / "model.onnx", torch.randn(2, 2, 6), dynamic_axes={"x": [0]})
