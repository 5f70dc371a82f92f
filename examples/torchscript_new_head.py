"""Fine-tune an encoder that exists only as a TorchScript archive under a new head, and write one archive.

python examples/torchscript_new_head.py OUTPUT_FOLDER
"""

import sys
from functools import partial
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_finetune import Export, FineTuneModule, Unfreeze, export_model, load_torchscript


class Classifier(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(32, 2)

    def forward(self, features):
        return self.head(self.encoder(features))


def make_rows(count):
    features = torch.randn(count, 8)
    return features, (features[:, 0] * features[:, 1] > 0).long()


def main(folder):
    torch.manual_seed(0)
    # This stands for the archive that you were given.
    given = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1))
    export_model(given, folder / "encoder.pt", (torch.randn(4, 8),))

    model = Classifier(load_torchscript(folder / "encoder.pt"))
    module = FineTuneModule(model, nn.functional.cross_entropy, optimizer=partial(torch.optim.AdamW, lr=0.02))
    trainer = lightning.Trainer(
        max_epochs=6,
        callbacks=[Unfreeze({"encoder.*": 1}), Export(folder / "classifier.pt")],  # The first epoch trains the head.
        devices=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(module, DataLoader(TensorDataset(*make_rows(1024)), batch_size=32, shuffle=True))

    features, labels = make_rows(500)
    predicted = load_torchscript(folder / "classifier.pt")(features).argmax(-1)
    print(f"accuracy of classifier.pt: {(predicted == labels).float().mean():.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "outputs/torchscript_new_head"))
