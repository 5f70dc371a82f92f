"""An ordinary Lightning project with two faults that train on without a word. GradientCollector names both."""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from lightning_finetune import GradientCollector


class Classifier(LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(20, 8)
        self.head = nn.Sequential(nn.Linear(8, 3), nn.Softmax(-1))

    def training_step(self, batch):
        with torch.no_grad():  # left over from a trial with a frozen encoder
            features = self.encoder(batch[0])
        return cross_entropy(self.head(features), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    loader = DataLoader(TensorDataset(torch.randn(64, 20), torch.randint(3, (64,))), batch_size=16)
    trainer = Trainer(max_epochs=3, logger=False, enable_checkpointing=False, callbacks=[GradientCollector()])
    trainer.fit(Classifier(), loader)
