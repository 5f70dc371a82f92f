"""Whatever reads the hidden states at padding gets the stock model's result, or an error."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F

from lightning_finetune import FineTuneWarning, GradientError
from lightning_finetune.unpadding import is_unpadded, unpad
from tests.unpadding.tiny import MASKS, batch_of, stock_and_unpadded, tiny_model, tokens_computed

pytestmark = pytest.mark.filterwarnings("error::lightning_finetune.FineTuneWarning")
REAL_TOKENS = batch_of()["attention_mask"].sum()


def loss_and_gradients(model, *args, **kwargs):
    loss = model(*args, **kwargs).loss
    return loss, torch.autograd.grad(loss, model.get_input_embeddings().weight)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("bert", "AutoModelForMaskedLM"),
        ("modernbert", "AutoModelForMaskedLM"),
        ("distilbert", "AutoModelForTokenClassification"),
    ],
)
def test_labels_at_padding_take_the_stock_path_and_ignored_ones_do_not(family, kind):
    stock, unpadded = stock_and_unpadded(family, kind)
    batch = batch_of()
    counted = batch | {"labels": batch["input_ids"] % 3}
    ignored = batch | {"labels": counted["labels"].masked_fill(batch["attention_mask"] == 0, -100)}
    with pytest.warns(FineTuneWarning, match="labels at padding"):
        for each in (ignored, counted):
            actual, expected = (loss_and_gradients(model, **each) for model in (unpadded, stock))
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert tokens_computed(unpadded, ignored) == REAL_TOKENS


def test_labels_are_seen_by_position_and_through_peft():
    stock, unpadded = stock_and_unpadded(kind="AutoModelForTokenClassification")
    ids, mask = batch_of().values()
    expected = stock(ids, mask, labels=ids % 3).loss
    with pytest.warns(FineTuneWarning, match="labels at padding"):
        torch.testing.assert_close(unpadded(ids, mask, None, None, None, ids % 3).loss, expected)
    adapted = peft.get_peft_model(unpadded, peft.LoraConfig(task_type="TOKEN_CLS", r=2)).eval()
    torch.testing.assert_close(adapted(ids, mask, labels=ids % 3).loss, expected)


def test_adapters_that_are_chosen_row_by_row_take_the_stock_path():
    stock = peft.get_peft_model(tiny_model(), peft.LoraConfig(r=2, init_lora_weights=False)).eval()
    batch = batch_of() | {"adapter_names": ["default", "__base__", "__base__", "default"]}
    unpadded = unpad(copy.deepcopy(stock))
    with pytest.warns(FineTuneWarning, match="hook"):
        torch.testing.assert_close(unpadded(**batch).logits, stock(**batch).logits)


class Own(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.encoder, self.head, self.dropout = tiny_model(kind="AutoModel"), head, torch.nn.Dropout()

    def forward(self, batch):
        mask = batch.pop("attention_mask")
        hidden = self.encoder(**batch, attention_mask=mask).last_hidden_state
        return {"result": self.head(self.dropout(hidden), mask[..., None])}


@pytest.mark.parametrize("head", [lambda hidden, mask: hidden.mean(1), lambda hidden, mask: hidden.roll(-1, 1)])
def test_a_head_that_reads_the_padding_takes_the_stock_path(head):
    stock = Own(head).eval()
    unpadded = unpad(copy.deepcopy(stock))
    with torch.inference_mode():
        unpadded(batch_of(MASKS["full"]))
        with pytest.warns(FineTuneWarning, match="depend on the hidden states at padding"):
            torch.testing.assert_close(unpadded(batch_of()), stock(batch_of()))
    assert not is_unpadded(unpadded)


@pytest.mark.parametrize("head", [lambda hidden, mask: (hidden * mask).sum(1), lambda hidden, mask: hidden.tanh()])
def test_a_head_that_does_not_stays_unpadded_and_its_trial_leaves_no_trace(head):
    model, results = unpad(Own(head)).train(), []
    for _ in range(2):
        torch.manual_seed(0)
        results.append((model(batch_of()), torch.rand(1)))
    torch.testing.assert_close(*results)
    assert tokens_computed(model, {"batch": batch_of()}) == REAL_TOKENS


def test_a_loss_outside_the_model_that_reads_the_padding_raises():
    _, unpadded = stock_and_unpadded(kind="AutoModelForTokenClassification")
    batch = batch_of()
    labels = torch.zeros_like(batch["input_ids"])
    F.cross_entropy(unpadded(**batch).logits.mT, labels.masked_fill(batch["attention_mask"] == 0, -100)).backward()
    with pytest.raises(GradientError, match="BertModel at padding"):
        F.cross_entropy(unpadded(**batch).logits.mT, labels).backward()
