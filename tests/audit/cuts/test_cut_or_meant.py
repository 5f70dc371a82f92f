"""Parts that are meant to get no gradient are left alone, and nothing hides one that is cut off."""

import copy
import re

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from lightning_finetune import (
    ConfigError,
    FineTuneWarning,
    GradientCollector,
    GradientError,
    Penalty,
    Regularize,
    Unfreeze,
    collect_gradients,
)
from tests.training import (
    MOMENTUM,
    Own,
    Stepping,
    assert_same,
    assert_trains_as_without_us,
    by_hand,
    examples,
    fit,
    line_of,
    linear,
    network,
    no_warning,
    with_nan,
)


class Distilling(Own):
    def __init__(self):
        super().__init__(network())
        self.teacher = copy.deepcopy(self.net)

    def training_step(self, batch):
        with torch.no_grad():
            target = self.teacher(batch[0] + 0.1)
        return mse_loss(self.net(batch[0]), target)


class AfterEachStep(Distilling):
    @torch.no_grad()
    def on_train_batch_end(self, *args):
        for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            slow.lerp_(fast, 0.01)


class WithinTheStep(Distilling):
    def training_step(self, batch):
        for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            slow.data = 0.99 * slow.data + 0.01 * fast.data
        return super().training_step(batch)


class AfterEachEpoch(Distilling):
    def on_train_epoch_end(self):
        self.teacher.load_state_dict(self.net.state_dict())


def follow(follower, leader):
    follower.load_state_dict(leader.state_dict())


class NowAndThenByAFunction(Distilling):
    def on_train_batch_end(self, *args):
        if self.global_step % 5 == 0:
            follow(self.teacher, self.net)


class Averaged(Distilling):
    def __init__(self):
        super().__init__()
        self.teacher = AveragedModel(self.net, multi_avg_fn=get_ema_multi_avg_fn(0.99))

    def on_before_zero_grad(self, optimizer):
        self.teacher.update_parameters(self.net)


@pytest.mark.parametrize("kind", [AfterEachStep, WithinTheStep, AfterEachEpoch, NowAndThenByAFunction, Averaged])
def test_a_teacher_that_follows_its_student_is_healthy(kind):
    assert_trains_as_without_us(kind, examples(6))


def test_a_penalty_neither_hides_a_teacher_nor_makes_one():
    with no_warning():
        fit(AfterEachStep(), examples(), GradientCollector(), Regularize({"*": Penalty(l2=0.1)}))
    with pytest.raises(GradientError, match=r"'teacher\.body\.weight'"):
        fit(Distilling(), examples(), GradientCollector(), Regularize({"*": Penalty(l2=0.1)}))


def test_a_teacher_that_nothing_updates_is_named():
    with pytest.raises(GradientError, match=r'(?s)Unfreeze\({"teacher.\*": None}\).*ignore='):
        fit(Distilling(), examples(), GradientCollector())


@pytest.mark.parametrize(("kind", "teacher_is_frozen"), [(AfterEachStep, True), (WithinTheStep, False)])
def test_a_student_that_is_cut_off_is_not_taken_for_a_teacher(kind, teacher_is_frozen):
    class Cut(kind):
        def on_train_epoch_end(self):
            follow(self.teacher.body, self.net.body)

    module = Cut()
    module.teacher.requires_grad_(not teacher_is_frozen)
    module.net.body.register_forward_hook(lambda part, inputs, output: output.detach())
    with pytest.raises(GradientError, match=r'(?s)`detach`.*Unfreeze\({"net.body.\*": None}\)'):
        fit(module, examples(), GradientCollector())


def one_half(self, x, labels, *, trains_body):
    if trains_body:
        return self.net.body(x).square().mean()
    with torch.no_grad():
        features = self.net.body(x)
    return cross_entropy(self.net.head(features), labels)


def by_steps(self, x, labels):
    return one_half(self, x, labels, trains_body=self.global_step % 2 == 1)


def by_epochs(self, x, labels):
    return one_half(self, x, labels, trains_body=self.current_epoch == 1)


def by_chance(self, x, labels):
    return one_half(self, x, labels, trains_body=torch.rand(()) < 0.3)


def by_hand_in_one_step(self, x, labels):
    for trains_body in (False, True):
        self.optimizers().zero_grad()
        self.manual_backward(one_half(self, x, labels, trains_body=trains_body))
        self.optimizers().step()


@pytest.mark.parametrize("step", [by_steps, by_epochs, by_chance, by_hand_in_one_step])
def test_objectives_that_take_turns_on_one_optimizer_are_healthy(step):
    is_automatic = step is not by_hand_in_one_step
    assert_trains_as_without_us(lambda: Stepping(network(), step, automatic_optimization=is_automatic), examples(12))


def head_alone(self, x, labels):
    with torch.no_grad():
        x = x + 1

        features = self.net.body(x)
    return cross_entropy(self.net.head(features), labels)


@torch.no_grad()
def features_of(net, x):
    x = x + 1
    return net.body(x)


def head_on_decorated(self, x, labels):
    return cross_entropy(self.net.head(features_of(self.net, x)), labels)


@pytest.mark.parametrize(("step", "cited"), [(head_alone, head_alone), (head_on_decorated, features_of)])
def test_the_cited_line_is_that_of_the_no_grad(step, cited):
    with pytest.raises(GradientError, match=line_of(cited, "no_grad")):
        fit(Stepping(network(), step), examples(), GradientCollector())


def test_a_weight_that_reaches_the_loss_only_through_the_last_steps_state_is_named():
    def step(self, x, labels):
        loss = cross_entropy(self.net(x + getattr(self, "state", 0)), labels)
        self.state = self.memory(x).detach()
        return loss

    module = Stepping(network(), step, memory=linear(), unused=torch.nn.Parameter(torch.zeros(1)))
    with pytest.raises(GradientError, match=r"(?s)^'memory.weight' and 1 more.*uses 'state' instead"):
        fit(module, examples(), GradientCollector())


def test_a_turn_that_comes_late_needs_the_ignore_that_the_error_gives():
    with pytest.raises(GradientError, match=r"(?s)'net.body.weight'.*Nothing has changed it in 20 steps") as error:
        fit(Stepping(network(), by_epochs), examples(21), GradientCollector())
    ignore = re.findall(r'ignore=\["(.*)"\]', str(error.value))
    with no_warning():
        fit(Stepping(network(), by_epochs), examples(21), GradientCollector(ignore=ignore))


def test_the_suggested_patterns_freeze_exactly_what_is_cut_off():
    def build():
        def step(self, x, labels):
            x = self.net.middle[1](self.net.middle[0](self.net.body(x)).detach())
            return cross_entropy(self.net.head(x), labels)

        return Stepping(network(lambda: torch.nn.Sequential(linear(), linear())), step)

    with pytest.raises(GradientError) as error:
        fit(build(), examples(), GradientCollector())
    patterns = re.findall(r'"([^"]+)": None', str(error.value))
    assert patterns == ["net.body.*", "net.middle.0.*"]
    with no_warning():
        fit(build(), examples(), GradientCollector(), Unfreeze(dict.fromkeys(patterns)))


def test_ignore_and_on_fault():
    stock, ignoring, warning = (Stepping(network(), head_alone) for _ in range(3))
    fit(stock, examples())
    with no_warning():
        fit(ignoring, examples(), GradientCollector(ignore=["net.body.*"]))
    with pytest.warns(FineTuneWarning, match="'net.body' ran under torch.no_grad") as said:
        fit(warning, examples(), GradientCollector(on_fault="warn"))
    assert [each.category for each in said].count(FineTuneWarning) == 1
    assert_same(ignoring, stock, 0)
    assert_same(warning, stock, 0)
    with pytest.raises(GradientError, match=r"'net\.body\.weight' is trainable"):
        fit(Stepping(network(), head_alone), examples(), GradientCollector(ignore=["*.bias"]))
    with pytest.raises(ConfigError, match=r"Did you mean 'net.body.\*'"):
        fit(stock, examples(), GradientCollector(ignore=["net.body"]))


PENALTIES = {
    "squares": lambda model: sum(weight.square().sum() for weight in model.parameters()),
    "norms": lambda model: torch.stack([weight.norm() for weight in model.parameters()]).sum(),
    "one vector": lambda model: torch.cat([weight.flatten() for weight in model.parameters()]).abs().mean(),
    "Penalty": Penalty(l2=1),
}


@pytest.mark.parametrize("name", PENALTIES)
def test_a_penalty_in_the_loss_hides_no_cut_and_makes_none(name):
    def penalized(step):
        model = network()
        model.middle.unused = linear()
        return Stepping(model, lambda self, x, labels: step(self, x, labels) + 0.01 * PENALTIES[name](self))

    assert_trains_as_without_us(lambda: penalized(head_alone), examples(), "'net.body.weight' and 1 more.*no_grad")
    assert_trains_as_without_us(lambda: penalized(lambda self, x, y: cross_entropy(self.net(x), y)), examples())


def test_a_penalty_hides_no_cut_from_a_hand_written_loop():
    module = Own(network())
    with pytest.warns(FineTuneWarning, match="no_grad"), collect_gradients(module) as collector:
        collector.backward(head_alone(module, *examples()[0]) + PENALTIES["squares"](module))


def around_lightning(way, loss=lambda self, x, labels: cross_entropy(self.net(x), labels)):
    def step(self, x, labels):
        optimizer = self.own if "own optimizer" in way else self.optimizers(use_pl_optimizer="raw" not in way)
        optimizer.zero_grad()
        (torch.Tensor.backward if "loss.backward" in way else self.manual_backward)(loss(self, x, labels))
        optimizer.step()

    model = network()
    return Stepping(model, step, automatic_optimization=False, own=MOMENTUM(model.parameters()))


@pytest.mark.parametrize(
    "way", ["loss.backward", "raw optimizer", "loss.backward, raw", "loss.backward, own optimizer"]
)
def test_manual_optimization_that_goes_around_lightning_is_checked(way):
    with pytest.raises(GradientError, match=line_of(head_alone, "no_grad")):
        fit(around_lightning(way, head_alone), examples(), GradientCollector())

    module, penalty = around_lightning(way), Penalty(l2=0.1)
    with pytest.warns(FineTuneWarning, match=r"(?s)skipped.*batch\[0\] holds NaN"):
        fit(module, with_nan(examples(), 3), GradientCollector(), Regularize({"*": penalty}))
    assert_same(module.net, by_hand(network(), examples(3), extra=penalty))


def test_raw_steps_under_a_loss_scaler_are_said_to_be_left_out():
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1.0))
    with pytest.warns(FineTuneWarning, match="GradientCollector leaves out the steps of SGD") as said:
        fit(around_lightning("raw optimizer"), examples(), GradientCollector(), plugins=[plugin])
    assert [each.category for each in said].count(FineTuneWarning) == 1


def test_a_penalty_is_not_left_out_of_raw_steps_under_a_loss_scaler():
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1.0))
    with pytest.raises(ConfigError, match=r"(?s)Regularize cannot add its penalty.*manual_backward"):
        fit(around_lightning("raw optimizer"), examples(), Regularize({"*": Penalty(l2=0.1)}), plugins=[plugin])
