from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_finetune import ExportError, export_model, load_torchscript
from lightning_finetune.export.routes.padded_rnns import packing_replaced
from lightning_finetune.introspect.sites import Line, line_to_show
from lightning_finetune.models.deepfm import DeepFM
from tests.export import models
from tests.export.models import assert_agrees, other_series, other_tokens, series, tokens


@pytest.fixture(params=["onnx", "pt2"])
def path(request, tmp_path):
    return tmp_path / f"model.{request.param}"


@pytest.mark.slow
@pytest.mark.parametrize("build", [models.tiny_bert, models.Packed])
def test_batch_and_length_stay_open(build, path):
    model = build()
    export_model(model, path, tokens(4))
    assert_agrees(path, model, other_tokens())
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
def test_sizes_that_became_numbers_stay_open(path):
    model = models.SizesAsNumbers()
    assert export_model(model, path, series()).route != "torch.export"
    assert_agrees(path, model, other_series())


class KeepsTheEnd(models.Plain):
    def forward(self, x):
        return self.out(x[:, -1000:]).mean(1)


def test_a_pt2_file_that_would_fail_beyond_a_slice_is_refused(tmp_path):
    with pytest.raises(ExportError, match="fails on length 1000"):
        export_model(KeepsTheEnd(), tmp_path / "model.pt2", series())


@pytest.mark.slow
def test_a_slice_cuts_longer_inputs_in_onnx(tmp_path):
    model, path = KeepsTheEnd(), tmp_path / "model.onnx"
    export_model(model, path, series())
    assert_agrees(path, model, [series(2, 1000), series(2, 1500), *other_series()])


def test_a_table_with_no_dense_columns(path):
    model = DeepFM([3, 9], 0, 4, [5], 0.5)
    export_model(model, path, (torch.tensor([[2, 8]]), torch.zeros(1, 0)))
    assert_agrees(path, model, [(torch.randint(3, (6, 2)), torch.zeros(6, 0))])


def test_a_branch_on_values_is_refused_with_its_line(path):
    with pytest.raises(ExportError, match=r"if x\.abs\(\)\.sum\(\) > 200"):
        export_model(models.Branch(), path, series())
    assert not path.exists()


@pytest.mark.slow
def test_an_operator_that_onnx_lacks_prints_nothing_beside_the_error(tmp_path, capfd):
    class Lacking(nn.Module):
        def forward(self, x):
            return torch.special.zeta(x.abs() + 2, 1.0)

    with pytest.raises(ExportError, match="zeta"):
        export_model(Lacking(), tmp_path / "model.onnx", torch.ones(2), dynamic_axes={})
    assert tuple(capfd.readouterr()) == ("", "")


def test_onnx_names_its_inputs_and_axes(tmp_path):
    import onnxruntime

    export_model(models.MaskedSum(), tmp_path / "model.onnx", tokens(4))
    inputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_inputs()
    assert {slot.name: slot.shape for slot in inputs} == {
        "input_ids": ["batch", "length"],
        "attention_mask": ["batch", "length"],
    }


@pytest.mark.slow
def test_an_archive_exports_to_onnx_but_not_to_pt2(tmp_path):
    model = models.tiny_bert()
    export_model(model, tmp_path / "model.pt", tokens(4))
    archive = load_torchscript(tmp_path / "model.pt")
    export_model(archive, tmp_path / "model.onnx", tokens(4))
    assert_agrees(tmp_path / "model.onnx", model, other_tokens())
    with pytest.raises(ExportError, match="cannot take TorchScript"):
        export_model(archive, tmp_path / "model.pt2", tokens(4))


def test_pt2_keeps_parameter_names_and_takes_a_bag_of_one_row(tmp_path):
    model = nn.Sequential(nn.EmbeddingBag(models.WORDS, 3))
    export_model(model, tmp_path / "model.pt2", tokens(4, 4)[:1])
    assert_agrees(tmp_path / "model.pt2", model, [tokens(2)[:1]])
    assert list(torch.export.load(tmp_path / "model.pt2").state_dict) == ["0.weight"]


class WithStart(models.Packed):
    def forward(self, input_ids, attention_mask, start):
        rnn = torch.nn.utils.rnn
        packed = rnn.pack_padded_sequence(self.words(input_ids), attention_mask.sum(1), True, enforce_sorted=False)
        outputs, state = self.recurrent(packed, start)
        return rnn.pad_packed_sequence(outputs, padding_value=-1.0, total_length=12), state


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=["function_scoped_fixture"])
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.sampled_from([nn.LSTM, nn.GRU]), st.integers(1, 2))
def test_padded_rows_compute_what_packing_does(lengths, kind, layers):
    model, state = WithStart(kind, layers), partial(torch.randn, 2 * layers, len(lengths), 3)
    inputs = (*tokens(*lengths, width=10), (state(), state()) if kind is nn.LSTM else state())
    expected = model(*inputs)
    with packing_replaced(model):
        torch.testing.assert_close(model(*inputs), expected)


def test_a_refusal_shows_a_line_with_source_before_a_generated_one():
    generated, installed = Line("<string>", 1), Line("/lib/site-packages/detector/boxes.py", 40)
    assert line_to_show([generated, installed]) == installed
    assert line_to_show([generated]) == generated


@pytest.mark.parametrize(("lowest", "is_idle"), [("-1e38", True), ("-inf", False)])
def test_the_guard_against_nan_stays_where_the_mask_is_infinite(lowest, is_idle):
    import onnx_ir as ir

    from lightning_finetune.export.routes.onnx_edits import shorten_attention

    model = ir.from_onnx_text(f"""
        <ir_version: 10, opset_import: ["" : 18]>
        attention (float[2, 2] x, bool[2] real) => (float[2, 2] y) <float zero = {{0}}, float lowest = {{{lowest}}}> {{
            scores = MatMul(x, x)
            mask = Where(real, zero, lowest)
            masked = Add(scores, mask)
            weights = Softmax(masked)
            is_nan = IsNaN(weights)
            guarded = Where(is_nan, zero, weights)
            y = MatMul(guarded, x)
        }}""")
    assert shorten_attention(model.graph) == is_idle
    assert model.graph[-1].inputs[0].name == ("weights" if is_idle else "guarded")
