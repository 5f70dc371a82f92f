import copy
from functools import cache, partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from lightning_finetune import ConfigError, FineTuneWarning, GradientCollector, GradientError, Penalty, Regularize
from lightning_finetune.torchscript import access
from tests.training import (
    ADAM,
    FUSED,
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
    with_nan,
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


def update_average(self, x):
    self.average = 0.9 * getattr(self, "average", 0) + 0.1 * x.detach().mean(0)
    return x - self.average


CUTS = {
    "no_grad": (lambda self, x: x + torch.no_grad()(self.part)(x), r"'net.middle.part' ran under torch.no_grad\(\)"),
    "inference": (lambda self, x: x + torch.inference_mode()(self.part)(x), "ran under torch.inference_mode"),
    "detach": (lambda self, x: x + self.part(x).tanh().detach(), r"`detach` \(test_gradient_collector.py:\d+\)"),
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
def test_a_cut_is_named_before_any_weight_changes(cut, kind):
    function, cause = CUTS[cut]
    model = around_part(function)
    with pytest.raises(GradientError, match=cause) as error:
        fit(kind(model), examples(), GradientCollector())
    assert "'net.middle.part." in str(error.value)
    assert 'Unfreeze({"net.middle.part.*": None})' in str(error.value)
    assert_same(model, around_part(function), 0)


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


def test_a_nan_step_leaves_no_trace_in_a_plain_attribute():
    def build():
        return network(lambda: Through(update_average, average=torch.zeros(SIZE)))

    model = build()
    with pytest.warns(FineTuneWarning, match="skipped"):
        fit(Own(model), with_nan(examples(), 0), GradientCollector())
    assert_same(model, by_hand(build(), examples()[1:]), 0)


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


def test_a_cut_in_only_some_later_steps_is_found():
    def every_third_step(self, x):
        self.calls += 1
        return x + (self.part(x).detach() if self.calls % 3 == 0 else self.part(x))

    with pytest.raises(GradientError, match="detach"):
        fit(Own(around_part(every_third_step, calls=0)), examples(9), GradientCollector(), max_epochs=1)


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


def test_two_optimizers_that_take_turns():
    class Adversarial(Manual):
        def training_step(self, batch):
            body, head = self.optimizers()
            for optimizer, features in ((head, self.net.body(batch[0]).detach()), (body, self.net.body(batch[0]))):
                optimizer.zero_grad()
                self.manual_backward(loss_of(self.net.head, (features, batch[1])))
                optimizer.step()

        def configure_optimizers(self):
            return MOMENTUM(self.net.body.parameters()), MOMENTUM(self.net.head.parameters())

    watched, stock = Adversarial(network()), Adversarial(network())
    with no_warning():
        trainer = fit(watched, examples(), GradientCollector())
    fit(stock, examples())
    assert_same(watched, stock, 0)
    assert {"train/grad_norm", "train/grad_norm_1"} <= set(trainer.callback_metrics)


def normed():
    return network(lambda: nn.BatchNorm1d(SIZE))


@pytest.mark.parametrize("optimizer", [MOMENTUM, ADAM, FUSED])
@pytest.mark.parametrize(("kind", "accumulate"), [(Own, 1), (Own, 2), (Manual, 1)])
def test_a_nan_step_leaves_no_trace(kind, accumulate, optimizer):
    model, collector, batches = normed(), GradientCollector(), examples(6)
    with pytest.warns(FineTuneWarning, match=r"(?s)skipped.*batch\[0\] holds NaN"):
        fit(kind(model, optimizer), with_nan(batches, 2), collector, accumulate_grad_batches=accumulate)
    assert collector.skipped_steps == 2
    reference = by_hand(normed(), batches[:2] + batches[2 + accumulate :], optimizer, accumulate=accumulate)
    model.body.bias = reference.body.bias  # batch norm leaves it a gradient of rounding noise, which Adam amplifies
    model.middle.running_mean = (
        reference.middle.running_mean if optimizer is not MOMENTUM else model.middle.running_mean
    )
    assert_same(model, reference)


@pytest.mark.parametrize(
    ("function", "origin"),
    [
        (lambda self, x: x.log(), r"'net.middle' \(test_gradient_collector.py:\d+\), where `log` gave NaN"),
        (lambda self, x: x / 0, "'net.middle' .*, where `div` gave an infinity"),
        (lambda self, x: x.masked_fill(x == x, -torch.inf).softmax(1), "where `softmax` gave NaN"),
        (lambda self, x: (x * 0).abs().sqrt(), r"backward pass.*'net.body.bias'"),
    ],
)
def test_the_origin_of_a_nan_is_named(function, origin):
    with pytest.raises(GradientError, match=origin):
        fit(Own(network(lambda: Through(function))), examples(), GradientCollector(on_nonfinite="raise"))


def test_a_broken_weight_is_named_and_a_long_run_of_skips_stops():
    model, collector = network(), GradientCollector(max_skipped_in_a_row=3)
    model.head.bias.data[0] = torch.nan
    with pytest.warns(FineTuneWarning), pytest.raises(GradientError, match=r"(?s)4 steps in a row.*'net.head.bias'"):
        fit(Own(model), examples(), collector)


def test_the_search_for_the_origin_changes_neither_random_state_nor_attributes():
    def fails_once(self, x):
        self.calls += 1
        return self.dropout(x) * (x / 0 if self.calls == self.bad_call else 1) if self.calls < 4 else x

    def run(bad_call):
        model = network(lambda: Through(fails_once, dropout=nn.Dropout(), calls=0, bad_call=bad_call))
        fit(Own(model), examples(), GradientCollector())
        return model.middle.calls, torch.rand(1).item()

    with pytest.warns(FineTuneWarning, match="skipped"):
        assert run(bad_call=2) == run(bad_call=None)


def half_precision(scale):
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))


@pytest.mark.parametrize("optimizer", [MOMENTUM, FUSED])
@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
def test_the_norm_is_unscaled_and_clipping_works(precision, optimizer):
    model, collector, norms = network(), GradientCollector(), []
    note = LambdaCallback(
        on_train_batch_end=lambda trainer, *_: norms.append(trainer.logged_metrics["train/grad_norm"])
    )
    options = {"plugins": [half_precision(256.0)]} if precision == "16-mixed" else {"precision": precision}
    fit(Own(model, optimizer), examples(), collector, note, gradient_clip_val=0.1, **options)
    first = by_hand(network(), examples(1), epochs=1)
    expected = nn.utils.get_total_norm([weight.grad for weight in first.parameters()])
    assert norms[0] == pytest.approx(expected.item(), rel=1e-5 if precision == "32" else 0.02)
    assert collector.last_norm == pytest.approx(norms[-1].item())
    assert_same(model, by_hand(network(), examples(), optimizer, clip=0.1), 1e-5 if precision == "32" else 5e-3)


@pytest.mark.parametrize("optimizer", [MOMENTUM, FUSED])
def test_fp16_overflow_is_left_to_the_scaler_but_a_nan_loss_is_not(optimizer):
    collector, plugin = GradientCollector(on_nonfinite="raise"), half_precision(2.0**22)
    with no_warning():
        fit(Own(network(), optimizer), examples(), collector, plugins=[plugin], gradient_clip_val=1.0, max_epochs=3)
    assert plugin.scaler.get_scale() < 2.0**20
    assert collector.skipped_steps == 0
    assert collector.last_norm < 10

    model, plugins = network(), [half_precision(256.0)]
    with pytest.warns(FineTuneWarning, match="holds NaN"):
        fit(Own(model, optimizer), with_nan(examples(), 0), GradientCollector(), plugins=plugins)
    assert_same(model, by_hand(network(), examples()[1:], optimizer), 2e-3)


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_sparse_gradients_are_measured_and_clipped_like_dense_ones(algorithm):
    batches = [(torch.tensor([0, 2, 2, 1, 2, 0]), labels) for _, labels in examples()]
    results = []
    for sparse in (True, False):
        model, collector = network(), GradientCollector()
        model.body = nn.Embedding(4, SIZE, sparse=sparse)
        module = Own(model, partial(torch.optim.SGD, lr=0.1))
        fit(module, batches, collector, gradient_clip_val=0.02, gradient_clip_algorithm=algorithm)
        results.append((model, collector.last_norm))
    assert_same(results[0][0], results[1][0])
    assert results[0][1] == pytest.approx(results[1][1], rel=1e-5)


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


@pytest.mark.filterwarnings("ignore:.*`dataloader_iter`")
def test_a_step_that_takes_the_iterator():
    class Fetching(Own):
        def training_step(self, dataloader_iter):
            return loss_of(self.net, next(dataloader_iter)[0])

    model = network()
    assert "train/grad_norm" in fit(Fetching(model), examples(), GradientCollector()).callback_metrics
    assert_same(model, by_hand(network(), examples()), 0)


@pytest.mark.filterwarnings("ignore:.*returned `None`")  # Lightning says so once in a process.
def test_a_step_that_returns_none_is_no_fault():
    class Picky(Own):
        def training_step(self, batch, batch_idx):
            return loss_of(self.net, batch) if batch_idx else None

    model = network()
    fit(Picky(model), examples(), GradientCollector())
    assert_same(model, by_hand(network(), examples()[1:]))


@pytest.mark.filterwarnings("ignore::lightning_finetune.FineTuneWarning")
def test_state_survives_resume(tmp_path):
    saver, batches = ModelCheckpoint(tmp_path), with_nan(examples(), 1)
    fit(Own(network()), batches, GradientCollector(), saver, enable_checkpointing=True)
    resumed = GradientCollector()
    fit(Own(network()), batches, resumed, ckpt_path=saver.best_model_path, max_epochs=3)
    assert resumed.skipped_steps == 3


def test_nothing_stays_patched_after_a_run_or_an_error():
    collector = GradientCollector()
    trainer = fit(Own(network()), examples(), collector)
    assert not {"training_step", "backward"} & {*vars(trainer.strategy), *vars(trainer.precision_plugin)}
    assert copy.deepcopy(collector).last_norm == collector.last_norm
    module = Own(network(lambda: Through(lambda self, x: x[99])))
    with pytest.raises(IndexError):
        fit(module, examples(), collector)
    assert "training_step" not in vars(module.trainer.strategy)
    assert not torch.overrides.has_torch_function((torch.ones(1),))


@pytest.mark.parametrize(
    "options", [{"on_nonfinite": "ignore"}, {"max_skipped_in_a_row": 0}, {"on_fault": "skip"}, {"ignore": [1]}]
)
def test_bad_arguments(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        GradientCollector(**options)


@pytest.mark.filterwarnings("ignore::lightning_finetune.FineTuneWarning")
def test_last_loss_is_the_unscaled_sum_of_a_steps_losses():
    collector, returned, read = GradientCollector(), [], []

    def note(trainer, module, outputs, batch, index):
        returned.append(outputs["loss"].item())
        read.append(collector.last_loss)

    options = {"plugins": [half_precision(256.0)], "accumulate_grad_batches": 2, "max_epochs": 1}
    fit(Own(network()), with_nan(examples(6), 3), collector, LambdaCallback(on_train_batch_end=note), **options)
    sums = [first + second for first, second in zip(returned[::2], returned[1::2], strict=True)]
    assert read[1::2] == pytest.approx(sums, nan_ok=True)
    assert collector.skipped_steps == 1


def test_an_ordinary_step_reads_once_and_that_read_carries_what_is_to_be_logged():
    collector, calls = GradientCollector(), []

    class Counting(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(getattr(function, "__name__", ""))
            return function(*args, **kwargs or {})

    class Counted(Own):
        def training_step(self, batch):
            loss = loss_of(self.net, batch)
            collector.log_after_read("double", 2 * loss)
            return loss

        def optimizer_step(self, *args):
            calls.clear()
            with Counting():
                super().optimizer_step(*args)

    trainer = fit(Counted(network()), examples(14), collector, max_epochs=1)
    assert [name for name in calls if name in ("item", "tolist", "__bool__", "__float__", "cpu", "equal")] == ["tolist"]
    assert trainer.progress_bar_metrics["double"] == pytest.approx(2 * collector.last_loss)
