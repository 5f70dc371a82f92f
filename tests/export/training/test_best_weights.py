import argparse
import copy

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from lightning_finetune import ConfigError, Export, ExportError, FineTuneModule
from tests.export import models
from tests.export.models import assert_agrees, other_series
from tests.export.training.test_callback import QUIET, Own, fit, labelled_series

pytestmark = pytest.mark.filterwarnings("ignore")


class BestInTheMiddle:
    def on_train_epoch_end(self):
        self.log("score", float(abs(self.current_epoch - 1)))
        if self.current_epoch == 1:
            self.best = [copy.deepcopy(next(self.children()))]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["options"] = argparse.Namespace(rate=1)  # weights_only=True refuses such an object.


class Wrapped(BestInTheMiddle, FineTuneModule):
    def __init__(self):
        super().__init__(models.Plain(), nn.CrossEntropyLoss(), optimizer=lambda weights: torch.optim.SGD(weights, 0.5))


class Whole(BestInTheMiddle, Own):
    def forward(self, x):
        return self.net(x)


@pytest.mark.parametrize("build", [Wrapped, Whole])
def test_the_file_has_the_best_weights_and_the_model_keeps_its_last(build, path):
    module, callbacks = build(), [Export(path, weights="best"), ModelCheckpoint(path.parent, monitor="score")]
    trainer = Trainer(accelerator="cpu", max_epochs=3, callbacks=callbacks, **QUIET | {"enable_checkpointing": True})
    trainer.fit(module, DataLoader(labelled_series(), batch_size=None))
    assert_agrees(path, module.best[0], other_series())
    assert not torch.equal(next(module.parameters()), next(module.best[0].parameters()))


def test_mistakes_show_before_training(path):
    with pytest.raises(ConfigError, match='"last" or "best"'):
        Export(path, weights="first")
    module = Own()
    with pytest.raises(ExportError, match="ModelCheckpoint that monitors a score"):
        fit(module, labelled_series(), Export(path, weights="best"))
    assert module.global_step == 0
