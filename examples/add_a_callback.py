"""An ordinary Lightning project. The two marked lines add checked gradients and a logged gradient norm."""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader

from lightning_finetune import GradientCollector  # added


class Autoencoder(LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(20, 8), nn.Tanh())
        self.decoder = nn.Linear(8, 20)

    def training_step(self, batch):
        return nn.functional.mse_loss(self.decoder(self.encoder(batch)), batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    trainer = Trainer(
        max_epochs=3,
        logger=False,
        enable_checkpointing=False,
        callbacks=[GradientCollector()],  # added
    )
    trainer.fit(Autoencoder(), DataLoader(torch.randn(256, 20), batch_size=32))
    print(f"Last gradient norm: {trainer.callback_metrics['train/grad_norm']:.3f}")
