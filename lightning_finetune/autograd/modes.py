"""Which parts of a model are frozen, and the train and eval modes that follow from that."""

from collections.abc import Iterator

from torch import nn


def frozen_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The largest parts that have parameters, none of them trainable."""
    trainable = [parameter.requires_grad for parameter in module.parameters()]
    if any(trainable):
        for child in module.children():
            yield from frozen_parts(child)
    elif trainable:
        yield module


def set_training_modes(model: nn.Module) -> None:
    """Train mode for what learns, eval mode for what is wholly frozen. Parts with no parameters follow their parent."""
    model.train()
    for part in frozen_parts(model):
        part.eval()
