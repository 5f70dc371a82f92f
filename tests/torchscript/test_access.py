import io
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_finetune.torchscript import access


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("compile_", [access.script, lambda module: access.trace(module, (torch.ones(2),))])
def test_a_round_trip_gives_no_warning(compile_):
    module, buffer = nn.Linear(2, 3), io.BytesIO()
    access.save(compile_(module), buffer)
    buffer.seek(0)
    torch.testing.assert_close(access.load(buffer, map_location="cpu")(torch.ones(2)), module(torch.ones(2)))


def test_is_tracing():
    assert access.trace(lambda x: x + int(access.is_tracing()), (torch.zeros(1),), check_trace=False)(torch.zeros(1))
    assert not access.is_tracing()


def test_torch_gets_no_path_that_windows_could_not_open(tmp_path, monkeypatch):
    def ascii_only(stock, *arguments, **options):
        assert all(str(each).isascii() for each in arguments if isinstance(each, str | Path))
        return stock(*arguments, **options)

    for name in ("load", "save"):
        monkeypatch.setattr(access._serialization, name, partial(ascii_only, getattr(access._serialization, name)))
    module = nn.Linear(2, 3)
    access.save(access.script(module), tmp_path / "模型.pt")
    torch.testing.assert_close(access.load(str(tmp_path / "模型.pt")).weight, module.weight)
