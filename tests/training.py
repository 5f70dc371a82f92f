"""Small models, a user's own LightningModule, and the hand-written loop that training tests compare with."""

import inspect
import logging
import re
import warnings
from collections import OrderedDict
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from lightning_finetune import FineTuneWarning, GradientCollector

SIZE = 5
MOMENTUM = partial(torch.optim.SGD, lr=0.05, momentum=0.8)
ADAM = partial(torch.optim.Adam, lr=0.01)
FUSED = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.0, fused=True)
SILENT = dict.fromkeys(["logger", "enable_checkpointing", "enable_model_summary", "enable_progress_bar"], False)


class Through(nn.Module):
    """Calls `function(self, x)`, and keeps the other arguments as attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def update_average(self, x):
    self.average = 0.9 * getattr(self, "average", 0) + 0.1 * x.detach().mean(0)
    return x - self.average


def linear():
    return nn.Linear(SIZE, SIZE)


def network(middle=nn.Tanh):
    """`body`, what `middle()` makes, and `head`, always from the same seed."""
    torch.manual_seed(7)
    return nn.Sequential(OrderedDict(body=linear(), middle=middle(), head=nn.Linear(SIZE, 2)))


def examples(count=4, rows=6):
    generator = torch.Generator().manual_seed(3)
    return [
        (torch.randn(rows, SIZE, generator=generator), torch.randint(2, (rows,), generator=generator))
        for _ in range(count)
    ]


def with_nan(batches, *indices):
    batches = [(features.clone(), labels) for features, labels in batches]
    for index in indices:
        batches[index][0][-1, 0] = torch.nan
    return batches


def loss_of(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


class Own(LightningModule):
    def __init__(self, net, optimizer=MOMENTUM):
        super().__init__()
        self.net = net
        self.make_optimizer = optimizer

    def training_step(self, batch):
        return loss_of(self.net, batch)

    def validation_step(self, batch):
        loss_of(self.net, batch)

    def configure_optimizers(self):
        return self.make_optimizer([parameter for parameter in self.parameters() if parameter.requires_grad])


class Manual(Own):
    def __init__(self, net, optimizer=MOMENTUM, clip=None):
        super().__init__(net, optimizer)
        self.automatic_optimization = False
        self.clip = clip

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss_of(self.net, batch))
        if self.clip:
            self.clip_gradients(optimizer, self.clip, "norm")
        optimizer.step()


class Stepping(Own):
    """Its training step is `function(self, x, labels)`. The other arguments become attributes."""

    def __init__(self, net, function, optimizer=MOMENTUM, **attributes):
        super().__init__(net, optimizer)
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def training_step(self, batch):
        return self.function(self, *batch)


def make_trainer(*callbacks, **options):
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    return Trainer(**{"accelerator": "cpu", "max_epochs": 2, "callbacks": list(callbacks), **SILENT, **options})


def serve(batches):
    return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


def fit(module, batches, *callbacks, validate=False, ckpt_path=None, **options):
    trainer = make_trainer(*callbacks, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(does not have many workers|but have no `val_dataloader`|LeafSpec)")
        validation = serve(batches) if validate else None
        trainer.fit(module, serve(batches), validation, ckpt_path=ckpt_path, weights_only=True)
    return trainer


def by_hand(model, batches, optimizer=MOMENTUM, *, epochs=2, accumulate=1, clip=None, extra=None, each_epoch=None):
    """The reference. `extra(model)` is added to the loss, and `each_epoch(model, epoch)` runs before an epoch."""
    stepper = optimizer(model.parameters())
    for epoch in range(epochs):
        if each_epoch:
            each_epoch(model, epoch)
        for start in range(0, len(batches), accumulate):
            stepper.zero_grad()
            loss = sum(loss_of(model, batch) for batch in batches[start : start + accumulate]) / accumulate
            (loss + (extra(model) if extra else 0)).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            stepper.step()
    return model


def assert_same(model, reference, tolerance=1e-5):
    state = {name: getattr(value, "full_tensor", value.clone)() for name, value in model.state_dict().items()}
    torch.testing.assert_close(state, dict(reference.state_dict()), atol=tolerance, rtol=0)


def assert_trains_as_without_us(build, batches, warning=None, on_fault="raise", **options):
    """With GradientCollector, `build()` ends with the very same weights, and gives just this warning or none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(watched := build(), batches, GradientCollector(on_fault=on_fault), **options)
        fit(stock := build(), batches, **options)
    said = [str(each.message) for each in caught if each.category is FineTuneWarning]
    assert len(said) == (warning is not None), said
    assert all(re.search(warning, message, re.DOTALL) for message in said), said
    assert_same(watched, stock, 0)


def line_of(function, text):
    """A pattern for how a message cites the first line of the function that holds the text."""
    lines, first = inspect.getsourcelines(function)
    number = first + next(index for index, line in enumerate(lines) if text in line)
    return re.escape(f"({Path(inspect.getsourcefile(inspect.unwrap(function))).name}:{number})")


@contextmanager
def no_warning(category=FineTuneWarning):
    with warnings.catch_warnings():
        warnings.simplefilter("error", category)
        yield
