"""The callbacks on an accelerator, against a hand-written loop on the CPU."""

import copy

import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from lightning_finetune import (
    CloneInferenceTensors,
    Export,
    FineTuneModule,
    FineTuneWarning,
    GradientCollector,
    GradientError,
    Penalty,
    Regularize,
    Unfreeze,
)
from lightning_finetune.torchscript import access

TOLERANCE = {"32-true": 1e-5, "bf16-mixed": 5e-3, "16-mixed": 5e-3}
RATE, L2 = 0.1, 0.5

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("precision", TOLERANCE)]


class Network(nn.Module):
    def __init__(self, is_cut=False):
        super().__init__()
        self.body, self.head, self.is_cut = nn.Linear(8, 8), nn.Linear(8, 2), is_cut

    def forward(self, rows):
        hidden = self.body(rows).tanh()
        return self.head(hidden.detach() if self.is_cut else hidden)


class WithPlainDescent(FineTuneModule):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=RATE)


@pytest.fixture
def batches():
    return [(torch.randn(16, 8), torch.arange(16) % 2) for _ in range(4)]


@pytest.fixture
def fit(device, placement, precision, batches):
    def call(model, *callbacks):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = Trainer(max_epochs=2, callbacks=list(callbacks), **placement(precision), **quiet)
        if precision == "16-mixed":  # The default scale overflows at first, and the loop skips no step.
            trainer.precision_plugin.scaler = torch.amp.GradScaler(device.type, init_scale=2**10)
        trainer.fit(WithPlainDescent(model, cross_entropy), DataLoader(batches, batch_size=None))

    return call


def by_hand(model, batches):
    for epoch in range(2):
        model.body.requires_grad_(epoch >= 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
        for rows, labels in batches:
            optimizer.zero_grad()
            (cross_entropy(model(rows), labels) + L2 * model.head.weight.square().sum()).backward()
            optimizer.step()
    return model


@pytest.mark.filterwarnings("error::lightning_finetune.FineTuneWarning")
def test_all_callbacks_together_train_as_the_loop_and_export_for_the_cpu(fit, precision, batches, tmp_path):
    model = Network()
    expected = by_hand(copy.deepcopy(model), batches)
    steering = Unfreeze({"body.*": 1}), Regularize({"head.weight": Penalty(l2=L2)})
    fit(model, CloneInferenceTensors(), GradientCollector(), *steering, Export(tmp_path / "model.pt"))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=TOLERANCE[precision], rtol=0)
    rows = torch.randn(3, 8)
    torch.testing.assert_close(access.load(tmp_path / "model.pt")(rows), model(rows))


def test_a_cut_is_named(fit):
    with pytest.raises(GradientError, match=r"(?s)body\.weight.*detach"):
        fit(Network(is_cut=True), GradientCollector())


def test_weights_from_inference_mode_train_as_plain_ones(fit):
    plain = Network()
    with torch.inference_mode():
        model = Network()
        model.load_state_dict(plain.state_dict())
    with pytest.warns(FineTuneWarning, match="body.weight"):
        fit(model, CloneInferenceTensors())
    fit(plain)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
