"""What unpad leaves alone, what it refuses, and what copies, files and graphs of an unpadded model hold."""

import copy
import functools
import inspect
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from torch.autograd import forward_ad
from transformers.integrations.neftune import activate_neftune

from lightning_finetune import ConfigError, FineTuneWarning
from lightning_finetune.torchscript import access
from lightning_finetune.unpadding import encoder, is_unpadded, packed_call, remove_unpadding, unpad
from lightning_finetune.unpadding.attention import attend_flash, attend_padded
from lightning_finetune.unpadding.override import override_of
from tests.unpadding.tiny import (
    FAMILIES,
    MASKS,
    assert_same,
    batch_of,
    stock_and_unpadded,
    tiny_model,
    tokens_computed,
)

pytestmark = pytest.mark.filterwarnings("error::lightning_finetune.FineTuneWarning")
REAL_TOKENS = batch_of()["attention_mask"].sum()


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask).logits


class Reader(transformers.BertForQuestionAnswering):
    pass


def is_stock(model):
    return not any("forward" in vars(module) for module in model.modules())


def test_modes_gradients_seeds_and_parameters_stay():
    model = tiny_model().train()
    model.bert.embeddings.eval()
    model.classifier.weight.grad = torch.ones(3, 16)

    def state():
        return (
            [(name, type(module), module.training) for name, module in model.named_modules()],
            [(name, id(weight), id(weight.grad)) for name, weight in model.named_parameters()],
            list(model.state_dict()),
            copy.deepcopy(vars(model.config)),
            inspect.signature(model.bert.forward),
            torch.get_rng_state().tolist(),
        )

    before = state()
    assert unpad(model) is model
    assert is_unpadded(model)
    assert state() == before


def test_removal_from_any_tree():
    tree = torch.nn.ModuleList([tiny_model(), tiny_model("roberta"), torch.nn.Linear(2, 2)])
    assert not is_unpadded(remove_unpadding(tree))
    unpad(unpad(tree))
    assert [is_unpadded(part) for part in tree] == [True, True, False]
    assert is_stock(remove_unpadding(tree))


def test_a_model_that_shares_the_config_stays_stock():
    stock = tiny_model()
    unpad(type(stock)(stock.config))
    assert_same(stock, tiny_model(), batch_of())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_unpadded_and_uses_its_own_weights(duplicate):
    stock, original = stock_and_unpadded()
    duplicated = duplicate(original)
    for weight in remove_unpadding(original).parameters():
        weight.detach().zero_()
    assert tokens_computed(duplicated, batch_of()) == REAL_TOKENS
    assert_same(duplicated, stock, batch_of())


@pytest.mark.slow
def test_a_new_process_imports_no_transformers_and_runs_a_pickle(tmp_path):
    stock, unpadded = stock_and_unpadded()
    path = tmp_path / "model.pickle"
    path.write_bytes(pickle.dumps((unpadded, batch_of(), stock(**batch_of()).logits.detach())))
    program = """
import pickle, sys, torch, lightning_finetune.unpadding
assert "transformers" not in sys.modules
model, batch, logits = pickle.load(open(sys.argv[1], "rb"))
assert lightning_finetune.unpadding.is_unpadded(model)
torch.testing.assert_close(model(**batch).logits, logits, atol=1e-4, rtol=1e-4)
"""
    subprocess.run([sys.executable, "-c", program, path], check=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_save_pretrained_writes_the_stock_files(family, tmp_path):
    files = []
    for name, model in zip(("stock", "unpadded"), stock_and_unpadded(family), strict=True):
        model.save_pretrained(tmp_path / name)
        files.append({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()})
    assert files[0] == files[1]
    assert is_stock(transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "unpadded"))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_trace_holds_the_stock_graph():
    stock, unpadded = (access.trace(Logits(model), tuple(batch_of().values())) for model in stock_and_unpadded())
    kinds = [[node.kind() for node in each.inlined_graph.nodes()] for each in (unpadded, stock)]
    assert kinds[0] == kinds[1]
    other = batch_of(["1111100", "0011111"]).values()
    torch.testing.assert_close(unpadded(*other), stock(*other))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")
@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_holds_the_stock_graph(strict):
    stock, unpadded = stock_and_unpadded(kind="AutoModel", num_hidden_layers=1)
    exported = torch.export.export(unpadded, (), batch_of(), strict=strict).module()
    other = batch_of(MASKS["holes"])
    torch.testing.assert_close(exported(**other).last_hidden_state, stock(**other).last_hidden_state)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_onnx_holds_the_stock_graph():
    stock, unpadded = (Logits(model).eval() for model in stock_and_unpadded(num_hidden_layers=1))
    exported = torch.onnx.export(unpadded, tuple(batch_of().values()), dynamo=True, verbose=False)
    other = batch_of(MASKS["holes"]).values()
    torch.testing.assert_close(exported(*other)[0], stock(*other), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: torch.nn.Linear(2, 2), "none of transformers' encoders BertModel"),
        (lambda: tiny_model("albert"), "none of transformers' encoders BertModel"),
        (lambda: tiny_model(is_decoder=True), "decoder"),
        (lambda: tiny_model(chunk_size_feed_forward=2), "chunk_size_feed_forward"),
        (lambda: tiny_model(kind="AutoModelForQuestionAnswering"), "question answering"),
        (lambda: Reader(tiny_model().config), "question answering"),
    ],
)
def test_other_models_stay_stock_with_one_warning(build, reason):
    model = build()
    with pytest.warns(FineTuneWarning, match=reason) as caught:
        assert unpad(model) is model
    assert len(caught) == 1
    assert is_stock(model)


def test_a_forward_that_another_tool_set_is_kept():
    model = tiny_model(kind="AutoModel")
    model.forward = theirs = lambda **inputs: None
    with pytest.warns(FineTuneWarning, match="replaced its forward"):
        remove_unpadding(unpad(model))
    assert model.forward is theirs


def test_a_wrapper_that_another_tool_adds_later_is_seen_through_and_kept():
    stock, model = stock_and_unpadded(kind="AutoModel")
    ours = model.forward
    model.forward = theirs = functools.wraps(ours)(lambda **inputs: ours(**inputs))
    remove_unpadding(copy.deepcopy(model))
    assert is_unpadded(unpad(model))
    assert tokens_computed(model, batch_of()) == REAL_TOKENS
    assert not is_unpadded(remove_unpadding(model))
    assert model.forward is theirs
    assert model(**batch_of()).last_hidden_state.equal(stock(**batch_of()).last_hidden_state)


@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForMaskedLM"])
def test_a_copy_made_after_accelerates_prepare_is_unpadded_and_uses_its_own_weights(kind):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    stock, model = stock_and_unpadded(kind=kind)
    AcceleratorState._reset_state(reset_partial_state=True)  # transformers' Trainer leaves one behind.
    try:
        accelerator = Accelerator(mixed_precision="bf16", cpu=True)
        duplicate = copy.deepcopy(accelerator.prepare(model))
        before = model(**batch_of())[0]
        torch.nn.init.normal_(model.get_input_embeddings().weight)
        assert duplicate(**batch_of())[0].equal(before) and not model(**batch_of())[0].equal(before)
        assert inspect.signature(duplicate.forward) == inspect.signature(stock.forward)
        duplicate = accelerator.unwrap_model(duplicate, keep_fp32_wrapper=False)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert tokens_computed(duplicate, batch_of()) == REAL_TOKENS
    assert remove_unpadding(duplicate)(**batch_of())[0].equal(stock(**batch_of())[0])
    assert is_unpadded(model) and not is_unpadded(duplicate)


def test_a_hook_on_a_layer_gets_the_padded_batch():
    seen = []
    stock, unpadded = stock_and_unpadded()
    with pytest.warns(FineTuneWarning, match="a hook on one of its layers"):
        for model in (stock, unpadded):
            with model.bert.encoder.layer[0].register_forward_hook(lambda _, inputs, output: seen.append(output)):
                model(**batch_of())
    torch.testing.assert_close(*seen)
    unpadded.enable_input_require_grads()
    assert tokens_computed(unpadded, batch_of()) == REAL_TOKENS


def test_a_name_is_not_a_model():
    with pytest.raises(ConfigError, match="not a str"):
        unpad("bert-base-uncased")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"attention_mask": torch.ones(4, 1, 12, 12).tril().log()}, "not of shape"),
        ({"attention_mask": batch_of()["attention_mask"] * 2}, "other than 0 and 1"),
        ({"attention_mask": None, "position_ids": torch.arange(12)[None] % 6}, "already packed"),
        ({"output_attentions": True}, "output_attentions"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        (batch_of(MASKS["empty row"]), "no real token"),
    ],
)
def test_other_calls_take_the_stock_path_with_one_warning(change, reason):
    stock, unpadded = stock_and_unpadded(kind="AutoModel", attn_implementation="eager")
    batch = {**batch_of(), **change}
    with pytest.warns(FineTuneWarning, match=reason) as caught:
        warnings.simplefilter("always")
        outputs = [unpadded(**batch) for _ in range(2)]
    assert len(caught) == 1
    torch.testing.assert_close(dict(outputs[1]), dict(stock(**batch)))
    assert tokens_computed(unpadded, batch_of()) == REAL_TOKENS


def gradients_of_each_row(model):
    def loss(weights, ids):
        return torch.func.functional_call(model, weights, ids[None]).logits.sum()

    of_rows = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0), randomness="different")
    return of_rows(dict(model.named_parameters()), batch_of()["input_ids"])


def forward_derivative(model):
    with forward_ad.dual_level():
        embedded = forward_ad.make_dual(*torch.randn(2, 4, 12, 16))
        logits = model(inputs_embeds=embedded, attention_mask=batch_of()["attention_mask"]).logits
        return forward_ad.unpack_dual(logits).tangent


@pytest.mark.parametrize("transform", [gradients_of_each_row, forward_derivative])
def test_transforms_take_the_stock_path_with_one_warning(transform):
    def seeded(model):
        torch.manual_seed(0)
        return transform(model.train())

    stock, unpadded = stock_and_unpadded(attn_implementation="eager")
    with pytest.warns(FineTuneWarning, match="torch.func") as caught:
        results = [seeded(unpadded) for _ in range(2)]
    assert sum(each.category is FineTuneWarning for each in caught) == 1
    torch.testing.assert_close(results[1], seeded(stock))
    assert tokens_computed(unpadded, batch_of()) == REAL_TOKENS


def test_neftune_keeps_the_size_of_its_noise():
    def logits(model):
        torch.manual_seed(0)
        return model.train()(**batch_of()).logits

    stock, unpadded = stock_and_unpadded(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    for model in (stock, unpadded):
        activate_neftune(model, 5.0)
    with pytest.warns(FineTuneWarning, match="NEFTune"):
        torch.testing.assert_close(logits(unpadded), logits(stock))
    assert tokens_computed(unpadded.eval(), batch_of()) == REAL_TOKENS


def test_wrong_inputs_get_the_stock_errors():
    _, unpadded = stock_and_unpadded()
    with pytest.raises(ValueError, match="exactly one of"):
        unpadded()
    with pytest.raises(ValueError, match="exactly one of"):
        unpadded(**batch_of(), inputs_embeds=torch.zeros(4, 12, 16))


def test_an_attention_module_that_is_added_later_cannot_mix_rows():
    stock, unpadded = stock_and_unpadded()
    unpadded.bert.encoder.layer[1] = copy.deepcopy(stock.bert.encoder.layer[1])
    with pytest.raises(RuntimeError):
        unpadded(**batch_of())
    assert_same(unpad(unpadded), stock, batch_of())


def test_the_self_check_catches_a_layer_that_mixes_positions():
    model = tiny_model()
    model.bert.embeddings.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    with pytest.warns(FineTuneWarning, match="differs from the stock model") as caught:
        unpad(model)
    assert len(caught) == 1
    assert is_stock(model)


def test_the_self_check_catches_wrong_positions(monkeypatch):
    monkeypatch.setattr(packed_call, "_positions", lambda embeddings, inputs, packing: packing.columns[None])
    with pytest.warns(FineTuneWarning, match="differs from the stock model"):
        assert not is_unpadded(unpad(tiny_model("roberta")))


def test_a_flash_kernel_that_cannot_run_gives_way_with_one_warning(monkeypatch):
    monkeypatch.setattr(encoder, "kernels_for", lambda device, dtype: [attend_flash, attend_padded])
    with pytest.warns(FineTuneWarning, match="does without flash attention") as caught:
        stock, unpadded = stock_and_unpadded()
    assert len(caught) == 1
    assert_same(unpadded, stock, batch_of())


def test_weights_that_come_later_are_checked_in_the_first_call():
    stock = tiny_model("modernbert")
    unpadded = unpad(copy.deepcopy(stock).to("meta")).to_empty(device="cpu")
    for ours, theirs in zip(*([*each.parameters(), *each.buffers()] for each in (unpadded, stock)), strict=True):
        ours.detach().copy_(theirs)
    assert not unpadded.model.forward.trusted
    assert_same(unpadded, stock, batch_of())
    assert unpadded.model.forward.trusted["cpu"] is not None


def test_the_hugging_face_trainer_learns_the_same(tmp_path):
    batch = batch_of()
    rows = [{**{name: each[row] for name, each in batch.items()}, "labels": row % 3} for row in range(4)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, optim="sgd", learning_rate=0.5, use_cpu=True, save_strategy="no", disable_tqdm=True
    )
    stock, unpadded = stock_and_unpadded(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    for model in (stock, unpadded):
        transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert not stock.classifier.weight.equal(tiny_model().classifier.weight)
    torch.testing.assert_close(unpadded.state_dict(), stock.state_dict(), atol=1e-4, rtol=1e-4)


def test_a_function_mode_sees_as_many_operations_for_many_rows_as_for_few():
    class Counter(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += 1
            return function(*args, **(kwargs or {}))

    unpadded = stock_and_unpadded()[1].train()
    counts = []
    for batch in (batch_of(), batch_of(5 * MASKS["right"])):
        with Counter() as counter:
            unpadded(**batch)
        counts.append(counter.count)
    assert counts[0] == counts[1] > 0


def test_a_pickle_holds_none_of_the_internals():
    states = [override_of(part).__getstate__() for part in stock_and_unpadded()[1].modules() if override_of(part)]
    assert {name for state in states for name in state} == {"module", "removed", "trusted"}
