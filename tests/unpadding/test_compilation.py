"""A compiled training call is the eager one, or gives way to it."""

import copy
import pickle

import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader

from lightning_finetune import FineTuneModule, FineTuneWarning, GradientCollector, GradientError
from lightning_finetune.run.training import CompileTraining
from lightning_finetune.unpadding import encoder
from lightning_finetune.unpadding.attention import attend_flash, attend_padded
from lightning_finetune.unpadding.installation import compiled_for_training
from lightning_finetune.unpadding.packed_call import call_packed, expect_other_sizes
from tests.unpadding.tiny import (
    FAMILIES,
    MASKS,
    assert_roughly_same,
    assert_same,
    batch_of,
    outputs_and_gradients,
    packing_of,
    stock_and_unpadded,
    tokens_computed,
)

pytestmark = pytest.mark.filterwarnings("error::lightning_finetune.FineTuneWarning")
OTHER_SIZES = [MASKS["right"], [row[:9] for row in 3 * MASKS["right"][:3]], MASKS["right"][1:]]


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


@pytest.fixture
def backend(monkeypatch):
    """Puts a function in the place of Inductor, which takes a minute."""

    def use(function):
        stock = torch.compile
        monkeypatch.setattr(
            torch, "compile", lambda code, fullgraph, options: stock(code, fullgraph=fullgraph, backend=function)
        )

    return use


@pytest.fixture
def graphs(backend):
    found = []

    def record(graph, example):
        found.append(graph)
        return graph

    backend(record)
    return found


def seeded_step(model, batch):
    torch.manual_seed(5)
    return outputs_and_gradients(model, batch)


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=() if each == "bert" else pytest.mark.slow) for each in FAMILIES]
)
def test_one_graph_serves_all_sizes_and_drops_what_the_eager_step_drops(family, graphs):
    model = stock_and_unpadded(family)[1].train()
    eager = copy.deepcopy(model)
    with compiled_for_training(model, replay=False):
        for rows in OTHER_SIZES:
            torch.testing.assert_close(seeded_step(model, batch_of(rows)), seeded_step(eager, batch_of(rows)))
    assert len(graphs) == 1 and "lightning_finetune.attention" in graphs[0].code


@pytest.mark.slow
def test_inductor_gives_the_eager_gradients():
    model = stock_and_unpadded(num_hidden_layers=1)[1].train()
    eager = copy.deepcopy(model)
    with compiled_for_training(model, replay=False):
        for rows in [*OTHER_SIZES, MASKS["holes"]]:
            actual, expected = (seeded_step(each, batch_of(rows)) for each in (model, eager))
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_the_padded_kernel_of_accelerators_is_one_graph(graphs, monkeypatch):
    monkeypatch.setattr(encoder, "kernels_for", lambda device, dtype: [attend_padded])
    stock, model = stock_and_unpadded(num_hidden_layers=1)
    with compiled_for_training(model, replay=False):
        for rows in OTHER_SIZES:
            assert_same(model, stock, batch_of(rows))
    assert len(graphs) == 1


@pytest.mark.slow
def test_the_flash_kernel_is_one_graph_with_a_derivative():
    """On the meta device, where only shapes are computed."""
    model = stock_and_unpadded("bert", "AutoModel", num_hidden_layers=1)[1].to("meta", torch.bfloat16).train()
    compiled = torch.compile(call_packed, fullgraph=True, backend="aot_eager")
    for number, rows in enumerate(OTHER_SIZES):
        inputs, packing = batch_of(rows, "meta"), packing_of(rows, "meta")
        expect_other_sizes(inputs, packing)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            compiled(model, inputs, packing, attend_flash).last_hidden_state.sum().backward()
    assert model.encoder.layer[0].attention.self.key.weight.grad is not None


def no_compiler(hidden):
    raise FileNotFoundError("g++")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda hidden: hidden * 1.01, "output differs"),
        (lambda hidden: 2 * hidden - hidden.detach(), "gradients differ"),
        (no_compiler, "FileNotFoundError: g"),
    ],
)
def test_a_fault_gives_one_warning_and_the_eager_step(fault, cause, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda code, **_: lambda *args: fault(code(*args)[0]))
    stock, model = stock_and_unpadded(num_hidden_layers=1)
    with pytest.warns(FineTuneWarning, match=cause) as caught, compiled_for_training(model, replay=False):
        for rows in OTHER_SIZES:
            assert_same(model, stock, batch_of(rows))
    assert sum(each.category is FineTuneWarning for each in caught) == 1


def test_evaluation_copies_and_later_calls_are_eager(graphs):
    stock, model = stock_and_unpadded()
    with compiled_for_training(model, replay=False):
        with torch.no_grad():
            assert tokens_computed(model, batch_of()) < tokens_computed(stock, batch_of())
        assert_same(pickle.loads(pickle.dumps(model)), stock, batch_of())
    assert_same(model, stock, batch_of())
    assert graphs == []


def test_any_other_model_is_compiled_whole_and_the_check_leaves_no_trace(graphs):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 2))
    eager, rows = copy.deepcopy(model), torch.randn(6, 3)
    with compiled_for_training(model, replay=False):
        outputs = []
        for each in (model, eager):
            torch.manual_seed(1)
            outputs.append([each(rows) for _ in range(3)])
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    assert len(graphs) == 1 and "forward" not in vars(model)


class TwoLayers(nn.Module):
    def __init__(self, is_cut):
        super().__init__()
        self.first, self.second, self.is_cut = nn.Linear(3, 4), nn.Linear(4, 2), is_cut

    def forward(self, rows):
        hidden = self.first(rows)
        return self.second(hidden.detach() if self.is_cut else hidden)


def fit_compiled(model):
    callbacks = [GradientCollector(), CompileTraining()]
    trainer = Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, logger=False, enable_checkpointing=False)
    batches = [(torch.randn(6, 3), torch.arange(6) % 2) for _ in range(6)]
    trainer.fit(FineTuneModule(model, nn.CrossEntropyLoss()), DataLoader(batches, batch_size=None))


def test_the_callbacks_do_not_disturb_compiled_steps_and_still_name_a_cut(graphs):
    fit_compiled(TwoLayers(is_cut=False))
    assert len(graphs) == 1
    with pytest.raises(GradientError, match=r"(?s)first\.weight.*detach"):
        fit_compiled(TwoLayers(is_cut=True))


class TwoCalls(nn.Module):
    def __init__(self, events):
        super().__init__()
        self.encoder, self.events = stock_and_unpadded("bert", "AutoModel", num_hidden_layers=1)[1], events

    def forward(self, rows):
        first, second = (self.encoder(**batch_of()).last_hidden_state[:, 0].mean() for _ in range(2))
        self.events.append("both are used")
        return rows[:, :2] * first * second


def test_a_replayed_step_begins_once_however_often_it_calls_the_encoder(monkeypatch):
    events = []
    monkeypatch.setattr("lightning_finetune.run.training._replays", lambda trainer: True)
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", lambda: events.append("outputs are freed"))
    monkeypatch.setattr(torch, "compile", lambda code, **_: lambda *args: events.append("call") or code(*args))
    fit_compiled(TwoCalls(events))
    assert events.count("outputs are freed") == 6
    assert events[-4:] == ["outputs are freed", "call", "call", "both are used"]


@pytest.mark.gpu
def test_replayed_steps_are_the_eager_ones(device):
    if device.type != "cuda":
        pytest.skip("CUDA graphs cannot be simulated")
    model = stock_and_unpadded(initializer_range=0.1)[1].to(device).train()
    eager = copy.deepcopy(model)
    # A graph is warmed up in its first step, recorded in the second and replayed from the third.
    with compiled_for_training(model, replay=True):
        for rows in 4 * OTHER_SIZES[:2]:
            torch.compiler.cudagraph_mark_step_begin()
            with torch.autocast("cuda", torch.float16):
                actual, expected = (seeded_step(each, batch_of(rows, device)) for each in (model, eager))
            assert_roughly_same(actual, expected, 0.03)
