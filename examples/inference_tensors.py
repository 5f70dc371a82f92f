"""RuntimeError: Inference tensors cannot be saved for backward.

A new head is trained on an encoder that runs under torch.inference_mode(). One callback repairs it.
"""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_finetune import CloneInferenceTensors


class Classifier(LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(8, 16).requires_grad_(False)
        self.head = nn.Linear(16, 2)

    def forward(self, features):
        with torch.inference_mode():
            embedding = self.encoder(features)
        return self.head(embedding)

    def training_step(self, batch):
        features, labels = batch
        return nn.functional.cross_entropy(self(features), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), lr=0.05)


def accuracy_after_training(callbacks):
    torch.manual_seed(0)
    features = torch.randn(256, 8)
    labels = (features[:, 0] > 0).long()
    model = Classifier()
    trainer = Trainer(max_epochs=5, callbacks=callbacks, logger=False, enable_checkpointing=False)
    trainer.fit(model, DataLoader(TensorDataset(features, labels), batch_size=32))
    with torch.no_grad():
        return (model(features).argmax(1) == labels).float().mean().item()


if __name__ == "__main__":
    try:
        accuracy_after_training([])
    except RuntimeError as error:
        print(f"Stock Lightning: {error}")
    print(f"With CloneInferenceTensors: accuracy {accuracy_after_training([CloneInferenceTensors()]):.2f}")
