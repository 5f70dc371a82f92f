import copy
import inspect
import io
import pickle
import zipfile

import pytest
import torch
from torch import nn

from lightning_finetune import load_torchscript
from lightning_finetune.torchscript import access
from lightning_finetune.torchscript.archive_modes import set_dropout
from tests.torchscript.archives import (
    MODELS,
    WAYS,
    Convolutional,
    NewHead,
    Recurrent,
    Shared,
    assert_same_state,
    batches,
    features,
    save,
    seeded,
    train,
)

pytestmark = pytest.mark.filterwarnings("error", "ignore::torch.jit.TracerWarning")


@pytest.fixture(params=[(make, way) for make in MODELS for way in WAYS], ids=lambda p: f"{p[0].__name__}-{p[1]}")
def pair(request, tmp_path):
    """An archive, and the Python model that it was made from."""
    make, way = request.param
    twin = seeded(make)
    return load_torchscript(save(twin, way, tmp_path / "model.pt")), twin


def test_trains_bit_for_bit_like_the_python_model(pair):
    archive, twin = pair
    assert [name for name, _ in archive.named_parameters()] == [name for name, _ in twin.named_parameters()]
    assert all(type(parameter) is nn.Parameter for parameter in archive.parameters())
    assert_same_state(train(archive), train(twin))
    assert torch.equal(archive.eval()(features(2)), twin.eval()(features(2)))
    assert_same_state(archive, twin)


def test_trains_under_new_layers_with_a_frozen_part(pair):
    archive, twin = (seeded(NewHead, encoder) for encoder in pair)
    for model in (archive, twin):
        model.encoder.get_submodule("head").requires_grad_(False)
    assert_same_state(train(archive), train(twin))


def through_torch_save(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save])
def test_a_copy_trains_by_itself(pair, duplicate):
    archive, twin = (train(model) for model in pair)
    for model in (archive, twin):
        next(model.parameters()).requires_grad_(False)
    copied = train(duplicate(archive))
    assert_same_state(archive, twin)
    assert_same_state(copied, train(twin))


def test_a_copy_keeps_modes_hooks_and_ties_to_the_outside(tmp_path):
    model = NewHead(load_torchscript(save(Shared(), "scripted", tmp_path / "model.pt")))
    model.tied = model.encoder.first.weight
    model.encoder.late.eval()
    model.encoder.note = ["kept"]
    model.encoder.register_forward_hook(lambda module, inputs, output: output * 0)
    copied = copy.deepcopy(model)
    assert copied.tied is copied.encoder.first.weight is copied.encoder.second.weight is not model.tied
    assert (copied.encoder.early.training, copied.encoder.late.training) == (True, False)
    assert copied.encoder.note == ["kept"]
    assert not copied.encoder(features()).any()


def test_a_resumed_run_is_the_unbroken_one(pair, tmp_path):
    archive, _ = pair
    torch.save(train(archive, batches(5)).state_dict(), tmp_path / "weights.pt")
    resumed = load_torchscript(tmp_path / "model.pt")
    resumed.load_state_dict(torch.load(tmp_path / "weights.pt", weights_only=True))
    assert_same_state(train(resumed), train(archive))


@pytest.mark.parametrize("compile_parent", [access.script, lambda m: access.trace(m, features(), check_trace=False)])
def test_goes_under_a_new_head_and_back_into_an_archive_again_and_again(pair, compile_parent, tmp_path):
    archive, twin = pair
    for _ in range(3):
        archive, twin = train(seeded(NewHead, archive)), train(seeded(NewHead, twin))
        access.save(compile_parent(archive.eval()), tmp_path / "next.pt")
        assert torch.allclose(access.load(tmp_path / "next.pt")(features(3)), twin.eval()(features(3)), atol=1e-6)
        archive = load_torchscript(tmp_path / "next.pt")
        assert_same_state(archive, twin)


@pytest.mark.parametrize("way", WAYS)
def test_computes_with_parameters_that_replace_its_own(way, tmp_path):
    archive, twin = load_torchscript(save(Recurrent(), way, tmp_path / "model.pt")), Recurrent()
    archive.load_state_dict(copy.deepcopy(twin.state_dict()), assign=True)
    assert_same_state(train(archive), train(twin))


@pytest.mark.parametrize("way", WAYS)
def test_follows_a_cast_and_autocast(way, tmp_path):
    twin = seeded(Convolutional)
    archive = load_torchscript(save(twin, way, tmp_path / "model.pt"))
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(3):
            torch.testing.assert_close(archive.eval()(features()), twin.eval()(features()), rtol=0, atol=0)
    data = [(inputs.double(), target) for inputs, target in batches()]
    assert_same_state(train(archive.double(), data), train(twin.double(), data))


def test_trains_after_loading_and_scoring_under_inference_mode(tmp_path):
    twin = seeded(Shared)
    path = save(twin, "traced_in_eval", tmp_path / "model.pt")
    with torch.inference_mode():
        archive = load_torchscript(path)
        archive(features())
    assert_same_state(train(archive), train(twin))


def test_frozen_parameters_stay_frozen_unless_all_are(tmp_path):
    model = Recurrent()
    model.lstm.requires_grad_(False)
    archive = load_torchscript(save(model, "scripted", tmp_path / "part.pt"))
    assert [name for name, p in archive.named_parameters() if p.requires_grad] == ["head.weight", "head.bias"]
    archive = load_torchscript(save(model.requires_grad_(False), "scripted", tmp_path / "all.pt"))
    assert all(parameter.requires_grad for parameter in archive.parameters())


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 2)

    def forward(self, input_ids, attention_mask, scale: float = 2.0):
        return self.embed(input_ids) * attention_mask.unsqueeze(-1) * scale

    @torch.jit.export
    def embed(self, input_ids):
        return self.embedding(input_ids)


def test_keeps_argument_names_defaults_and_other_methods(tmp_path):
    twin, ids = Masked(), torch.tensor([[1, 2]])
    scripted = load_torchscript(save(twin, "scripted", tmp_path / "scripted.pt"))
    traced = load_torchscript(save(twin, "traced_in_eval", tmp_path / "traced.pt", (ids, ids)))
    assert str(inspect.signature(scripted.forward)) == "(input_ids, attention_mask, scale=2.0)"
    assert traced.input_names == ["input_ids", "attention_mask"]
    assert torch.equal(traced(attention_mask=ids + 1, input_ids=ids), twin(ids, ids + 1))
    assert torch.equal(scripted.embed(ids), twin.embed(ids))


def test_a_hook_that_could_never_run_is_refused(tmp_path):
    archive = load_torchscript(save(Recurrent(), "scripted", tmp_path / "model.pt"))
    with pytest.raises(RuntimeError, match="not supported"):
        archive.lstm.register_forward_hook(print)


class Positions(nn.Module):
    """A trace of this names its device, and holds a table as a constant."""

    def __init__(self):
        super().__init__()
        self.table, self.head = torch.rand(4), nn.Linear(4, 3)

    def forward(self, features):
        return self.head(features + torch.arange(4, device=features.device) + self.table)


def test_a_trace_moves_to_another_device(tmp_path):
    archive = load_torchscript(save(Positions(), "traced_in_eval", tmp_path / "model.pt"))
    assert archive.to("meta")(features().to("meta")).device.type == "meta"


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA itself")
@pytest.mark.parametrize("make", [Positions, Recurrent])
def test_a_trace_from_the_cpu_has_the_same_gradients_on_a_gpu(make, tmp_path):
    archive = load_torchscript(save(make(), "traced_in_eval", tmp_path / "model.pt")).train()
    set_dropout(archive, 0)
    moved = copy.deepcopy(archive).cuda()
    archive(features()).sum().backward()
    moved(features().cuda()).sum().backward()
    for expected, parameter in zip(archive.parameters(), moved.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad.cpu(), expected.grad, rtol=1e-2, atol=1e-2)


def test_an_archive_from_cuda_loads_on_a_machine_with_another_accelerator(tmp_path, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("needs a machine with no CUDA")
    twin = Convolutional()
    with (
        zipfile.ZipFile(save(twin, "scripted", tmp_path / "cpu.pt")) as old,
        zipfile.ZipFile(tmp_path / "cuda.pt", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0"))
    with pytest.raises(RuntimeError):
        access.load(tmp_path / "cuda.pt")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    assert_same_state(load_torchscript(tmp_path / "cuda.pt"), twin)
