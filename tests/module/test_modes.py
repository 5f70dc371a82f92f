import copy

import pytest
import torch
from torch import nn

from lightning_finetune import load_torchscript
from lightning_finetune.module.modes import resume_dropout, set_training_modes
from tests.torchscript.archives import WAYS, Recurrent, features, save


@pytest.mark.parametrize("way", [None, *WAYS])
def test_a_frozen_rnn_is_in_train_mode_for_cudnn_but_drops_nothing(way, tmp_path):
    twin = Recurrent()
    model = load_torchscript(save(twin, way, tmp_path / "model.pt")) if way else copy.deepcopy(twin)
    model.lstm.requires_grad_(False)
    for _ in range(2):
        set_training_modes(model)
    assert model.lstm.training
    torch.testing.assert_close(model(features()), twin.eval()(features()))

    def seeded_output(module):
        torch.manual_seed(0)
        return module.train()(features())

    resume_dropout(model)
    torch.testing.assert_close(seeded_output(model), seeded_output(twin))


def test_an_rnn_that_is_unfrozen_gets_its_dropout_back():
    model = nn.ModuleList([nn.GRU(2, 2, num_layers=2, dropout=0.3).requires_grad_(False), nn.Linear(2, 2)])
    set_training_modes(model)
    set_training_modes(model.requires_grad_())
    assert model[0].dropout == 0.3
