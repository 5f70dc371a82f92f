from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_finetune import ExportError, FineTuneWarning, export_model, load_torchscript, unpad
from lightning_finetune.torchscript import access
from tests.export import models
from tests.export.models import assert_agrees, other_series, other_tokens, series, tokens


def assert_same_parameters(path, model):
    torch.testing.assert_close(dict(access.load(path).named_parameters()), dict(model.named_parameters()))


@pytest.mark.parametrize(
    ("build", "route"),
    [
        (models.Branch, "script"),
        (models.BranchToDict, "script"),
        (models.BranchToDataclass, "script"),
        (models.BranchWithNone, "script"),
        (models.BranchUnderHooks, "script"),
        (models.BranchInFunction, "trace with scripted parts"),
        (models.LoopInChild, "trace with scripted parts"),
        (models.Cubed, "trace"),
        (models.SizeChangedInPlace, "trace"),
        (models.FarLimit, "trace"),
        (models.FilledCache, "trace"),
        (models.BoolScalars, "trace"),
        (models.HardToCopy, "trace"),
        (models.SizesAsNumbers, "trace with dynamic numbers"),
        (models.ChecksAndLogs, "trace"),
        (models.BranchAroundPython, "script with traced parts"),
    ],
)
def test_a_model_of_series_is_right_on_other_inputs(build, route, path):
    model = build()
    report = export_model(model, path, series())
    assert report.route == route
    assert_agrees(path, model, other_series())
    assert_same_parameters(path, model)
    assert [argument.name for argument in access.load(path).forward.schema.arguments] == ["self", "x"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        models.Packed,
        models.PackedFromPython,
        partial(models.PackedFromPython, "numpy"),
        models.Trimmed,
        models.SkipsFullMask,
        models.tiny_bert,
    ],
)
def test_a_model_of_text_is_right_from_one_unpadded_row(build, path):
    model = build()
    export_model(model, path, tokens(4))
    assert_agrees(path, model, other_tokens())
    assert_same_parameters(path, model)


@pytest.mark.parametrize(
    ("build", "line"),
    [
        (models.RareBranch, "if x.max() > 1e6:"),
        (models.RareBranchOnNumber, "if top > 1e6:"),
        (models.BatchOfOneBranch, "if x.size(0) == 1:"),
        (models.ThroughNumpy, "np.sin(x.numpy())"),
    ],
)
def test_a_refusal_names_the_line(build, line, path):
    with pytest.raises(ExportError, match=r"models\.py:\d+: ") as caught:
        export_model(build(), path, series())
    assert line in str(caught.value)
    assert list(path.parent.iterdir()) == []


class CutsAfterPooling(models.Plain):
    def forward(self, x, **extra):
        x = x[:, ::4]
        return self.out(x[:, :100] if x.size(1) > 100 else x).mean(1)


def window_means(x):
    return torch.stack([window.mean(1) for window in torch.split(x, 512, dim=1)], 1)


class WindowsInFunction(models.Plain):
    def forward(self, x, **extra):
        return self.out(window_means(x))


@pytest.mark.slow
@pytest.mark.parametrize("build", [CutsAfterPooling, WindowsInFunction])
def test_a_model_that_changes_course_on_large_inputs_is_right_on_them(build, path):
    model = build()
    export_model(model, path, series())
    assert_agrees(path, model, [series(2, 1100), *other_series()])


class WindowsFromConfig(models.Plain):
    config = SimpleNamespace(window=512)

    def forward(self, x):
        starts = range(0, x.size(1), self.config.window)
        return self.out(torch.stack([x[:, start : start + self.config.window].mean(1) for start in starts], 1))


class Windows(models.Plain):
    def forward(self, x, **extra):
        return self.out(torch.stack([window.mean(1) for window in x.split(512, 1)], 1))


class LongBatches(models.Plain):
    def forward(self, x, **extra):
        return self.out(x[:, ::2] if x.size(0) > 8 and x.size(1) > 64 else x).mean(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "suffix", "line"),
    [
        (WindowsFromConfig, ".pt", "starts = range"),
        (Windows, ".pt", "x.split(512, 1)"),
        (LongBatches, ".pt", "x.size(0) > 8"),
        (LongBatches, ".onnx", "x.size(0) > 8"),
    ],
)
def test_a_file_that_is_wrong_only_on_large_inputs_is_refused(build, suffix, line, path):
    if suffix == ".onnx":
        pytest.importorskip("onnxruntime")
    with pytest.raises(ExportError) as caught:
        export_model(build(), path.with_suffix(suffix), series())
    assert line in str(caught.value)


def test_an_axis_that_is_empty_in_the_example_varies(path):
    class WithPast(models.Plain):
        def forward(self, x, past, **extra):
            return self.out(torch.cat([past, x], 1) if past.size(1) > 0 else x).mean(1)

    model = WithPast()
    export_model(model, path, (*series(), *series(steps=0)))
    assert_agrees(path, model, [(*series(3, 4), *series(3, steps)) for steps in (0, 1, 7)])


def tiny_transformer(kind, **options):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=99, initializer_range=0.5, **sizes, **options)
    return transformers.AutoModelForSequenceClassification.from_config(config)


@pytest.mark.slow
def test_a_limit_in_a_librarys_model_is_crossed(path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    model = tiny_transformer("llama", pad_token_id=0, max_position_embeddings=400, rope_parameters=rope)
    export_model(model, path, tokens(4, 2))
    assert_agrees(path, model, [tokens(3, 9), tokens(600, 450)])


@pytest.mark.slow
def test_a_model_that_short_inputs_switch_for_good_gets_a_file_for_short_inputs(path):
    model = tiny_transformer("big_bird", block_size=32, num_random_blocks=3)
    with pytest.warns(FineTuneWarning, match="(?s)takes only a length .* up to 352.*on length 353"):
        export_model(model, path, tokens(4, 2))
    assert_agrees(path, model, [tokens(1, 40, 3)])
    with pytest.raises(torch.jit.Error, match="takes only sizes from 0 to 352 in dim 1 of input_ids, but got 400"):
        access.load(path)(*tokens(400))


def test_check_inputs_can_show_the_other_side_of_a_branch(path):
    model, huge = models.RareBranch(), series(scale=1e7)
    report = export_model(model, path, series(), check_inputs=[huge])
    assert "check_inputs: 1" in report.varied
    assert_agrees(path, model, [huge, *other_series()])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "example"),
    [(models.NamesDevices, series()), (partial(models.NamesDevices, True), series()), (models.tiny_bert, tokens(4, 2))],
)
def test_a_trace_follows_its_weights_to_another_device(build, example, path):
    export_model(build(), path, example)
    archive = access.load(path)
    assert "Device = prim::Constant" not in str(archive.inlined_graph)
    for part in archive.modules():
        for name, tensor in [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]:
            setattr(part, name, tensor.to("meta"))
    with torch.no_grad():
        assert archive(*(tensor.to("meta") for tensor in example)).is_meta


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA itself")
@pytest.mark.parametrize("build", [models.PackedFromPython, models.Packed, models.tiny_bert])
def test_a_model_on_a_gpu_gives_a_file_for_both_devices(build, path):
    model, inputs = build().cuda(), tokens(3, 7)
    export_model(model, path, tuple(tensor.cuda() for tensor in inputs))
    on_gpu = access.load(path, "cuda")(*(tensor.cuda() for tensor in inputs))
    torch.testing.assert_close(on_gpu, access.load(path)(*inputs), check_device=False, atol=1e-2, rtol=0)
    assert_agrees(path, model.cpu(), [inputs])


def test_an_unpadded_model_exports_as_the_stock_one_and_stays_unpadded(path):
    from lightning_finetune.unpadding import is_unpadded, remove_unpadding

    model = unpad(models.tiny_bert())
    export_model(model, path, tokens(5, 2))
    assert is_unpadded(model)
    assert_agrees(path, remove_unpadding(model), other_tokens())


class UnderNewLayers(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(2, 3)

    def forward(self, input_ids, attention_mask):
        return self.head(self.encoder(input_ids, attention_mask))


class UnderPython(UnderNewLayers):
    def forward(self, input_ids, attention_mask):
        return models.cube(self.head(self.encoder(input_ids, attention_mask)))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda archive: archive, UnderNewLayers, UnderPython])
def test_an_archive_exports_again_after_training(wrap, path):
    export_model(models.tiny_bert(), path, tokens(4))
    model = wrap(load_torchscript(path)).train()
    model(*tokens(3, 5)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    export_model(model, path, tokens(4))
    assert all(part.training for part in model.modules())
    assert_agrees(path, model, other_tokens())
    assert_same_parameters(path, model)
