from collections import UserDict
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from lightning_finetune import GradientError, clone_inference_tensors
from lightning_finetune.autograd.inference_tensors import is_inference, repair_module
from lightning_finetune.torchscript import access
from tests.training import MOMENTUM, SIZE, Through, assert_same, by_hand, examples, network


@dataclass(frozen=True, slots=True)
class Frozen:
    value: object


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(SIZE, SIZE, batch_first=True)

    def forward(self, x):
        return self.lstm(x[None])[0][0]


def test_a_nested_batch_keeps_its_types_and_the_original_is_untouched():
    normal = [torch.ones(1), "text"]
    with torch.inference_mode():
        value = torch.arange(3.0)
        batch = UserDict(a=Frozen((value, None)), b=pack_sequence([value]), c=SimpleNamespace(x=value), d=normal)
        repaired = clone_inference_tensors(batch)
    assert isinstance(repaired, UserDict)
    assert isinstance(repaired["b"], PackedSequence)
    for tensor in (repaired["a"].value[0], repaired["b"].data, repaired["c"].x):
        assert not tensor.is_inference()
        assert torch.equal(tensor, value)
    assert repaired["d"] is normal
    assert batch["a"].value[0] is value
    assert value.is_inference()


def test_an_optimizer_made_earlier_still_trains_an_lstm():
    with torch.inference_mode():
        model = network(Recurrent)
    optimizer = MOMENTUM(model.parameters())
    assert clone_inference_tensors(model) is model
    assert_same(by_hand(model, examples(), lambda _: optimizer), by_hand(network(Recurrent), examples()), 0)


def test_a_torchscript_module_and_its_optimizer(tmp_path):
    access.save(access.script(network(Recurrent)), str(tmp_path / "model.pt"))
    with torch.inference_mode():
        model = access.load(str(tmp_path / "model.pt"), None)
    optimizer = MOMENTUM(model.parameters())
    assert len(repair_module(model, [optimizer])) == 8
    assert_same(by_hand(model, examples(), lambda _: optimizer), by_hand(network(Recurrent), examples()))


def test_a_parameter_whose_data_was_replaced_is_still_found():
    with torch.inference_mode():
        model = network()
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    assert is_inference(model.head.weight)
    assert_same(by_hand(clone_inference_tensors(model), examples()), by_hand(network(), examples()), 0)


def test_a_lazy_layer():
    with torch.inference_mode():
        layer = nn.LazyLinear(2)
    by_hand(clone_inference_tensors(layer), examples())
    assert layer.weight.grad.any()


def test_overlapping_buffers_still_overlap_and_cycles_end():
    with torch.inference_mode():
        table = torch.zeros(4)
        model = Through(None, table=nn.Buffer(table), state=SimpleNamespace(tail=table[2:]))
    model.state.itself, model.state.owner = model.state, model
    clone_inference_tensors(model).table.add_(1)
    assert model.state.tail.mul_(2).tolist() == [2, 2]
    assert model.table.tolist() == [1, 1, 2, 2]


def test_a_view_of_a_trainable_weight_is_refused():
    with torch.inference_mode():
        model = network()
        model.head.rows = list(model.head.weight)
    with pytest.raises(GradientError, match=r"'head.rows\[0\]' is a view"):
        clone_inference_tensors(model)
