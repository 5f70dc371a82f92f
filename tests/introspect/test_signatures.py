import sys

import pytest
import torch
from torch import Tensor, nn

from lightning_finetune.introspect import signatures
from lightning_finetune.torchscript import access


class Scaled(nn.Module):
    def forward(self, x: Tensor, mask: Tensor | None = None, scale: float = 2.0):
        return x * scale


class Compiled(nn.Module):
    """What `torch.compile` returns, without the import of the compiler."""

    def __init__(self, model):
        super().__init__()
        self._orig_mod = model


@pytest.mark.parametrize("wrapped", [lambda model: model, access.script, Compiled])
def test_a_forward_reads_the_same_however_it_is_wrapped(wrapped):
    model = wrapped(Scaled())
    assert signatures.argument_names(model) == signatures.positional_names(model) == ["x", "mask", "scale"]
    assert signatures.required_names(model) == ["x"]
    assert signatures.defaults_of(model) == {"mask": None, "scale": 2.0}
    assert signatures.positional_range(model) == (1, 3) and not signatures.takes_any_keyword(model)


def test_a_forward_that_does_not_tell_takes_anything():
    model = nn.Module()
    model.forward = torch.relu
    assert signatures.positional_range(model) == (0, float("inf")) and signatures.takes_any_keyword(model)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14 on")
def test_an_annotation_may_name_what_is_not_imported():
    class Typed(nn.Module):
        def forward(self, x: OnlyForTypeCheckers, scale: float = 2.0):  # noqa: F821
            return x * scale

    assert signatures.required_names(Typed()) == ["x"]
