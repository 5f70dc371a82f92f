"""Schedulers, clipping under a loss scaler, and the mode in which a model trains."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler

from lightning_finetune import FineTuneWarning, GradientCollector, GradientError
from lightning_finetune.audit.checks.updates.plateau_direction import PlateauDirection
from lightning_finetune.audit.loop import PlainLoop
from lightning_finetune.audit.session import Options, Session
from tests.audit.checks.loops import found, found_in, labelled, train
from tests.training import Manual, Own, examples, fit, network, no_warning

CLIPS = {
    "by value": lambda weights, scaler: clip_grad_value_(weights, 1.0),
    "one by one": lambda weights, scaler: clip_grad_norm_(weights, 5, foreach=False),
    "by hand": lambda weights, scaler: [weight.grad.data.clamp_(-1, 1) for weight in weights],
    "to a scaled limit": lambda weights, scaler: clip_grad_norm_(weights, scaler.get_scale()),
}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("name", CLIPS)
def test_clipping_with_a_scaler(name, unscales, fused):
    model, scaler = nn.Linear(4, 3), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)

    def loop():
        for x, y in labelled(2, 4):
            optimizer.zero_grad()
            scaler.scale(cross_entropy(model(x), y)).backward()
            if unscales:
                scaler.unscale_(optimizer)
            CLIPS[name](list(model.parameters()), scaler)
            scaler.step(optimizer)
            scaler.update()

    assert found_in(model, loop) == ("" if unscales or "scaled" in name else "clip-before-unscale")


@pytest.mark.parametrize("kind", [Own, Manual])
def test_clipping_in_the_hooks_of_lightning(kind):
    def clip_in(hook):
        module = kind(network())
        setattr(module, hook, lambda *_: clip_grad_norm_(module.parameters(), 1.0))
        scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
        fit(module, examples(2), GradientCollector(), plugins=MixedPrecision("16-mixed", "cpu", scaler), max_epochs=1)

    with pytest.raises(GradientError, match=r"(?s)256 times.*on_before_optimizer_step.*clip-before-unscale"):
        clip_in("on_after_backward")
    with no_warning():
        clip_in("on_before_optimizer_step")


ACCURACIES = [count / 873 for count in (500, 610, 600, 700, 720)]
LOSSES = [0.9123457, 0.7345671, 0.6012349, 0.6109873, 0.4567891]


@pytest.mark.parametrize(
    ("mode", "values", "check"),
    [
        ("min", ACCURACIES, "plateau-direction"),
        ("min", [100 * torch.tensor(value) for value in ACCURACIES], "plateau-direction"),
        ("max", LOSSES, "plateau-direction"),
        ("max", ACCURACIES, ""),
        ("max", [each / 9 + 0.7 for each in LOSSES], ""),  # an F1 that sinks
        ("min", LOSSES, ""),
        ("min", LOSSES[::-1], ""),  # overfitting
        ("max", ACCURACIES[::-1], ""),
        ("max", [-value for value in LOSSES[::-1]], ""),
    ],
)
def test_the_mode_of_a_plateau(mode, values, check):
    model, step, scores = nn.Linear(4, 3), lr_scheduler.ReduceLROnPlateau.step, iter(values)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, mode)
    options = {"epochs": len(values), "optimizer": optimizer, "after_epoch": lambda: scheduler.step(next(scores))}
    assert found(model, labelled(1, 4), **options) == check
    assert lr_scheduler.ReduceLROnPlateau.step is step


def test_a_session_that_outlasts_an_earlier_one_still_hears_of_plateaus_and_leaves_no_patch():
    step, model = lr_scheduler.ReduceLROnPlateau.step, nn.Linear(4, 3)
    scheduler = lr_scheduler.ReduceLROnPlateau(torch.optim.SGD(model.parameters(), 0.1), "min")
    first, second = (Session(PlainLoop(model), Options(), [PlateauDirection]) for _ in range(2))
    with ExitStack() as earlier, pytest.warns(FineTuneWarning, match="plateau-direction"):
        earlier.enter_context(first.observing())
        with second.observing():
            earlier.close()
            for accuracy in ACCURACIES:
                scheduler.step(accuracy)
    assert second.findings and not first.findings and lr_scheduler.ReduceLROnPlateau.step is step


@pytest.mark.parametrize(
    ("make", "epochs", "steps", "check"),
    [
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 30), 2, False, "schedule-not-stepped"),
        (lr_scheduler.ReduceLROnPlateau, 2, False, "schedule-not-stepped"),
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 99), 1, False, "schedule-not-stepped"),
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 30), 2, True, ""),
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 1), 1, False, ""),  # it may be stepped after the block
    ],
)
def test_a_scheduler_that_rests(make, epochs, steps, check):
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = make(optimizer)
    options = {"epochs": epochs, "optimizer": optimizer, "after_epoch": lambda: steps and scheduler.step()}
    assert found(model, labelled(20 // epochs, 4), **options) == check


MODES = {
    "all": (lambda model: model.eval(), "training-in-eval"),
    "a pretrained body": (lambda model: model[0].eval(), "training-in-eval"),
    "all, with batch norm alone": (lambda model: model.eval()[0].pop(2), "training-in-eval"),
    "a frozen body": (lambda model: model[0].eval().requires_grad_(False), ""),
    "all, with a frozen body": (lambda model: model.eval()[0].requires_grad_(False), ""),
    "batch norm": (lambda model: model[0][1].eval(), ""),
    "a body that keeps its statistics": (lambda model: model[0].eval().pop(2), ""),
    "all, with nothing that heeds it": (lambda model: model.eval()[0].__delitem__(slice(1, 3)), ""),
}


def with_a_body():
    return nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), nn.Linear(4, 3))


@pytest.mark.parametrize("name", MODES)
def test_parts_in_eval_mode(name):
    (change, check), model = MODES[name], with_a_body()
    change(model)
    assert found(model, labelled(2, 4)) == check


def test_eval_mode_that_a_validation_leaves_behind():
    model = with_a_body()

    def loop():
        train(model, labelled(4, 4), epochs=2, validation=labelled(1, 4), after_epoch=model.eval)

    assert found_in(model, loop) == "training-in-eval"


def test_a_batch_that_is_called_twice_makes_no_second_epoch():
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = lr_scheduler.StepLR(optimizer, 1)
    assert not found(model, labelled(6, 4), lambda x, y: cross_entropy(model(x) + model(x), y), optimizer=optimizer)
    scheduler.step()


class Scheduled(Own):
    def __init__(self, make, monitor=None):
        super().__init__(network())
        self.make, self.monitor = make, monitor

    def on_train_epoch_start(self):
        self.log(self.monitor or "loss", 0.5)

    def configure_optimizers(self):
        scheduler = self.make(optimizer := super().configure_optimizers())
        schedule = {"scheduler": scheduler, "monitor": self.monitor}
        return {"optimizer": optimizer, "lr_scheduler": schedule} if self.monitor else optimizer


@pytest.mark.parametrize(
    ("monitor", "mode", "is_wrong"),
    [("val_acc", "min", True), ("val/loss", "max", True), ("val_acc", "max", False), ("acc_gap", "min", False)],
)
def test_lightning_tells_the_name_of_what_a_plateau_watches(monitor, mode, is_wrong):
    module = Scheduled(partial(lr_scheduler.ReduceLROnPlateau, mode=mode), monitor)
    with pytest.warns(FineTuneWarning, match=f"(?s){monitor}.*plateau-direction") if is_wrong else no_warning():
        fit(module, examples(2), GradientCollector())


def test_a_scheduler_that_lightning_was_not_given():
    with pytest.warns(FineTuneWarning, match="Return it from configure_optimizers"):
        fit(Scheduled(partial(lr_scheduler.StepLR, step_size=1)), examples(), GradientCollector())


@pytest.mark.parametrize(
    ("is_nan", "steps", "check"),
    [
        (lambda step: True, 4, "non-finite"),
        (lambda step: step % 10, 40, "non-finite"),
        (lambda step: step > 20, 50, "non-finite"),
        (lambda step: step % 10 == 0, 40, ""),
    ],
)
def test_a_scaler_that_leaves_steps_out(is_nan, steps, check):
    model, scaler = nn.Linear(4, 3), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loop():
        for step, (x, y) in enumerate(labelled(steps, 4)):
            optimizer.zero_grad()
            scaler.scale(cross_entropy(model(x + torch.nan if is_nan(step) else x), y)).backward()
            scaler.step(optimizer)
            scaler.update()

    assert found_in(model, loop) == check


def test_a_loop_with_no_backward_pass_is_named_and_then_left_alone():
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loop():
        for x, y in labelled(25, 4):
            cross_entropy(model(x), y)
            optimizer.step()
        assert not torch.overrides.has_torch_function((x,))

    assert found_in(model, loop) == "unapplied-gradients"
