"""Faults in the loss and the forward pass, each beside its healthy twins."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from lightning_finetune import DataError, GradientCollector, GradientError
from tests.training import (
    Own,
    Stepping,
    Through,
    assert_trains_as_without_us,
    examples,
    fit,
    line_of,
    linear,
    make_trainer,
    network,
    serve,
)

cross_entropy, with_logits = functional.cross_entropy, functional.binary_cross_entropy_with_logits
HERE = r"\(test_losses.py:\d+\)"
SOFTMAX, SIGMOID = rf"applies softmax {HERE}", rf"applies sigmoid {HERE}"
BROADCAST = rf"{HERE} broadcasts \[6, 1\] against \[6\]"

# A loss of two outputs and a label for each row, and what is said about it.
LOSSES = {
    "softmax": (lambda out, y: cross_entropy(out.softmax(1), y), rf"{SOFTMAX}, but `cross_entropy` {HERE}.*logits"),
    "softmax, reshaped": (lambda out, y: nn.CrossEntropyLoss()(nn.Softmax(-1)(out[None]).view(-1, 2), y), SOFTMAX),
    "softmax by hand": (lambda out, y: cross_entropy(out.exp() / out.exp().sum(1, True), y), "applies softmax"),
    "softmax before nll": (lambda out, y: functional.nll_loss(out.softmax(1), y), "Use log_softmax"),
    "softmax twice": (lambda out, y: functional.nll_loss(out.softmax(1).log_softmax(1), y), "Remove the softmax"),
    "sigmoid before classes": (lambda out, y: cross_entropy(out.sigmoid(), y), SIGMOID),
    "sigmoid": (lambda out, y: nn.BCEWithLogitsLoss()(out.sigmoid()[:, 0], y.float()), SIGMOID),
    "sigmoid, averaged": (lambda out, y: with_logits(out.sigmoid().mean(1), y.float()), SIGMOID),
    "log_softmax": (lambda out, y: cross_entropy(out.log_softmax(1), y), None),
    "log of softmax": (lambda out, y: functional.nll_loss(out.softmax(1).log(), y), None),
    "softmax as a gate": (lambda out, y: cross_entropy(out.softmax(1) * out, y), None),
    "softmax as a target": (lambda out, y: cross_entropy(out, (2 * out).softmax(1)), None),
    "softmax that is only logged": (lambda out, y: (cross_entropy(out.softmax(1), y), cross_entropy(out, y))[1], None),
    "sigmoid for its own loss": (lambda out, y: nn.BCELoss()(out.sigmoid()[:, 0], y.float()), None),
    "column against row": (lambda out, y: nn.MSELoss()(out[:, :1], y.float()), BROADCAST),
    "row against column": (lambda out, y: nn.L1Loss()(out[:, 0], y.float()[:, None]), r"\[6\] against \[6, 1\]"),
    "difference by hand": (lambda out, y: (y - out[:, :1]).square().mean(), BROADCAST),
    "ratio by hand": (lambda out, y: (out[:, :1] / (y + 1) - 1).abs().mean(), BROADCAST),
    "hinge by hand": (lambda out, y: (1 - out[:, :1] * (2 * y - 1)).relu().mean(), BROADCAST),
    "same shapes": (lambda out, y: nn.MSELoss()(out[:, 0], y.float()), None),
    "quantiles": (lambda out, y: (y[:, None] - out).abs().mean(), None),
    "pairs of outputs": (lambda out, y: ((out[:, :1] - out[:, 0]) * (y[:, None] > y)).sigmoid().mean(), None),
    "pairs on purpose": (lambda out, y: (out[:, 0].unsqueeze(1) - y).abs().amin(1).mean(), None),
    "labels of -1 and 1": (lambda out, y: with_logits(out[:, 0], 2.0 * y - 1), rf"{HERE} got labels from -1 to 1"),
    "smoothed labels": (lambda out, y: with_logits(out[:, 0], 0.9 * y + 0.05), None),
    "masked labels": (lambda out, y: with_logits(out[:, 0], 2.0 * y - 1, y.float()), None),
    "ignored labels": (lambda out, y: cross_entropy(out, y.index_fill(0, torch.tensor(0), 9), ignore_index=9), None),
}


def with_loss(loss):
    return Stepping(network(), lambda self, x, labels: loss(self.net(x), labels))


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_that_trains_badly_is_named_once_and_a_sound_one_never(name):
    loss, warning = LOSSES[name]
    assert_trains_as_without_us(lambda: with_loss(loss), examples(), warning, "warn", max_epochs=1)
    if warning and name != "sigmoid before classes":  # which may be meant
        with pytest.raises(GradientError, match=f"(?s){warning}"):
            fit(with_loss(loss), examples(), GradientCollector())


@pytest.mark.parametrize("row", [lambda weights: weights, torch.exp])
def test_a_column_of_data_may_meet_a_row_of_weights_as_long_as_the_batch(row):
    def step(self, x, labels):
        return cross_entropy(self.net((x[:, 0].reshape(-1, 1) * row(self.net.body.bias)).sin()), labels)

    assert_trains_as_without_us(lambda: Stepping(network(), step), examples(rows=5), max_epochs=1)


def test_the_layer_that_applies_a_softmax_is_named():
    model = network().append(nn.Softmax(1))
    with pytest.raises(GradientError, match=r"'net.3' applies softmax"):
        fit(Own(model), examples(), GradientCollector())


@pytest.mark.parametrize(
    ("loss", "problem"),
    [
        (lambda out, y: cross_entropy(out, y + 1), "label 2, but the model has 2 outputs, for the labels 0 to 1"),
        (lambda out, y: functional.nll_loss(out.log_softmax(1), y - 1), "label -1.*ignore_index=-1"),
        (lambda out, y: nn.BCELoss()(out.sigmoid()[:, 0], y + 1.0), "labels from 1 to 2"),
        (lambda out, y: cross_entropy(out[:, :1], y), "has 1 output,.*binary_cross_entropy_with_logits"),
        (lambda out, y: cross_entropy(out.view(2, 3, 2), y.view(2, 3)), r"\[2, 3, 2\] for labels.*movedim"),
    ],
)
def test_labels_that_have_no_output_are_refused(loss, problem):
    with pytest.raises(DataError, match=rf"(?s){HERE} got.*{problem}"):
        fit(with_loss(loss), examples(), GradientCollector())


@pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_a_label_out_of_range_is_named_in_a_step_that_is_not_watched(stage):
    batches = examples(6)
    batches[-1][1][0] = 7
    with pytest.raises(DataError, match=r"\(training.py:\d+\) got the label 7"):
        getattr(make_trainer(GradientCollector()), stage)(Own(network()), serve(batches))


def add_in_place(self, x):
    hidden = self.part(x).relu()
    hidden += x
    return hidden


def assign_in_place(self, x):
    hidden = self.part(x).sigmoid()
    hidden[:, 0] = 0
    return hidden


def drop_in_place(self, x):
    hidden = self.part(x).tanh()
    return functional.dropout(hidden, inplace=True)


@pytest.mark.parametrize(
    ("function", "text", "fix"),
    [
        (add_in_place, "+=", r"Write x = x \+ y"),
        (assign_in_place, "= 0", "Change a clone"),
        (drop_in_place, "inplace", "Pass inplace=False"),
    ],
)
def test_an_in_place_change_that_breaks_the_backward_pass_is_named(function, text, fix):
    with pytest.raises(GradientError, match=rf"in 'net.middle' {line_of(function, text)}.\n{fix}"):
        fit(Own(network(lambda: Through(function, part=linear()))), examples(), GradientCollector())


def test_an_in_place_change_that_the_backward_pass_does_not_need_is_fine():
    def build():
        return Own(network(lambda: Through(lambda self, x: self.part(x).add_(x).relu_(), part=linear())))

    assert_trains_as_without_us(build, examples())


def test_a_step_between_the_forward_and_the_backward_pass_is_named():
    def step(self, x, labels):
        loss = cross_entropy(self.net(x), labels)
        self.manual_backward(loss, retain_graph=True)
        self.optimizers().step()
        self.manual_backward(loss)

    with pytest.raises(GradientError, match=rf"'net.head.weight' was changed in place {line_of(step, '.step')}"):
        fit(Stepping(network(), step, automatic_optimization=False), examples(), GradientCollector())
