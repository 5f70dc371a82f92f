"""Padding in attention and in the loss, and the labels of a language model."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.functional import cross_entropy

from lightning_finetune import DataError, FineTuneWarning, watch
from tests.audit.checks.loops import found, train

SIZES = {"vocab_size": 40, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
REAL = torch.arange(9) < torch.tensor([[9], [7], [4], [3], [6]])
CLASSES = torch.tensor([0, 1, 1, 0, 1])


def padded(pad=0, real=REAL):
    return torch.randint(3, 39, real.shape).masked_fill(~real, pad)


def stock(kind, auto, **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    return getattr(transformers, f"AutoModelFor{auto}").from_config(config)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("real", [REAL, REAL.flip(1)], ids=["right", "left"])
def test_the_mask_of_an_encoder(attention, real):
    model = stock("bert", "SequenceClassification", attn_implementation=attention)
    said = [
        found(model, [(padded(0, real), mask)], lambda *inputs: model(*inputs, labels=CLASSES).loss)
        for mask in (real.long(), None, torch.ones_like(real), (~real).long())
    ]
    assert said == ["", "padding-unmasked", "padding-unmasked", "mask-inverted"]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_causal_model_needs_a_mask_only_for_padding_on_the_left(attention):
    model = stock("gpt2", "CausalLM", attn_implementation=attention, bos_token_id=1, eos_token_id=1)

    def said(real, mask):
        def loss(ids):
            return model(ids, attention_mask=mask, labels=ids.masked_fill(~real, -100)).loss

        return found(model, [(padded(39, real),)], loss)

    left = REAL.flip(1)
    assert [said(REAL, None), said(REAL, REAL), said(left, left)] == ["", "", ""]
    assert [said(left, None), said(REAL, ~REAL)] == ["padding-unmasked", "mask-inverted"]


@pytest.mark.parametrize("batch_first", [True, False])
def test_the_mask_of_a_layer_of_torch(batch_first):
    table, layer = nn.Embedding(40, 8), nn.TransformerEncoderLayer(8, 2, 8, batch_first=batch_first)

    def said(ids=None, **masks):
        def loss(ids):
            return cross_entropy(layer(table(ids), **masks).select(int(batch_first), 0), CLASSES)

        ids = padded() if ids is None else ids
        return found(nn.ModuleList([table, layer]), [(ids if batch_first else ids.T,)], loss)

    assert said() == "padding-unmasked"
    assert "mask-inverted" in said(src_key_padding_mask=REAL)
    assert not said(src_key_padding_mask=~REAL)
    assert not said(src_mask=(REAL[:, None] != REAL[:, :, None]).repeat_interleave(2, 0))
    assert not said(src_mask=nn.Transformer.generate_square_subsequent_mask(9), is_causal=True)
    for unpadded in (torch.randint(4, (5, 9)), torch.randint(5, (5, 9)).sort().values, REAL.long()):
        assert not said(unpadded)


@pytest.mark.parametrize(
    ("pool", "check"),
    [
        (lambda states: states.mean(1), "padding-unmasked"),
        (lambda states: (states * REAL[..., None]).mean(1) / REAL.float().mean(1, keepdim=True), ""),
        (lambda states: states.mean(2)[:, :2], ""),
        (lambda states: (states.mean(1), states[:, 0])[1], ""),  # only logged
    ],
)
def test_a_mean_after_masked_attention(pool, check):
    model = nn.Sequential(nn.Embedding(40, 8), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True))

    def loss(ids):
        return cross_entropy(pool(model[1](model[0](ids), src_key_padding_mask=~REAL)), CLASSES)

    assert found(model, [(padded(),)], loss) == check


def test_a_token_that_the_model_puts_in_front():
    model = nn.Sequential(nn.Embedding(40, 8), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True))

    def said(mask):
        def loss(ids):
            states = model[1](functional.pad(model[0](ids), (0, 0, 1, 0)), src_key_padding_mask=mask)
            return cross_entropy(states[:, 0], CLASSES)

        return found(model, [(padded(),)], loss)

    assert [said(None), said(functional.pad(~REAL, (1, 0)))] == ["padding-unmasked", ""]


def test_a_decoder_beside_an_encoder_with_other_padding():
    model = stock("t5", "Seq2SeqLM", d_kv=4, d_ff=8, num_decoder_layers=1, decoder_start_token_id=0)
    source, target = padded(), padded(0, REAL.flip(0))

    def said(labels):
        return found(model, [(source,)], lambda ids: model(input_ids=ids, attention_mask=REAL, labels=labels).loss)

    assert said(target) == "padding-in-loss"
    assert not said(target.masked_fill(target == 0, -100))


LOSSES = {
    "shifted": (lambda out, ids: cross_entropy(out[:, :-1].mT, ids[:, 1:]), "padding-in-loss"),
    "flat": (
        lambda out, ids: functional.nll_loss(out.log_softmax(2).flatten(0, 1), ids.flatten()),
        "padding-in-loss",
    ),
    "each, then all": (lambda out, ids: cross_entropy(out.mT, ids % 7, reduction="none").mean(), "padding-in-loss"),
    "each, then masked": (lambda out, ids: cross_entropy(out.mT, ids % 7, reduction="none")[REAL].mean(), ""),
    "ignored": (lambda out, ids: cross_entropy(out[:, :-1].mT, ids[:, 1:], ignore_index=0), ""),
    "weightless": (lambda out, ids: cross_entropy(out.mT, ids, torch.arange(40.0)), ""),
    "picked": (lambda out, ids: cross_entropy(out[REAL], ids[REAL]), ""),
    "after the next": (lambda out, ids: cross_entropy(out[:, :-2].mT, ids[:, 2:], ignore_index=0), "shifted-twice"),
    "several ahead": (
        lambda out, ids: sum(cross_entropy(out[:, :-n].mT, ids[:, n:], ignore_index=0) for n in (2, 1)),
        "",
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_for_each_token(name):
    (loss, check), model = LOSSES[name], nn.Embedding(40, 40)
    assert found(model, [(padded(),)], lambda ids: loss(model(ids), ids)) == check


def test_an_end_token_that_is_also_the_padding():
    model = stock("gpt2", "CausalLM", bos_token_id=1, eos_token_id=1)

    def said(ids, counts, mask=None):
        labels = ids.masked_fill(~counts, -100)
        return found(model, [(ids,)] * 2, lambda ids: model(ids, attention_mask=mask, labels=labels).loss)

    ids, with_end = padded(1), REAL.roll(1, 1).index_fill(1, torch.tensor(0), True)
    assert said(ids, REAL, with_end) == said(ids[1:], REAL[1:]) == "end-token-masked"
    assert not said(ids, with_end, with_end)
    assert not said(ids, REAL, REAL)  # the texts have no end
    assert not said(ids.masked_fill(with_end & ~REAL, 2)[1:], with_end[1:])  # a template with an end of its own
    assert not said(torch.randint(3, 39, (5, 9)), REAL)


def test_labels_may_be_missing_from_some_batches_or_for_one_task():
    model, x = nn.Linear(4, 3), torch.randn(5, 4)
    masked = (x, torch.full((5,), -100))

    def summed(x, y):
        return cross_entropy(model(x), y, reduction="sum")

    assert not found(model, [masked] * 3 + [(x, CLASSES)] + [masked] * 9, summed)
    assert not found(model, [masked] * 9, lambda x, y: summed(x, y) + model(x).square().mean())
    assert found(model, [masked] * 3, summed) == "no-labels"
    stops = pytest.raises(DataError, match="first 100 batches is masked with -100")
    with pytest.warns(FineTuneWarning, match="first 8 batches"), stops, watch(model):
        train(model, [masked] * 100, summed)


class ByHand(nn.Module):
    def __init__(self, hide):
        super().__init__()
        self.table, self.project, self.head, self.hide = nn.Embedding(40, 8), nn.Linear(8, 24), nn.Linear(8, 9), hide

    def forward(self, ids):
        queries, keys, values = self.project(self.table(ids)).view(*ids.shape, 3, 2, 4).permute(2, 0, 3, 1, 4)
        scores = self.hide(torch.einsum("bhqd,bhkd->bhqk", queries, keys) / 2, (ids == 0)[:, None, None])
        return self.head((scores.softmax(-1) @ values).transpose(1, 2).flatten(2))[:, 0]


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize(
    ("hide", "check"),
    [
        (lambda scores, padding: scores.masked_fill(padding, -1e4), ""),
        (lambda scores, padding: scores, "padding-unmasked"),
        (lambda scores, padding: scores * ~padding, "padding-unmasked"),
        (lambda scores, padding: scores - 1e4 * ~padding, "mask-inverted"),
    ],
)
def test_attention_that_is_written_by_hand(hide, check, is_mixed):
    model = ByHand(hide)
    loss = torch.autocast("cpu", enabled=is_mixed)(lambda ids, y: cross_entropy(model(ids), y))
    assert found(model, [(padded(), CLASSES)], loss) == check


def test_a_softmax_over_as_many_classes_as_positions_is_no_attention():
    model = nn.Embedding(40, 9)
    assert not found(model, [(padded(),)], lambda ids: model(ids).softmax(-1)[..., 0][REAL].mean())


def test_texts_that_are_packed_with_no_padding():
    model, ids = stock("llama", "CausalLM", eos_token_id=1), torch.randint(3, 39, (3, 9))
    ids[:, 3], ids[0, -3:] = 1, 7
    labels = ids.masked_fill(ids.roll(1, 1) == 1, -100)
    positions = torch.cat([torch.arange(4), torch.arange(5)]).expand(3, -1)
    assert not found(model, [(ids,)] * 2, lambda ids: model(ids, position_ids=positions, labels=labels).loss)
