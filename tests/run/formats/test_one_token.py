"""A file whose last layers compute one token, against the stock model."""

import onnx
import pytest
import torch

from lightning_finetune import export_model, load_model, load_torchscript
from lightning_finetune.export.model.copying import OperatorWatch
from lightning_finetune.models.classifiers import NativeClassifier, Pooling, TextClassifier
from lightning_finetune.run.formats.one_token import cut_to_one_token, layers_for_one_token
from tests.export.models import assert_agrees, load
from tests.unpadding.tiny import FAMILIES, MASKS, batch_of, tiny_model

ROW = tuple(batch_of(["1" * 12]).values())
POOLINGS = {"cls": Pooling(("cls",)), "cls after a prompt": Pooling(("cls",), 2), "last": Pooling(("lasttoken",))}


def classifier(head, family="bert", per_token=False, **settings):
    if head == "native":
        kind = "AutoModelForTokenClassification" if per_token else "AutoModelForSequenceClassification"
        return NativeClassifier(tiny_model(family, kind, **settings), per_token).eval()
    model = TextClassifier(tiny_model(family, "AutoModel", **settings), 16, 3, 0.0, per_token)
    model.pooling = POOLINGS.get(head, Pooling())
    return model.eval()


def batches(*names):
    return [tuple(batch_of(MASKS[name]).values()) for name in names] + [tuple(batch_of(["1"]).values())]


@pytest.mark.parametrize(
    ("head", "family"), [*(("native", each) for each in FAMILIES), *((each, "bert") for each in POOLINGS)]
)
def test_the_three_layers_after_the_last_attention_need_one_token(head, family):
    model, cut = classifier(head, family), classifier(head, family)
    layers = layers_for_one_token(model, ROW)
    assert len(layers) == 3 and all(".1." in name for name in layers)
    cut_to_one_token(cut, layers, is_trial=True)
    for inputs in batches(*MASKS):
        torch.testing.assert_close(cut(*inputs), model(*inputs))


@pytest.mark.parametrize(
    ("head", "family", "settings"),
    [
        ("mean", "bert", {}),
        ("cls", "bert", {"per_token": True}),
        ("native", "bert", {"per_token": True}),
        ("native", "modernbert", {"classifier_pooling": "mean"}),
        ("native", "llama", {}),
        ("native", "albert", {}),
    ],
)
def test_nothing_is_cut_where_other_tokens_are_read_or_layers_are_shared(head, family, settings):
    assert layers_for_one_token(classifier(head, family, **settings), ROW) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "family", "suffix"),
    [*(("cls", "bert", each) for each in ("pt", "onnx", "pt2")), ("native", "distilbert", "onnx")],
)
def test_the_file_is_cut_and_verified_against_the_plain_model(head, family, suffix, tmp_path):
    model, path, widths = classifier(head, family), tmp_path / f"model.{suffix}", set()
    layers = layers_for_one_token(model, ROW)
    cut_to_one_token(model, layers)
    assert export_model(model, path, ROW).route == ("trace" if suffix == "pt" else "torch.export")
    model.encoder.get_submodule(layers[0]).register_forward_hook(lambda _, args, out: widths.add(out.size(1)))
    # Where all keys are masked, torch attends to none and ONNX to all. Only our pooling reads nothing of such a row.
    assert_agrees(path, model, batches("right", "left", "holes", *["empty row"] * (head == "cls")))
    assert widths == {1, 12}
    if suffix == "onnx":
        operators = [node.op_type for node in onnx.load(path).graph.node]
        assert "Softmax" in operators and "IsNaN" not in operators
        assert load(path)(*batches("empty row")[0])[0].isfinite().all()


def test_a_run_ships_the_cut_file_and_it_trains_on_as_the_model_would(command, bare):
    run = command(*bare, "model.head=native", "trainer.max_steps=1", "export.formats=[torchscript]")
    archive, model = load_torchscript(run.folder / "model/model.pt").eval(), load_model(run.folder)
    ids, mask = batches("right")[0]
    calls = []
    with torch.no_grad(), OperatorWatch(lambda schema, args, _: calls.append((schema.name, args))):
        archive(ids % 20, mask)
    assert [args[0].size(1) for name, args in calls if name == "aten::gelu"] == [12, 1]
    archive(ids % 20, mask).square().sum().backward()
    model(ids % 20, mask).square().sum().backward()
    ours, theirs = ({name: weight.grad for name, weight in each.named_parameters()} for each in (archive, model))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
