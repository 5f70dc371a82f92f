"""What is written, and where."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.jit import _serialization

from lightning_finetune import ExportError, export_model
from lightning_finetune.export.model.copying import ModelCopies
from lightning_finetune.export.routes.runtime import load_forward
from lightning_finetune.export.routes.to_onnx import require_onnx_size
from tests.export import models
from tests.export.models import series


@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
def test_torch_is_never_handed_a_path_that_windows_cannot_open(suffix, tmp_path, monkeypatch):
    def as_on_windows(function):
        def checked(*arguments, **options):
            assert "模型" not in "".join(str(each) for each in arguments if not hasattr(each, "read"))
            return function(*arguments, **options)

        return checked

    for owner in (_serialization, torch.export):
        for name in ("save", "load"):
            monkeypatch.setattr(owner, name, as_on_windows(getattr(owner, name)))
    model, path, inputs = models.Plain(), tmp_path / "模型" / f"modèle{suffix}", series(3, 7)
    export_model(model, path, series())
    torch.testing.assert_close(load_forward(str(path))(*inputs), model(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_a_file_holds_no_path_of_this_machine(suffix, path):
    export_model(models.Plain(), path.with_suffix(suffix), series())
    content = path.with_suffix(suffix).read_bytes()
    assert [file for file in (models.__file__, torch.__file__) if bytes(Path(file).parent) in content] == []


def test_weights_beyond_onnxs_limit_are_refused_unloaded():
    require_onnx_size(nn.Linear(2**14, 2**14, device="meta"))
    with pytest.raises(ExportError, match=r"2\.00 GiB in fp32"):
        require_onnx_size(nn.Linear(2**15, 2**14, device="meta", dtype=torch.bfloat16))


def test_copies_share_large_weights():
    model = nn.Linear(256, 256)
    assert ModelCopies(model).fresh().weight.data_ptr() == model.weight.data_ptr()


class Stops(models.Plain):
    def forward(self, x, **extra):
        if torch.jit.is_tracing():
            signal.raise_signal(signal.SIGTERM)
        return self.out(x)


def test_a_handler_of_sigterm_is_heard_and_ends_the_export(path, capsys):
    def handler(*_):
        print("stopping")
        raise RuntimeError("stopped")

    earlier = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(RuntimeError, match="stopped"):
            export_model(Stops(), path, series())
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert "stopping" in capsys.readouterr().out
    assert not list(path.parent.iterdir())


ON_A_FULL_DISK = """
import resource, torch
from lightning_finetune import ExportError, export_model
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
for name, width in [("small.pt", 256), ("large.pt", 3000), ("model.pt2", 256), ("model.onnx", 256)]:
    try:
        export_model(torch.nn.Linear(width, width), name, torch.ones(2, width))
    except ExportError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_is_an_error_in_every_format(tmp_path):
    command = [sys.executable, "-c", ON_A_FULL_DISK]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.count("cannot be written")) == (0, 4), done.stderr
    assert not list(tmp_path.iterdir())
