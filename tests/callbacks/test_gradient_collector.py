import copy
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_finetune import ConfigError, FineTuneWarning, GradientCollector, GradientError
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
    loss_of,
    network,
    no_warning,
    update_average,
    with_nan,
)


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


def test_a_nan_step_leaves_no_trace_in_a_plain_attribute():
    def build():
        return network(lambda: Through(update_average, average=torch.zeros(SIZE)))

    model = build()
    with pytest.warns(FineTuneWarning, match="skipped"):
        fit(Own(model), with_nan(examples(), 0), GradientCollector())
    assert_same(model, by_hand(build(), examples()[1:]), 0)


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


@pytest.mark.filterwarnings("ignore::lightning_finetune.FineTuneWarning")
@pytest.mark.parametrize(("count", "said"), [(30, "11 of the last 15 steps"), (4, "3 of the last 4 steps")])
def test_a_run_that_skips_most_of_its_steps_stops(count, said):
    batches = with_nan(examples(count), *(index for index in range(count) if index % 4))
    with pytest.raises(GradientError, match=rf"(?s){said}.*batch\[0\] holds NaN"):
        fit(Own(network()), batches, GradientCollector(), max_epochs=1)
    for options in ({"on_fault": "warn"}, {"skip": "non-finite"}):
        fit(Own(model := network()), batches, GradientCollector(**options), max_epochs=1)
        assert_same(model, by_hand(network(), batches[::4], epochs=1), 0)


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
    "options",
    [
        {"on_nonfinite": "ignore"},
        {"max_skipped_in_a_row": 0},
        {"on_fault": "skip"},
        {"ignore": [1]},
        {"skip": ["softmax"]},
    ],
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
