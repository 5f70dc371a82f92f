import json
import random
import warnings
import zipfile

import pytest
import torch
from torch import nn
from torch.jit import _freeze

from lightning_finetune import ConfigError, load_torchscript
from lightning_finetune.torchscript import access
from tests.torchscript.archives import Convolutional, assert_same_state, features, save, seeded


def frozen(model, path):
    access.save(_freeze.freeze(access.script(model.eval())), path)


def traced_function(model, path):
    model.eval().requires_grad_(False)
    access.save(access.trace(lambda inputs: model(inputs), features()), str(path))


def safetensors(model, path):
    header = json.dumps({"weight": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))


def zipped(model, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("download/notes.txt", "hello")


def model_folder(model, path):
    path.mkdir()
    save(model, "scripted", path / "model.pt")


def unknown_operator(model, path):
    source = save(nn.Sequential(nn.Linear(4, 4)), "scripted", path.with_name("source.pt"))
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"torch.linear", b"ops.elsewhere.linear"))


def old_format(value, path):
    torch.save(value, path, _use_new_zipfile_serialization=False)


NOT_TRAINABLE = {
    "missing": (lambda model, path: None, "does not exist"),
    "empty": (lambda model, path: path.touch(), "is empty"),
    "folder": (lambda model, path: path.mkdir(), "is a folder, and holds no model.pt"),
    "model folder": (model_folder, "is a folder.\nUse .*model.pt"),
    "frozen": (frozen, "is frozen"),
    "traced function": (traced_function, "has no parameters"),
    "state_dict": (lambda model, path: torch.save(model.state_dict(), path), "is a state_dict"),
    "old state_dict": (lambda model, path: old_format(model.state_dict(), path), "is a state_dict"),
    "module": (torch.save, "is a pickled Python module"),
    "old module": (old_format, "is a pickled Python module"),
    "checkpoint": (
        lambda model, path: torch.save({"pytorch-lightning_version": "2.6", "state_dict": model.state_dict()}, path),
        "is a Lightning checkpoint",
    ),
    "pt2": (
        lambda model, path: torch.export.save(torch.export.export(nn.Linear(4, 2), (features(),)), path),
        "is a torch.export program",
    ),
    "safetensors": (safetensors, "is a safetensors file"),
    "onnx": (lambda model, path: path.write_bytes(b"\x08\x0a\x12\x07pytorch"), "is an ONNX model"),
    "lfs": (lambda model, path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
    "web page": (lambda model, path: path.write_text("<html>Not found</html>"), "starts with b'<html>"),
    "zip": (zipped, "holds no PyTorch model"),
    "unknown operator": (unknown_operator, "cannot load: .*elsewhere::linear"),
}


@pytest.mark.parametrize("kind", NOT_TRAINABLE)
def test_says_what_the_file_is(kind, tmp_path):
    write, message = NOT_TRAINABLE[kind]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        write(Convolutional(), tmp_path / "model.pt")
    with pytest.raises(ConfigError, match=message) as raised:
        load_torchscript(tmp_path / "model.pt")
    assert str(raised.value).startswith(f"'{tmp_path / 'model.pt'}' ")


def test_a_module_with_nothing_to_train_loads(tmp_path):
    archive = load_torchscript(save(nn.Sequential(nn.ReLU()), "traced_in_eval", tmp_path / "model.pt"))
    assert torch.equal(archive(features()), features().relu())


def test_a_damaged_archive_is_refused_or_loads_unharmed(tmp_path):
    model, chance = seeded(lambda: nn.Sequential(nn.Linear(4, 200))), random.Random(0)
    whole, refused = save(model, "scripted", tmp_path / "model.pt").read_bytes(), 0
    for _ in range(100):
        place = chance.randrange(1, len(whole))
        flipped = whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :]
        (tmp_path / "damaged.pt").write_bytes(chance.choice([flipped, whole[:place]]))
        try:
            assert_same_state(load_torchscript(tmp_path / "damaged.pt"), model)
        except ConfigError:
            refused += 1
    assert refused > 70


@pytest.mark.parametrize("device", ["cuda:99", "gpu"])
def test_a_device_that_is_not_there_is_not_blamed_on_the_file(device, tmp_path):
    with pytest.raises(ConfigError, match=f"map_location='{device}' is not a device"):
        load_torchscript(save(Convolutional(), "scripted", tmp_path / "model.pt"), map_location=device)


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_archive_is_refused(tmp_path):
    quantization = pytest.importorskip("torch.ao.quantization")
    access.save(access.script(quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))), tmp_path / "model.pt")
    with pytest.raises(ConfigError, match="is quantized"):
        load_torchscript(tmp_path / "model.pt")
