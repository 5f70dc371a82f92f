"""The default callbacks in other people's projects: silent on what is healthy, and naming what is planted."""

import re

import pytest

from lightning_finetune import CloneInferenceTensors, GradientCollector, GradientError
from lightning_finetune.callbacks.packages import EitherCallback
from tests.projects.builders import PROJECTS
from tests.projects.faults import detached, under_no_grad
from tests.training import assert_same, no_warning

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.parametrize("name", PROJECTS)]


class Plant(EitherCallback):
    """Some packages build their module inside `fit`, so only a callback can reach it in time."""

    def __init__(self, part, fault):
        self.part, self.fault = part, fault

    def setup(self, trainer, module, stage):
        part = module.get_submodule(self.part)
        part.forward = self.fault(part.forward)


def test_a_healthy_model_ends_with_the_same_weights_and_no_warning(name):
    collector = GradientCollector()
    with no_warning():
        watched = PROJECTS[name].fit([collector, CloneInferenceTensors()])
    assert collector.last_norm > 0
    assert_same(watched, PROJECTS[name].fit(), 0)


@pytest.mark.parametrize(("fault", "words"), [(detached, "`detach`"), (under_no_grad, "torch.no_grad()")])
def test_a_planted_cut_is_named(name, fault, words):
    project = PROJECTS[name]
    with pytest.raises(GradientError, match=rf"{re.escape(words)} \(faults.py:\d+\)") as error:
        project.fit([Plant(project.part, fault), GradientCollector(), CloneInferenceTensors()])
    assert "trainable but got no gradient" in str(error.value)
