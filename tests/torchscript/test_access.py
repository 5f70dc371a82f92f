import io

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
