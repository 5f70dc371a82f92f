"""Transfer an image model to a new task: first the new head alone, then the last block, never the stem.

The pictures are drawn here and the backbone is pretrained here, so nothing is downloaded. A torchvision model works
the same way, with patterns such as "layer4.*".
"""

from collections import OrderedDict
from functools import partial

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from lightning_finetune import FineTuneModule, Unfreeze


def stripes(directions, count):
    """Noisy pictures of stripes. The label says in which of the directions they run."""
    labels = torch.randint(len(directions), (count,))
    grid = torch.cartesian_prod(torch.arange(12.0), torch.arange(12.0))
    phases = torch.tensor(directions)[labels] @ grid.T + 6 * torch.rand(count, 1)
    pictures = phases.sin().view(count, 1, 12, 12) + 0.3 * torch.randn(count, 1, 12, 12)
    return DataLoader(TensorDataset(pictures, labels), batch_size=16)


def convolution(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def fit(model, directions, callbacks, learning_rates=None):
    module = FineTuneModule(
        model,
        nn.CrossEntropyLoss(),
        optimizer=partial(torch.optim.AdamW, lr=0.01),
        learning_rates=learning_rates,
        metrics={"accuracy": MulticlassAccuracy(len(directions), average="micro")},
    )
    trainer = Trainer(max_epochs=3, callbacks=callbacks, logger=False, enable_checkpointing=False)
    trainer.fit(module, stripes(directions, 256), stripes(directions, 96))
    return trainer.callback_metrics["val/accuracy"]


if __name__ == "__main__":
    torch.manual_seed(0)
    pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = nn.Sequential(
        OrderedDict(stem=convolution(1, 8), block=convolution(8, 16), pool=pool, head=nn.Linear(16, 2))
    )
    fit(model, [(1.0, 0.0), (0.0, 1.0)], [])
    stem = {name: value.clone() for name, value in model.stem.state_dict().items()}

    model.head = nn.Linear(16, 3)
    schedule = Unfreeze({"block.*": 1, "stem.*": None})
    accuracy = fit(model, [(1.0, 0.0), (1.0, 1.0), (1.0, -1.0)], [schedule], learning_rates={"head.*": 0.05})

    unchanged = all(torch.equal(value, stem[name]) for name, value in model.stem.state_dict().items())
    print(f"Accuracy on the new task: {accuracy:.2f}")
    print(f"The stem's weights and batch norm statistics are unchanged: {unchanged}")
