"""The last layer skips all tokens but the first where the head reads no other, and only there."""

import copy
from unittest import mock

import pytest
import torch
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from lightning_finetune.models.classifiers import NativeClassifier, Pooling, TextClassifier, mean_of_tokens
from lightning_finetune.unpadding import unpad
from lightning_finetune.unpadding.first_token import layers_of
from tests.unpadding.tiny import FAMILIES, MASKS, assert_same, batch_of, stock_and_unpadded, tiny_model

pytestmark = pytest.mark.filterwarnings("error::lightning_finetune.FineTuneWarning")
ROWS, TOKENS = 4, batch_of()["attention_mask"].sum()


def tokens_in_last_layer(model, encoder, batch):
    norm = [each for each in layers_of(encoder)[-1].modules() if isinstance(each, torch.nn.LayerNorm)][-1]
    with mock.patch.object(norm, "forward", wraps=norm.forward) as forward:
        model(**batch)
    return forward.call_args.args[0].shape[:2].numel()


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "modernbert"])
def test_a_classifier_ends_on_one_token_a_row_and_its_encoder_alone_does_not(family):
    stock, unpadded = stock_and_unpadded(family)
    assert tokens_in_last_layer(unpadded, unpadded.base_model, batch_of()) == ROWS
    assert_same(unpadded, stock, batch_of())
    assert tokens_in_last_layer(unpadded.base_model, unpadded.base_model, batch_of()) == TOKENS


class SecondToken(torch.nn.Module):
    def forward(self, hidden):
        return hidden[:, 1, :3]


def swap_the_head(model):
    model.classifier = SecondToken()


def patch_the_head(model):
    model.classifier.forward = SecondToken().forward


def hook_the_head(model):
    model.classifier.register_forward_pre_hook(lambda module, inputs: inputs[0][:, 1:])


def hook_the_encoder(model):
    model.roberta.register_forward_hook(lambda module, inputs, output: type(output)(output[0][:, 1:]))


def sum_the_layers(model):
    def forward(hidden, attention_mask=None, use_cache=None, **options):
        first = stack.layer[0](hidden, attention_mask, **options)
        return BaseModelOutputWithPastAndCrossAttentions(first + stack.layer[1](first, attention_mask, **options))

    stack = model.roberta.encoder
    stack.forward = forward


def drop_the_last_layer(model):
    del model.roberta.encoder.layer[-1]


def repeat_the_last_layer(model):
    model.roberta.encoder.layer.append(model.roberta.encoder.layer[-1])


@pytest.mark.parametrize(
    "change",
    [
        swap_the_head,
        patch_the_head,
        hook_the_head,
        hook_the_encoder,
        sum_the_layers,
        drop_the_last_layer,
        repeat_the_last_layer,
    ],
)
def test_a_model_that_was_changed_since_gets_every_token(change):
    stock, unpadded = stock_and_unpadded("roberta")
    change(stock), change(unpadded)
    assert_same(unpadded, stock, batch_of(MASKS["right"][:2]))


@pytest.mark.parametrize("mask", ["right", "left"])
@pytest.mark.parametrize(
    ("pooling", "is_lean"),
    [(None, True), (Pooling(("cls",)), True), (Pooling(("cls",), 1), False), (Pooling(("cls", "mean")), False)],
)
def test_the_models_of_a_run(pooling, is_lean, mask):
    if pooling is None:
        stock = NativeClassifier(tiny_model(), per_token=False).eval()
    else:
        stock = TextClassifier(tiny_model(kind="AutoModel"), 16 * len(pooling.modes), 3, 0.0).eval()
        stock.pooling = pooling
    unpadded, batch = copy.deepcopy(stock), batch_of(MASKS[mask])
    unpad(unpadded.encoder)
    assert (tokens_in_last_layer(unpadded, unpadded.encoder, batch) == ROWS) == (is_lean and mask == "right")
    torch.testing.assert_close(unpadded(**batch), stock(**batch), atol=1e-4, rtol=1e-4)


def test_a_pooler_that_is_patched_on_its_class_gets_every_token(monkeypatch):
    stock, unpadded = stock_and_unpadded()
    monkeypatch.setattr(type(stock.bert.pooler), "forward", lambda self, hidden: self.dense(hidden.mean(1)))
    assert_same(unpadded, stock, batch_of(MASKS["full"]))


class Mixing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = tiny_model(kind="AutoModel")

    def forward(self, input_ids, attention_mask):
        output = self.bert(input_ids=input_ids, attention_mask=attention_mask)
        return type(output)(output[0] + mean_of_tokens(output[0], attention_mask)[:, None])


def test_so_does_a_module_between_the_encoder_and_the_head():
    stock = TextClassifier(Mixing(), 16, 3, 0.0).eval()
    stock.pooling = Pooling(("cls",))
    unpadded = copy.deepcopy(stock)
    unpad(unpadded.encoder)
    for _ in range(2):
        torch.testing.assert_close(unpadded(**batch_of()), stock(**batch_of()), atol=1e-4, rtol=1e-4)
