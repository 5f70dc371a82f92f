"""What is written, and where."""

import pytest
import torch
from torch.jit import _serialization

from lightning_finetune import export_model
from lightning_finetune.export.worker import load_forward
from tests.export import models
from tests.export.models import series

pytestmark = pytest.mark.usefixtures("shared_process")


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
