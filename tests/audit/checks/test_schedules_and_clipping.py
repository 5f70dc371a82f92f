"""Schedulers, clipping under a loss scaler, and the mode in which a model trains."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler

from tests.audit.checks.loops import found, found_in, labelled, train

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


ACCURACIES = [count / 873 for count in (500, 610, 600, 700, 720)]
LOSSES = [0.9123457, 0.7345671, 0.6012349, 0.6109873, 0.4567891]


@pytest.mark.parametrize(
    ("mode", "values", "check"),
    [
        ("min", ACCURACIES, "plateau-direction"),
        ("min", [100 * torch.tensor(value) for value in ACCURACIES], "plateau-direction"),
        ("max", LOSSES, "plateau-direction"),
        ("max", ACCURACIES, ""),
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
