"""Frozen attention with dropout, on a stand-in for what MPS refuses."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

from lightning_finetune import GradientCollector, Unfreeze
from tests.training import SIZE, Own, Through, assert_same, examples, fit, network, no_warning

STOCK = functional.scaled_dot_product_attention


def as_on_mps(query, key, value, attn_mask=None, dropout_p=0.0, *more):
    if has_torch_function((query,)):
        return handle_torch_function(as_on_mps, (query,), query, key, value, attn_mask, dropout_p, *more)
    if dropout_p and not (torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value))):
        raise NotImplementedError("scaled_dot_product_attention for MPS does not support dropout.")
    return STOCK(query, key, value, attn_mask, dropout_p, *more)


def attend(self, x):
    x = functional.scaled_dot_product_attention(*3 * [x[None, None]], dropout_p=0.3)[0]
    return self.heads(x, x, x, need_weights=False)[0][0]


class OnMps(Unfreeze):
    def setup(self, trainer, pl_module, stage):
        with mock.patch.object(type(trainer.strategy), "root_device", torch.device("mps")):
            super().setup(trainer, pl_module, stage)


@pytest.mark.parametrize("frozen", ["net.middle.*", "net.middle.heads.in_proj*"])
def test_it_trains_as_on_the_cpu(monkeypatch, frozen):
    def trained(kind):
        heads = lambda: nn.MultiheadAttention(SIZE, 1, dropout=0.3, batch_first=True)  # noqa: E731
        model = network(lambda: Through(attend, heads=heads()))
        with no_warning():
            fit(Own(model), examples(2), GradientCollector(), kind({"net.body.*": 1, frozen: 1}))
        return model

    expected = trained(Unfreeze)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", as_on_mps)
    with pytest.raises(NotImplementedError):
        trained(Unfreeze)
    assert_same(trained(OnMps), expected)
