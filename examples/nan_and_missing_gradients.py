"""Two faults that stock Lightning trains through without a word: a NaN gradient, and a gradient that never arrives."""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_finetune import GradientCollector, GradientError


class Classifier(LightningModule):
    def __init__(self, forgotten_no_grad=False):
        super().__init__()
        self.encoder = nn.Linear(8, 16)
        self.head = nn.Linear(16, 2)
        self.forgotten_no_grad = forgotten_no_grad

    def training_step(self, batch):
        features, labels = batch
        with torch.set_grad_enabled(not self.forgotten_no_grad):
            embedding = self.encoder(features)
        return nn.functional.cross_entropy(self.head(embedding), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def train(model, callbacks, missing_value=False):
    features = torch.randn(128, 8)
    labels = (features[:, 0] > 0).long()
    if missing_value:
        features[50, 3] = torch.nan
    trainer = Trainer(max_epochs=1, callbacks=callbacks, logger=False, enable_checkpointing=False)
    trainer.fit(model, DataLoader(TensorDataset(features, labels), batch_size=16))
    return model


def count_nan(model):
    return sum(weight.isnan().sum().item() for weight in model.parameters())


if __name__ == "__main__":
    print(f"Stock Lightning: {count_nan(train(Classifier(), [], missing_value=True))} weights are NaN")
    collector = GradientCollector()
    model = train(Classifier(), [collector], missing_value=True)
    print(f"With GradientCollector: {count_nan(model)} weights are NaN, {collector.skipped_steps} step skipped")

    model = Classifier(forgotten_no_grad=True)
    before = model.encoder.weight.clone()
    print(f"Stock Lightning: the encoder moved by {(train(model, []).encoder.weight - before).norm():.1f}")
    try:
        train(Classifier(forgotten_no_grad=True), [GradientCollector()])
    except GradientError as error:
        print(f"With GradientCollector: {error}")
