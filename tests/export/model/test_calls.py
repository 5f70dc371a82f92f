"""Inputs as users have them: mappings, keywords, and containers of tensors."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from lightning_finetune import ExportError, export_model
from lightning_finetune.export.model.calls import output_tensors
from tests.export import models
from tests.export.models import load, series, tokens


class WithOptions(models.Words):
    def forward(self, input_ids, cache=None, attention_mask=None, *, scale=1.0):
        assert cache is None
        return (self.words(input_ids) * attention_mask.unsqueeze(2)).sum(1) * scale


@pytest.mark.parametrize("suffix", [".pt", pytest.param(".onnx", marks=pytest.mark.slow)])
def test_a_tokenizers_mapping_goes_by_name_and_the_file_takes_forwards_order(suffix, path):
    model, path, (ids, mask) = WithOptions(), path.with_suffix(suffix), tokens(3, 5)
    report = export_model(model, path, UserDict(attention_mask=mask, scale=2.0, input_ids=ids))
    assert report.inputs == (
        "input_ids: int64 [batch, length], passed to forward as input_ids",
        "attention_mask: int64 [batch, length], passed to forward as attention_mask",
    )
    assert "scale=2.0: fixed in the file" in report.not_varied
    ids, mask = tokens(9, 1, 4)
    output = load(path)(ids, mask)
    torch.testing.assert_close(output if suffix == ".pt" else output[0], model(ids, attention_mask=mask, scale=2.0))


def test_none_skips_an_optional_argument(path):
    model, (ids, mask) = WithOptions(), tokens(3, 5)
    export_model(model, path, (ids, None, mask))
    torch.testing.assert_close(load(path)(ids, mask), model(ids, None, mask))


def test_a_tensor_in_the_wrong_place_is_shown_under_the_name_that_it_got(path):
    with pytest.raises(ExportError, match=r"input_ids \[2, 5\], cache \[2, 5\]"):
        export_model(WithOptions(), path, tokens(3, 5))


@dataclass(frozen=True)
class Frozen:
    steps: Tensor
    weight: Tensor


class Named(NamedTuple):
    steps: Tensor
    weight: Tensor


class TakesOne(models.Plain):
    def forward(self, batch):
        steps, weight = (batch["steps"], batch["weight"]) if isinstance(batch, dict) else (batch.steps, batch.weight)
        return self.out(steps).mean(1) * weight


@pytest.mark.parametrize(
    ("kind", "place"), [(dict, "batch['weight']"), (Frozen, "batch.weight"), (Named, "batch.weight")]
)
def test_a_container_of_tensors_becomes_named_inputs(kind, place, path):
    def batch(rows, steps):
        return {"steps": series(rows, steps)[0], "weight": torch.rand(rows, 1)}

    model, fresh = TakesOne(), batch(7, 2)
    report = export_model(model, path, (kind(**batch(2, 5)),), check_inputs=[(kind(**batch(1, 9)),)])
    assert report.inputs[1].startswith("weight: float32 [batch, ")
    assert report.inputs[1].endswith(f"passed to forward as {place}")
    torch.testing.assert_close(load(path)(**fresh), model(kind(**fresh)))


class UsesNames(models.Plain):
    def forward(self, x, names):
        return self.out(x) * torch.tensor([len(name) for name in names])[:, None, None]


def test_python_objects_that_come_with_each_row_are_not_baked_in(path):
    with pytest.raises(ExportError, match="forward uses names, a list of Python objects"):
        export_model(UsesNames(), path, (*series(), ["a", "bc"]))


def test_such_objects_do_no_harm_if_forward_leaves_them_alone(path):
    model, (steps,), weight = TakesOne(), series(3, 2), torch.rand(3, 1)
    export_model(model, path, {"steps": series()[0], "weight": torch.rand(2, 1), "files": ["a.wav", "b.wav"]})
    torch.testing.assert_close(load(path)(steps, weight), model({"steps": steps, "weight": weight}))


def test_a_named_tuple_in_the_output_goes_by_position():
    """Compiled code may declare it a plain tuple."""
    pair = namedtuple("Pair", "first second")(torch.ones(1), {"scores": torch.ones(2), "note": "text"})
    assert list(output_tensors([pair])) == ["[0][0]", "[0][1]['scores']"]


def test_an_output_too_deep_to_walk_is_refused_and_not_cut_short():
    output = torch.ones(1)
    for _ in range(20):
        output = (torch.ones(1), output)
    with pytest.raises(ExportError, match="nested too deeply"):
        output_tensors(output)
