"""A plain loop under `watch`, for the many faulty and sound programs that each check has to tell apart."""

import warnings

import torch
from torch.nn.functional import cross_entropy

from lightning_finetune import FineTuneWarning, watch


def labelled(count, *shape, rows=8):
    return [(x, x.flatten(1)[:, :3].argmax(1)) for x in torch.randn(count, rows, *shape)]


def train(model, batches, loss=None, *, epochs=1, validation=(), optimizer=None, after_epoch=lambda: None):
    loss = loss or (lambda x, y: cross_entropy(model(x), y))
    optimizer = optimizer or torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.1)
    for _ in range(epochs):
        for batch in batches:
            optimizer.zero_grad()
            loss(*batch).backward()
            optimizer.step()
        if validation:
            model.eval()
            with torch.no_grad():
                for batch in validation:
                    loss(*batch)
            model.train()
        after_epoch()


def found_in(model, loop):
    """The names of the checks that speak while `loop()` runs, as one text."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FineTuneWarning)
        with watch(model, on_fault="warn") as session:
            loop()
    return " ".join(sorted(finding.check for finding in session.findings))


def found(model, *args, **kwargs):
    return found_in(model, lambda: train(model, *args, **kwargs))
