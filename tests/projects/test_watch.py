"""`watch` around other people's training loops: silent on what is healthy, and naming what is planted."""

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

from lightning_finetune import watch
from tests.projects import loops, text_loops
from tests.training import assert_same, no_warning

CHECK_OF_FAULT = {
    text_loops.transformers_classifier: "padding-unmasked",
    text_loops.transformers_lora: "shifted-twice",
    text_loops.transformers_translator: "padding-in-loss",
    text_loops.trl_sft: "no-gradient",
    text_loops.trl_dpo: "no-gradient",
    text_loops.trl_grpo: "not-in-optimizer",
    text_loops.sentence_transformers_in_batch_negatives: "no-gradient",
    text_loops.sentence_transformers_cached_gradients: "no-gradient",
    text_loops.sentence_transformers_cross_encoder: "softmax-twice",
    loops.stable_baselines3_ppo: "no-gradient",
    loops.stable_baselines3_dqn: "no-gradient",
    loops.stable_baselines3_sac: "no-gradient",
    loops.skorch_classifier: "softmax-twice",
    loops.skorch_regressor: "broadcast-loss",
    loops.ignite_trainer: "rows-mix",
    loops.fastai_learner: "relu-on-logits",
    loops.diffusers_denoiser: "never-zeroed",
    loops.timm_distillation: "softmax-twice",
}
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.parametrize("loop", CHECK_OF_FAULT)]


def built(loop, *, fault):
    AcceleratorState._reset_state(reset_partial_state=True)  # It keeps the precision of the last trainer.
    transformers.set_seed(0)
    return loop(fault)


def test_a_healthy_loop_hears_nothing_and_reaches_the_same_weights(loop):
    watched, train = built(loop, fault=False)
    start = [weight.detach().clone() for weight in watched.parameters()]
    with no_warning(), watch(watched) as session:
        train()
    assert session.findings == []
    assert not all(map(torch.equal, start, watched.parameters()))
    stock, train = built(loop, fault=False)
    train()
    assert_same(watched, stock, 0)


def test_a_planted_fault_is_named(loop):
    model, train = built(loop, fault=True)
    with watch(model, on_fault="warn") as session:
        train()
    assert {finding.check for finding in session.findings} == {CHECK_OF_FAULT[loop]}, session.findings
