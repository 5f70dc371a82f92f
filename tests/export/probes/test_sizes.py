"""Long axes, models that are right at one size only, and `dynamic_axes`."""

import warnings

import pytest
import torch
from torch import nn

from lightning_finetune import ExportError, FineTuneWarning, export_model
from lightning_finetune.export.model import reference
from tests.export import models
from tests.export.models import assert_agrees, load, series
from tests.export.probes.test_probe_set import probes_of

ONNX = pytest.param(".onnx", marks=pytest.mark.slow)
PT2 = pytest.param(".pt2", marks=pytest.mark.slow)


class Speech(nn.Module):
    """A few samples more or less give the same number of frames."""

    def __init__(self):
        super().__init__()
        self.frames = nn.Conv1d(1, 2, 400, stride=320)

    def forward(self, samples, **extra):
        hidden = self.frames(samples[:, None]).relu()
        return hidden.sum(2) / int(hidden.size(2))


@pytest.mark.parametrize("suffix", [".pt", ONNX, PT2])
def test_a_count_of_frames_is_not_baked_in(suffix, path):
    model, path = Speech(), path.with_suffix(suffix)
    export_model(model, path, torch.randn(1, 16000))
    assert_agrees(path, model, [(torch.randn(2, 48000),), (torch.randn(1, 7000),)])


@pytest.mark.parametrize("length", [700, 16000, 400_000])
def test_an_axis_of_any_size_is_halved_and_doubled(length):
    probes = probes_of(nn.AvgPool1d(320), torch.randn(1, length))
    sizes = [probe.inputs[0].size(1) for probe in probes.all]
    assert min(sizes) <= length // 2 + 1
    assert max(sizes) >= 2 * length


def test_the_probes_do_not_depend_on_the_clock(monkeypatch):
    def shapes():
        probes = probes_of(Speech(), torch.ones(1, 16000))
        probes.sizes.stretch()
        return [probe.inputs[0].shape for probe in probes.all]

    usual, minutes = shapes(), iter(range(0, 10**9, 60))
    monkeypatch.setattr(reference, "time", type("Slow", (), {"perf_counter": lambda: next(minutes)}))
    assert shapes() == usual


class ShrinksItsWindow(nn.Module):
    """As Swin does, for good, when an image is smaller than the window."""

    def __init__(self):
        super().__init__()
        self.window = 8

    def forward(self, x, **extra):
        self.window = min(self.window, int(x.size(2)), int(x.size(3)))
        return nn.functional.avg_pool2d(x, self.window).square().mean((2, 3))


@pytest.mark.slow
def test_a_model_that_a_small_input_changes_is_compared_as_it_was(path):
    model = ShrinksItsWindow()
    with pytest.warns(FineTuneWarning, match="takes only"):
        export_model(model, path, torch.randn(1, 3, 32, 32))
    assert model.window == 8
    assert_agrees(path, model, [(torch.randn(4, 3, 32, 32),)])
    with pytest.raises(torch.jit.Error, match="takes only"):
        load(path)(torch.randn(1, 3, 4, 4))


@pytest.mark.slow
def test_adaptive_pooling_gives_an_onnx_file_for_one_image_size(tmp_path):
    model, path = nn.Sequential(nn.Conv2d(3, 2, 8, stride=8), nn.AdaptiveAvgPool2d(7)), tmp_path / "model.onnx"
    with pytest.warns(
        FineTuneWarning, match="takes only the example's size, 112 in input dim 2 and 112 in input dim 3"
    ):
        export_model(model, path, torch.randn(1, 3, 112, 112))
    assert_agrees(path, model, [(torch.randn(5, 3, 112, 112),)])
    with pytest.raises(Exception, match="invalid dimensions"):
        load(path)(torch.randn(1, 3, 224, 224))


class LoopsOverSteps(models.Plain):
    def forward(self, x, **extra):
        return sum(self.out(x[:, step]).tanh() for step in range(x.size(1)))


@pytest.mark.parametrize("suffix", [".pt", ONNX, PT2])
def test_dynamic_axes_gives_a_file_that_rejects_other_lengths(suffix, path):
    model, path = LoopsOverSteps(), path.with_suffix(suffix)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FineTuneWarning)
        report = export_model(model, path, series(), dynamic_axes={"x": [0]})
    assert "x dim 1: the file takes no size but 5" in report.not_varied
    assert_agrees(path, model, [series(1), series(9)])
    with pytest.raises(Exception, match=r"takes only size 5|invalid dimensions|5"):
        load(path)(*series(2, 6))


def test_a_refusal_for_a_length_offers_dynamic_axes(path):
    with pytest.raises(ExportError, match=r"(?s)range\(x.size\(1\)\).*pass dynamic_axes=\{'x': \[0\]\}"):
        export_model(LoopsOverSteps(), path, series())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic_axes": [0]}, "must map the names of inputs"),
        ({"dynamic_axes": {"x": "batch"}}, "must list the numbers of axes"),
        ({"dynamic_axes": {"images": [0]}}, "names 'images', but the file's inputs are x"),
        ({"dynamic_axes": {"x": [3]}}, r"the axis 3, but its example has the shape \[2, 5, 4\]"),
        ({"dynamic_axes": {"x": [0]}, "check_inputs": [series(2, 6)]}, "dim 1 of x, which dynamic_axes leaves out"),
    ],
)
def test_bad_dynamic_axes_are_named(options, message, path):
    with pytest.raises(ExportError, match=message):
        export_model(models.Plain(), path, series(), **options)


class OnePerRow(models.Plain):
    def forward(self, x):
        return [{"scores": self.out(row)} for row in x]


def test_outputs_that_follow_the_batch_are_named_with_the_users_line(path):
    with pytest.raises(ExportError, match="the number of its outputs follows the batch") as caught:
        export_model(OnePerRow(), path, series())
    assert 'return [{"scores": self.out(row)} for row in x]' in str(caught.value)
    assert "lightning_finetune/" not in str(caught.value)


def test_the_width_of_a_packed_lstms_input_is_no_axis(tmp_path):
    class Packs(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(2, 4, batch_first=True)

        def forward(self, x, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            return self.lstm(packed)[1][0][-1]

    report = export_model(Packs(), tmp_path / "model.pt", (torch.randn(3, 6, 2), torch.tensor([6, 6, 6])))
    assert "x dim 2: the model took no size but 2" in report.not_varied
