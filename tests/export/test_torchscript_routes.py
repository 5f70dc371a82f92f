from functools import partial

import pytest
import torch
from torch import nn

from lightning_finetune import ExportError, export_model, load_torchscript, unpad
from lightning_finetune.torchscript import access
from tests.export import models
from tests.export.models import assert_agrees, other_series, other_tokens, series, tokens

pytestmark = pytest.mark.usefixtures("shared_process")


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "model.pt"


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
        (models.ChecksAndLogs, "trace with dynamic numbers"),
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


def test_check_inputs_can_show_the_other_side_of_a_branch(path):
    model, huge = models.RareBranch(), series(scale=1e7)
    report = export_model(model, path, series(), check_inputs=[huge])
    assert "check_inputs: 1" in report.varied
    assert_agrees(path, model, [huge, *other_series()])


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
