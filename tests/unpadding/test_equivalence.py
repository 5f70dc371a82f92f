"""With dropout off, an unpadded model gives the stock model's outputs and gradients."""

import copy

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_finetune.unpadding import attention_cpu, encoder, is_unpadded, unpad
from lightning_finetune.unpadding.attention import attend_padded
from tests.unpadding.tiny import (
    FAMILIES,
    MASKS,
    assert_roughly_same,
    assert_same,
    batch_of,
    outputs_and_gradients,
    stock_and_unpadded,
    tiny_model,
    tokens_computed,
    without_dropout,
)

pytestmark = pytest.mark.filterwarnings("error::lightning_finetune.FineTuneWarning")
each_family = pytest.mark.parametrize("family", FAMILIES)


@each_family
@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForSequenceClassification"])
@pytest.mark.parametrize("mask", MASKS)
def test_outputs_and_gradients(family, kind, mask):
    stock, unpadded = stock_and_unpadded(family, kind)
    assert_same(unpadded, stock, batch_of(MASKS[mask]))


@each_family
@pytest.mark.parametrize("mask", MASKS)
def test_the_kernel_for_accelerators(family, mask, monkeypatch):
    monkeypatch.setattr(encoder, "kernels_for", lambda device, dtype: [attend_padded])
    stock, unpadded = stock_and_unpadded(family)
    assert_same(unpadded, stock, batch_of(MASKS[mask]))


@each_family
def test_only_real_tokens_are_computed(family):
    stock, unpadded = stock_and_unpadded(family)
    batch = batch_of()
    assert tokens_computed(unpadded, batch) == batch["attention_mask"].sum() < tokens_computed(stock, batch)


@each_family
def test_no_mask(family):
    stock, unpadded = stock_and_unpadded(family, "AutoModel")
    assert_same(unpadded, stock, {"input_ids": batch_of()["input_ids"]})


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "electra"])
def test_token_types(family):
    stock, unpadded = stock_and_unpadded(family)
    batch = batch_of(MASKS["holes"])
    assert_same(unpadded, stock, {**batch, "token_type_ids": batch["input_ids"] % 2})


@each_family
def test_given_positions_and_embeddings(family):
    stock, unpadded = stock_and_unpadded(family)
    batch = batch_of(MASKS["left"])
    assert_same(unpadded, stock, {**batch, "position_ids": 2 * torch.arange(12)[None] + 3})
    embedded = stock.get_input_embeddings()(batch["input_ids"]).detach()
    assert_same(unpadded, stock, {"inputs_embeds": embedded, "attention_mask": batch["attention_mask"]})


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.int32])
def test_mask_of_any_dtype(dtype):
    stock, unpadded = stock_and_unpadded()
    batch = batch_of()
    assert_same(unpadded, stock, {**batch, "attention_mask": batch["attention_mask"].to(dtype)})


@each_family
def test_positional_arguments_and_tuples(family):
    stock, unpadded = stock_and_unpadded(family, "AutoModel")
    ids, mask = batch_of().values()
    actual, expected = (model(ids, mask, return_dict=False) for model in (unpadded, stock))
    assert isinstance(actual, tuple)
    torch.testing.assert_close(actual[0][mask.bool()], expected[0][mask.bool()], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(actual[1:], expected[1:], atol=1e-4, rtol=1e-4)
    assert not actual[0][mask == 0].any()


def test_modernbert_with_mean_pooling():
    stock, unpadded = stock_and_unpadded("modernbert", classifier_pooling="mean")
    assert_same(unpadded, stock, batch_of(MASKS["left"]))


@each_family
def test_eager_attention(family):
    stock, unpadded = stock_and_unpadded(family, attn_implementation="eager")
    assert_same(unpadded, stock, batch_of())


@each_family
@pytest.mark.parametrize("unpad_first", [True, False])
def test_peft(family, unpad_first):
    def with_adapters(model):
        torch.manual_seed(3)
        config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    stock = with_adapters(tiny_model(family))
    unpadded = with_adapters(unpad(tiny_model(family))) if unpad_first else unpad(with_adapters(tiny_model(family)))
    batch = batch_of()
    assert is_unpadded(unpadded)
    assert tokens_computed(unpadded, batch) == batch["attention_mask"].sum()
    assert_same(unpadded, stock, batch)
    torch.testing.assert_close(unpadded.merge_and_unload()(**batch).logits, stock(**batch).logits, atol=1e-4, rtol=1e-4)


def test_peft_around_an_encoder_without_pooler():
    stock = tiny_model(kind="AutoModel")
    stock.pooler = None
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    unpadded = peft.get_peft_model(unpad(copy.deepcopy(stock)), copy.deepcopy(config)).eval()
    stock = peft.get_peft_model(stock, config).eval()
    stock.load_state_dict(unpadded.state_dict())
    assert tokens_computed(unpadded, batch_of()) == batch_of()["attention_mask"].sum()
    assert_same(unpadded, stock, batch_of())


@each_family
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize(("reentrant", "mask"), [(True, "right"), (True, "holes"), (False, "holes")])
def test_gradient_checkpointing(family, reentrant, mask):
    stock, unpadded = stock_and_unpadded(family)
    checkpointed = copy.deepcopy(unpadded).train()
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batch = batch_of(MASKS[mask])

    # With dropout on, the replay must draw the masks of the first pass.
    results = []
    for model in (checkpointed, unpadded.train()):
        torch.manual_seed(4)
        results.append(outputs_and_gradients(model, batch_of(MASKS["holes"])))
    torch.testing.assert_close(*results)
    assert_same(without_dropout(checkpointed), without_dropout(stock), batch)


@each_family
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.1), (torch.float16, 0.02)])
def test_autocast(family, dtype, tolerance):
    stock, unpadded = stock_and_unpadded(family, initializer_range=0.1)
    with torch.autocast("cpu", dtype):
        actual, expected = (outputs_and_gradients(model, batch_of(MASKS["left"])) for model in (unpadded, stock))
    assert_roughly_same(actual, expected, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.1), (torch.float64, 1e-6)])
def test_cast_weights(dtype, tolerance):
    stock = tiny_model(initializer_range=0.1).to(dtype)
    unpadded = unpad(copy.deepcopy(stock))
    assert_roughly_same(*(outputs_and_gradients(model, batch_of()) for model in (unpadded, stock)), tolerance)


def test_training_after_inference_mode():
    stock, unpadded = stock_and_unpadded()
    with torch.inference_mode():
        torch.testing.assert_close(unpadded(**batch_of()).logits, stock(**batch_of()).logits, atol=1e-4, rtol=1e-4)
    assert_same(unpadded, stock, batch_of())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["roberta", "modernbert"])
def test_any_mask(family, monkeypatch):
    monkeypatch.setattr(attention_cpu, "_group_rows", attention_cpu._group_rows.__wrapped__)
    stock, unpadded = stock_and_unpadded(family)
    masks = st.integers(1, 14).flatmap(
        lambda n: st.lists(st.text("01", min_size=n, max_size=n), min_size=1, max_size=4)
    )

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(masks)
    def check(rows):
        expected = outputs_and_gradients(stock, batch_of(rows))
        for padding_per_group in (30, 10**6):
            monkeypatch.setattr(attention_cpu, "_PADDING_PER_GROUP", padding_per_group)
            torch.testing.assert_close(outputs_and_gradients(unpadded, batch_of(rows)), expected, atol=1e-4, rtol=1e-4)

    check()


@each_family
def test_filler_after_the_last_row_changes_nothing(family):
    stock, unpadded = stock_and_unpadded(family)
    batch = batch_of(MASKS["left"] + 5 * MASKS["right"])
    assert tokens_computed(unpadded, batch) == 168  # 164 real tokens and 3 first positions, rounded up
    assert_same(unpadded, stock, batch)


def test_a_second_derivative_raises_and_never_leaves_out_attention():
    stock, unpadded = stock_and_unpadded(attn_implementation="eager")
    expected, actual = (
        torch.autograd.grad(model(**batch_of()).logits.sum(), list(model.parameters()), create_graph=True)
        for model in (stock, unpadded)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(actual[0].square().sum(), unpadded.get_input_embeddings().weight)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_layers_that_are_compiled_one_by_one():
    stock, unpadded = stock_and_unpadded()
    for layer in unpadded.bert.encoder.layer:
        layer.compile(backend="aot_eager")
    for mask in ("right", "left"):
        assert_same(unpadded, stock, batch_of(MASKS[mask]))
    assert tokens_computed(unpadded, batch_of()) == batch_of()["attention_mask"].sum()


def test_the_operators_of_a_step_do_not_grow_with_its_rows():
    unpadded = stock_and_unpadded()[1].train()
    counts = []
    for copies in (2, 20):
        with torch.profiler.profile() as profile:
            unpadded(**batch_of(copies * MASKS["right"])).logits.sum().backward()
        counts.append(sum(event.count for event in profile.key_averages() if "mm" in event.key))
    assert counts[0] == counts[1]
