"""Optimizer steps that change nothing or the wrong thing, each beside its healthy twins."""

from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler

from lightning_finetune import FineTuneWarning, GradientCollector
from tests.training import Own, Stepping, assert_trains_as_without_us, examples, fit, network


@pytest.mark.parametrize(
    ("dtype", "optimizer", "warning"),
    [
        (torch.bfloat16, partial(torch.optim.AdamW, lr=5e-5), r"\d+% of the updates of AdamW were lost.*bfloat16"),
        (torch.bfloat16, partial(torch.optim.AdamW, lr=0.05), None),
        (torch.float32, partial(torch.optim.AdamW, lr=5e-5), None),
    ],
)
def test_updates_that_round_away(dtype, optimizer, warning):
    batches = [(x.to(dtype), labels) for x, labels in examples()]
    assert_trains_as_without_us(lambda: Own(network().to(dtype), optimizer), batches, warning)


@pytest.mark.parametrize(("eps", "problem"), [(1e-8, "made .* NaN or infinite"), (1e-7, "moved .* far beyond")])
def test_adam_on_weights_in_fp16(eps, problem):
    def faint(self, x, labels):
        return 0.01 * cross_entropy(self.net(x.half()), labels)

    module = Stepping(network().half(), faint, partial(torch.optim.Adam, eps=eps))
    with pytest.warns(FineTuneWarning, match=f"A step of Adam {problem}.*stored in float16"):
        fit(module, examples(1), GradientCollector(), max_epochs=1)


class Scheduled(Own):
    def __init__(self, scheduler, interval):
        super().__init__(network())
        self.scheduler, self.interval = scheduler, interval

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": self.scheduler(optimizer), "interval": self.interval}]


def by_factor(factor):
    return partial(lr_scheduler.LambdaLR, lr_lambda=factor)


WARM_UP = by_factor(lambda step: min(step / 10, (24 - step) / 14))
TENTH = partial(lr_scheduler.StepLR, step_size=1)
SCHEDULES = {
    "warm-up by epochs": (WARM_UP, "epoch", r'has been 0 for 10 steps.*LambdaLR, steps once per epoch.*"step"'),
    "warm-up by steps": (WARM_UP, "step", None),
    "decay by steps": (TENTH, "step", "has fallen from 0.05 to .*StepLR, steps with the optimizer"),
    "decay by epochs": (TENTH, "epoch", None),
    "too short": (by_factor(lambda step: max(0, 1 - step / 12)), "step", "estimated_stepping_batches"),
    "cosine": (partial(lr_scheduler.CosineAnnealingLR, T_max=24), "step", None),
    "one cycle": (partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=24), "step", None),
    "from next to nothing": (partial(lr_scheduler.LinearLR, start_factor=1e-9, total_iters=20), "step", None),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_rate_that_changes_nothing(name):
    scheduler, interval, warning = SCHEDULES[name]
    assert_trains_as_without_us(lambda: Scheduled(scheduler, interval), examples(12), warning)


def test_a_rate_of_zero_with_no_scheduler():
    assert_trains_as_without_us(lambda: Own(network(), partial(torch.optim.SGD, lr=0)), examples(), "a rate above 0")


ORDERS = {
    "backward step": "'net.body.weight' and 3 more were not zeroed between two steps of SGD",
    "backward zero step": r"The step of SGD \(test_updates.py:\d+\) changes nothing",
    "zero backward": "has stepped no optimizer",
    "zero backward step": None,
    "backward step zero": None,
    "backward backward step fill": None,
}


@pytest.mark.parametrize("through_lightning", [True, False])
@pytest.mark.parametrize("order", ORDERS)
def test_the_order_of_manual_optimization(order, through_lightning):
    def step(self, x, labels):
        optimizer = self.optimizers(use_pl_optimizer=through_lightning)
        backward = self.manual_backward if through_lightning else torch.Tensor.backward
        actions = {
            "zero": optimizer.zero_grad,
            "fill": partial(optimizer.zero_grad, set_to_none=False),
            "backward": lambda: backward(cross_entropy(self.net(x), labels)),
            "step": optimizer.step,
        }
        for action in order.split():
            actions[action]()

    build = lambda: Stepping(network(), step, automatic_optimization=False)  # noqa: E731
    assert_trains_as_without_us(build, examples(), ORDERS[order])


def test_a_hook_that_does_not_zero_and_accumulation_that_does():
    class Forgetful(Own):
        def optimizer_zero_grad(self, *args):
            pass

    assert_trains_as_without_us(lambda: Forgetful(network()), examples(), "not zeroed.*optimizer_zero_grad")
    assert_trains_as_without_us(lambda: Own(network()), examples(), accumulate_grad_batches=2)
