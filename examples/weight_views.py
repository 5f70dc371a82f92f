"""RuntimeError: Output 0 of UnbindBackward0 is a view and its base ... has been modified inplace.

A model keeps `list(weight)` for an L2 penalty, and fails at its second step. GradientCollector names the attribute,
and Regularize gives the penalty with no views.
"""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_finetune import GradientCollector, GradientError, Penalty, Regularize


class Regression(LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 1, bias=False)

    def training_step(self, batch):
        features, targets = batch
        return nn.functional.mse_loss(self.linear(features), targets)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class RegressionWithViews(Regression):
    def __init__(self):
        super().__init__()
        self.penalized = list(self.linear.weight)

    def training_step(self, batch):
        return super().training_step(batch) + sum(row.square().sum() for row in self.penalized)


def train(model, callbacks):
    # Without a penalty each weight would end at 1. With l2=1 the best value is 0.5.
    features = 2 * torch.eye(4).repeat(20, 1)
    rows = TensorDataset(features, features.sum(1, keepdim=True))
    trainer = Trainer(max_epochs=2, callbacks=callbacks, logger=False, enable_checkpointing=False)
    trainer.fit(model, DataLoader(rows, batch_size=4))
    return model


if __name__ == "__main__":
    try:
        train(RegressionWithViews(), [])
    except RuntimeError as error:
        print(f"Stock Lightning: {error}")
    try:
        train(RegressionWithViews(), [GradientCollector()])
    except GradientError as error:
        print(f"With GradientCollector: {error}")
    model = train(Regression(), [Regularize({"linear.weight": Penalty(l2=1.0)})])
    print(f"With Regularize: mean weight {model.linear.weight.mean():.3f}")
