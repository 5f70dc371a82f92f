"""Small models, and the ways in which people save them as TorchScript."""

import copy
import warnings

import torch
from torch import nn

from lightning_finetune.torchscript import access

WAYS = ["scripted", "traced_in_eval", "traced_in_train"]


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(5, 6, 3), nn.BatchNorm1d(6), nn.RReLU(), nn.Dropout1d(0.2))
        self.norm = nn.InstanceNorm1d(6, affine=True, track_running_stats=True)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(6, 3))

    def forward(self, features):
        return self.head(self.norm(self.body(features)).amax(-1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, num_layers=2, dropout=0.3, batch_first=True)
        self.head = nn.Linear(4, 3)

    def forward(self, features):
        return self.head(self.lstm(features)[0][:, -1])


class Shared(nn.Module):
    """Tied weights, layers that are called twice, and two layers of one class with the same rate."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.second.weight = self.first.weight
        self.norm = nn.BatchNorm1d(5)
        self.early, self.late = nn.Dropout(0.2), nn.Dropout(0.2)

    def forward(self, features):
        hidden = self.norm(self.early(self.first(features).tanh()))
        hidden = self.norm(self.early(self.second(hidden).tanh()))
        hidden = nn.functional.dropout(self.late(hidden), 0.1, self.training)
        return self.head(hidden.mean(1))


MODELS = [Convolutional, Recurrent, Shared]


class NewHead(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(3, 3)

    def forward(self, features):
        return self.head(self.encoder(features).tanh())


def seeded(make, *arguments):
    torch.manual_seed(0)
    return make(*arguments)


def features(rows=6, seed=0):
    return torch.randn(rows, 5, 4, generator=torch.Generator().manual_seed(seed))


def batches(count=4):
    return [(features(seed=seed), torch.arange(6) % 3) for seed in range(count)]


def save(model, way, path, example=None):
    """Write `model` as an archive, and leave the model as it is."""
    copied = copy.deepcopy(model).train(way != "traced_in_eval")
    if way == "scripted":
        compiled = access.script(copied)
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", torch.jit.TracerWarning)
            compiled = access.trace(copied, features() if example is None else example, check_trace=False)
        compiled.load_state_dict(model.state_dict())  # Tracing in train mode moved the running statistics.
    access.save(compiled, path)
    return path


def train(model, data=None, seed=1):
    """A hand-written loop."""
    torch.manual_seed(seed)
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)
    for inputs, target in data or batches():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), target).backward()
        optimizer.step()
    return model


def assert_same_state(model, twin, tolerance=0.0):
    torch.testing.assert_close(dict(model.state_dict()), dict(twin.state_dict()), rtol=0, atol=tolerance)
