"""Tiny random models of each family, batches for them, and the comparison with the stock model."""

import copy
from unittest import mock

import torch
import transformers

from lightning_finetune.unpadding import is_unpadded, unpad
from lightning_finetune.unpadding.packing import Packing

PAD = 1
_SHARED = {"vocab_size": 50, "max_position_embeddings": 40, "pad_token_id": PAD, "num_labels": 3}
# Large weights make attention sharp, so that attending to a wrong token shows.
_SHARED["initializer_range"] = 0.3
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
_SPECIAL_IDS = {"bos_token_id": 0, "eos_token_id": 2, "cls_token_id": 0, "sep_token_id": 2}
FAMILIES = {
    "bert": _SIZES,
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24},
    "roberta": _SIZES,
    "xlm-roberta": _SIZES,
    "electra": {**_SIZES, "embedding_size": 8},
    "modernbert": {**_SIZES, **_SPECIAL_IDS, "local_attention": 6, "global_attn_every_n_layers": 2},
}
MASKS = {
    "right": ["111111111111", "111110000000", "100000000000", "111111111000"],
    "left": ["111111111111", "000000011111", "011111111111", "000000000001"],
    "holes": ["110011100111", "100000000011", "010101010100", "111111111111"],
    "empty row": ["111111000000", "000000000000"],
    "full": ["111111111111", "111111111111"],
}


def tiny_model(family="bert", kind="AutoModelForSequenceClassification", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**_SHARED, **FAMILIES.get(family, _SIZES), **settings})
    return getattr(transformers, kind).from_config(config).eval()


def stock_and_unpadded(family="bert", kind="AutoModelForSequenceClassification", **settings):
    stock = tiny_model(family, kind, **settings)
    unpadded = unpad(copy.deepcopy(stock))
    assert is_unpadded(unpadded)
    return stock, unpadded


def without_dropout(model):
    """In train mode, which gradient checkpointing needs."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model.train()


def mask_of(rows):
    return torch.tensor([[int(digit) for digit in row] for row in rows])


def packing_of(rows, device="cpu"):
    real = mask_of(rows).bool()
    return Packing.of(real.to(device), real)


def batch_of(rows=MASKS["right"], device="cpu"):
    mask = mask_of(rows)
    ids = torch.randint(3, 50, mask.shape, generator=torch.Generator().manual_seed(1)).masked_fill(mask == 0, PAD)
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def outputs_and_gradients(model, batch):
    """Each output at the real tokens, and each gradient of a random mix of those outputs."""
    model.zero_grad()
    output = model(**batch)
    real = batch["attention_mask"].bool() if "attention_mask" in batch else ...
    found = {name: output[name] for name in ("logits", "pooler_output") if name in output}
    if "last_hidden_state" in output:
        found["last_hidden_state"] = output.last_hidden_state[real]
    generator = torch.Generator().manual_seed(2)
    sum((each * torch.randn(each.shape, generator=generator).to(each)).sum() for each in found.values()).backward()
    return found | {name: weight.grad for name, weight in model.named_parameters()}


def assert_same(unpadded, stock, batch):
    actual, expected = outputs_and_gradients(unpadded, batch), outputs_and_gradients(stock, batch)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def assert_roughly_same(actual, expected, tolerance):
    """For half precision: the outputs, and all gradients together, relative to their norm."""
    assert actual["logits"].dtype == expected["logits"].dtype
    for names in (["logits"], [name for name in expected if name != "logits"]):
        ours, theirs = (torch.cat([each[name].flatten().float() for name in names]) for each in (actual, expected))
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


def tokens_computed(model, batch):
    """How many positions the first layer norm, that of the embeddings, is given."""
    first = next(module for module in model.modules() if isinstance(module, torch.nn.LayerNorm))
    with mock.patch.object(first, "forward", wraps=first.forward) as forward:  # A hook would get the stock path.
        model(**batch)
    return forward.call_args.args[0].shape[:2].numel()
