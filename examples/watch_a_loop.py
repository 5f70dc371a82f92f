"""A plain loop whose encoder never learns. Its loss still falls, and `watch` stops it with the line."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_finetune import GradientError, watch


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(20, 8), nn.Linear(8, 3)

    def forward(self, x):
        with torch.no_grad():  # left over from a trial with a frozen encoder
            features = self.encoder(x)
        return self.head(features)


def train(model):
    optimizer = torch.optim.Adam(model.parameters())
    for x in torch.randn(100, 16, 20):
        optimizer.zero_grad()
        cross_entropy(model(x), x[:, :3].argmax(1)).backward()
        optimizer.step()


if __name__ == "__main__":
    model = Classifier()
    try:
        with watch(model):
            train(model)
    except GradientError as error:
        print(f"Stopped: {error}")
