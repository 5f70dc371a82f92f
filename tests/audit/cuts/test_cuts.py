"""Each way to lose a gradient is named, and what only looks like one is left alone."""

import copy
from functools import cache

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_finetune import FineTuneWarning, GradientCollector, GradientError, Penalty, Regularize
from lightning_finetune.torchscript import access
from tests.training import (
    MOMENTUM,
    SIZE,
    Manual,
    Own,
    Through,
    assert_same,
    by_hand,
    examples,
    fit,
    linear,
    loss_of,
    network,
    no_warning,
    update_average,
)


def around_part(function, **attributes):
    return network(lambda: Through(function, part=linear(), **attributes))


def assign_into(self, x):
    result = torch.zeros_like(x)
    result[:, :2].copy_(self.part(x)[:, :2].data)
    return x + result


def fill_once(self, x):
    if self.table is None:
        self.table = self.part(torch.ones(SIZE))
    return x + self.table


CUTS = {
    "no_grad": (lambda self, x: x + torch.no_grad()(self.part)(x), r"'net.middle.part' ran under torch.no_grad\(\)"),
    "inference": (lambda self, x: x + torch.inference_mode()(self.part)(x), "ran under torch.inference_mode"),
    "detach": (lambda self, x: x + self.part(x).tanh().detach(), r"`detach` \(test_cuts.py:\d+\)"),
    "detach_": (lambda self, x: x + self.part(x).tanh().detach_(), "`detach`"),
    "new leaf": (lambda self, x: x + self.part(x).detach().requires_grad_(), "`detach`"),
    "constructor": (lambda self, x: x + nn.Parameter(self.part(x)), "`Parameter`"),
    "legacy": (lambda self, x: x + torch.autograd.Variable(self.part(x).data), "`data`"),
    "deepcopy": (lambda self, x: x + copy.deepcopy(self.part)(x), "`data`"),
    "data": (assign_into, "`data`"),
    "item": (lambda self, x: x * self.part(x).mean().item(), "`item`"),
    "int": (lambda self, x: x * int(self.part(x).sum()), "`int`"),
    "fill value": (lambda self, x: x * torch.full_like(x, self.part(x).sum().detach()), "`detach`"),
    "numpy": (lambda self, x: x + torch.from_numpy(self.part(x).detach().numpy()), "`detach`"),
    "list": (lambda self, x: x + torch.tensor(self.part(x).tolist()), "`tolist`"),
    "argmax": (lambda self, x: x * self.part(x).argmax(1, keepdim=True), "`argmax`"),
    "comparison": (lambda self, x: x * (self.part(x) > 0), "`gt`"),
    "round": (lambda self, x: x + self.part(x).round(), r"round\(\), whose gradient is always zero"),
    "checkpoint": (lambda self, x: x + checkpoint(self.part, x.detach(), use_reentrant=True), "use_reentrant=False"),
}
SOUND = {
    "never called": lambda self, x: x,
    "result dropped": lambda self, x: (x, self.part(x))[0],
    "lends its type": lambda self, x: x.type_as(self.part.bias).to(self.part.bias) + torch.zeros_like(self.part.bias),
    "lends its device": lambda self, x: x + self.part.bias.new_tensor(1) + self.part.bias.data.new(1).zero_(),
    "stop gradient on one path": lambda self, x: self.part(x) * self.part(x).detach(),
    "straight through": lambda self, x: (y := self.part(x)) + (y.round() - y).detach(),
    "reentrant checkpoint": lambda self, x: checkpoint(self.part, x, use_reentrant=True),
    "checkpoint": lambda self, x: checkpoint(self.part, x, use_reentrant=False),
    "vmap": lambda self, x: torch.vmap(self.part)(x),
    "some batches": lambda self, x: self.part(x) if x[0, 0] > 0 else x,
    "keeps its output": lambda self, x: setattr(self, "seen", self.part(x)) or self.seen,
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("kind", [Own, Manual])
@pytest.mark.parametrize("cut", CUTS)
def test_a_cut_is_named_at_the_end_of_a_short_fit(cut, kind):
    function, cause = CUTS[cut]
    model = around_part(function)
    with pytest.raises(GradientError, match=cause) as error:
        fit(kind(model), examples(1), GradientCollector())
    assert "'net.middle.part." in str(error.value)
    assert 'Unfreeze({"net.middle.part.*": None})' in str(error.value)
    assert 'GradientCollector(ignore=["net.middle.part.*"])' in str(error.value)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("case", SOUND)
def test_sound_models_train_quietly(case):
    model = around_part(SOUND[case])
    with no_warning():
        fit(Own(model), examples(), GradientCollector(), validate=True)
    assert_same(model, by_hand(around_part(SOUND[case]), examples()), 0)


def test_state_that_both_validation_and_training_update_is_no_cache():
    watched, stock = (around_part(lambda self, x: update_average(self, self.part(x))) for _ in range(2))
    with no_warning():
        fit(Own(watched), examples(), GradientCollector(), validate=True)
    fit(Own(stock), examples(), validate=True)
    assert_same(watched, stock, 0)


class Scripted(nn.Module):
    def __init__(self, detaches):
        super().__init__()
        self.detaches = detaches
        self.part, self.norm, self.dropout = linear(), nn.BatchNorm1d(SIZE), nn.Dropout()

    def forward(self, x):
        return self.dropout(self.norm(x + self.part(x).detach() if self.detaches else x))


def test_a_cut_inside_torchscript_is_told_from_an_unused_part():
    with pytest.raises(GradientError, match=r"(?s)'net.middle.part.weight'.*'net.middle' is TorchScript"):
        fit(Own(network(lambda: access.script(Scripted(detaches=True)))), examples(), GradientCollector())
    models = []
    for callbacks in ([GradientCollector()], []):
        models.append(network(lambda: access.script(Scripted(detaches=False))))
        with no_warning():
            fit(Own(models[-1]), examples(), *callbacks)
    assert_same(*models, 0)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight, value: setattr(weight, "data", value),
        lambda weight, value: weight.data.copy_(value.detach()),
        torch.no_grad()(lambda weight, value: weight.copy_(value)),
    ],
)
def test_a_part_that_only_writes_another_parts_weight(write):
    def generate(self, x):
        write(self.target.bias, self.part(torch.ones(SIZE)))
        return self.target(x)

    with pytest.raises(GradientError, match=r"'net.middle.part.weight' and 1 more"):
        fit(Own(around_part(generate, target=linear())), examples(), GradientCollector())


def test_a_penalty_does_not_hide_a_cut():
    with pytest.raises(GradientError, match="detach"):
        fit(Own(around_part(CUTS["detach"][0])), examples(), Regularize({"*": Penalty(l2=1)}), GradientCollector())


def test_a_cut_that_begins_within_an_epoch_is_found():
    def from_the_fifth_step(self, x):
        self.calls += 1
        return x + (self.part(x).detach() if self.calls >= 5 else self.part(x))

    def build():
        return Own(around_part(from_the_fifth_step, calls=0))

    with pytest.raises(GradientError, match=r"(?s)detach.*in 20 steps"):
        fit(build(), examples(30), GradientCollector(), max_epochs=1)
    with pytest.warns(FineTuneWarning, match=r"(?s)detach.*in 4 steps"):
        fit(build(), examples(9), GradientCollector(), max_epochs=1)


def test_a_loss_without_a_graph():
    class Detached(Own):
        def training_step(self, batch):
            return {"loss": torch.tensor(loss_of(self.net, batch).item())}

    with pytest.raises(GradientError, match=r"(?s)and 3 more are trainable.*`item`"):
        fit(Detached(network()), examples(), GradientCollector())


@pytest.mark.parametrize("validate", [False, True])
def test_a_cached_function_of_weights_names_the_attribute(validate):
    with pytest.raises(GradientError, match=r"'net.middle.table' was computed from trainable weights"):
        fit(Own(around_part(fill_once, table=None)), examples(), GradientCollector(), validate=validate)


def test_a_cache_in_a_closure_that_validation_filled():
    table = cache(lambda part: part(torch.ones(SIZE)))
    with pytest.raises(GradientError, match=r"(?s)'net.middle.part.bias' and 1 more|earlier validation"):
        fit(Own(around_part(lambda self, x: x + table(self.part))), examples(), GradientCollector(), validate=True)


def test_a_cache_filled_before_the_trainer_saw_the_model():
    model = network(lambda: Through(lambda self, x: x * self.gate, logits=nn.Parameter(torch.ones(SIZE))))
    model.middle.gate = model.middle.logits.sigmoid().detach()
    with pytest.raises(GradientError, match=r"(?s)'net.middle.logits'.*'net.middle.gate'"):
        fit(Own(model), examples(), GradientCollector())


def damped(keep):
    model = around_part(lambda self, x: self.part(x) / (1 + sum(kept.square().sum() for kept in self.kept)))
    model.middle.kept = keep(model.middle.part)
    return model


KEPT = {
    "unbind": (lambda part: list(part.weight), "keeps a view"),
    "chunk": (lambda part: part.weight.chunk(2), "keeps a view"),
    "view without grad": (torch.no_grad()(lambda part: [part.weight[0]]), "made without gradients"),
    "generator": (lambda part: part.parameters(), "generator"),
    "filter": (lambda part: filter(lambda weight: weight.dim() > 1, part.parameters()), "generator"),
    "expression": (lambda part: (weight for _, weight in part.named_parameters()), "generator"),
    "function of a weight": (lambda part: [part.weight + 1], "computed from trainable weights"),
    "detached": (lambda part: list(part.state_dict().values()), "detached"),
    "unregistered": (lambda part: [nn.Parameter(torch.ones(2))], "not a parameter of the model"),
}


@pytest.mark.parametrize("case", KEPT)
def test_a_wrong_thing_in_an_attribute_is_named(case):
    keep, cause = KEPT[case]
    with pytest.raises(GradientError, match=rf"'net.middle.kept.*{cause}"):
        fit(Own(damped(keep)), examples(), GradientCollector())


def test_index_views_train_until_a_cast_leaves_them_behind():
    def rows(part):
        return [part.weight[row] for row in range(SIZE)]

    model = damped(rows)
    fit(Own(model), examples(), GradientCollector())
    assert_same(model, by_hand(damped(lambda part: [part.weight]), examples()))
    with pytest.raises(GradientError, match="cast or moved"):
        fit(Own(damped(rows).double().float()), examples(), GradientCollector())


def test_a_generator_that_only_the_optimizer_reads_is_fine():
    model = network()
    module = Own(model, lambda _: MOMENTUM(module.weights))
    module.weights = model.parameters()
    fit(module, examples(), GradientCollector())
    assert_same(model, by_hand(network(), examples()))


def test_a_parameter_that_no_optimizer_holds_is_named():
    model = network()
    with pytest.warns(FineTuneWarning, match="No optimizer holds 'net.body.weight' and 1 more"):
        fit(Own(model, lambda _: MOMENTUM(model.head.parameters())), examples(), GradientCollector())


def test_a_layer_that_is_made_after_the_optimizer_is_refused():
    def make_late(self, x):
        if not hasattr(self, "late"):
            self.late = linear()
        return self.late(x)

    with pytest.raises(GradientError, match=r"'net.middle.late.weight' and 1 more came to exist"):
        fit(Own(network(lambda: Through(make_late))), examples(), GradientCollector(), validate=True)


@pytest.mark.parametrize("way", ["wrapper", "in place", "whole module"])
def test_compiled_code_compiles_once_and_is_not_taken_for_unused(way):
    torch.compiler.reset()
    graphs = []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph}
    module = Own(around_part(CUTS["detach"][0]))
    if way == "wrapper":
        module.net.middle = torch.compile(module.net.middle, **options)
    elif way == "in place":
        module.net.middle.compile(**options)
    else:
        module = torch.compile(module, **options)
    with pytest.warns(FineTuneWarning, match=r"(?s)'net.middle.part.weight'.*without torch.compile"):
        fit(module, examples(), GradientCollector())
    assert len(graphs) == 1


def test_logging_an_unused_weight_after_the_loss_is_no_cut():
    class Logging(Own):
        def training_step(self, batch):
            loss = loss_of(self.net, batch)
            self.log("size", sum(weight.norm().item() for weight in self.parameters()))
            return loss

    model = around_part(SOUND["never called"])
    with no_warning():
        fit(Logging(model), examples(), GradientCollector())
    assert_same(model, by_hand(around_part(SOUND["never called"]), examples()), 0)
