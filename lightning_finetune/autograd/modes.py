"""Which parts of a model are frozen, and the train and eval modes that follow from that."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

_paused_rates: WeakKeyDictionary[nn.Module, dict[str, float]] = WeakKeyDictionary()


def frozen_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The largest parts that have parameters, none of them trainable."""
    trainable = [parameter.requires_grad for parameter in module.parameters()]
    if any(trainable):
        for child in module.children():
            yield from frozen_parts(child)
    elif trainable:
        yield module


def is_recurrent(module: nn.Module) -> bool:
    """Whether it is one of torch's RNNs, in Python or as part of a TorchScript archive."""
    return isinstance(module, nn.RNNBase) or getattr(module, "original_name", None) in ("RNN", "LSTM", "GRU")


def set_training_modes(model: nn.Module) -> None:
    """Train mode for what learns, eval mode for what is wholly frozen. Parts with no parameters follow their parent.

    cuDNN has no backward pass through an RNN in eval mode. So a frozen one stays in train mode, and its dropout is
    off until `resume_dropout`.
    """
    resume_dropout(model)
    model.train()
    for part in frozen_parts(model):
        part.eval()
        for rnn in filter(is_recurrent, part.modules()):
            rnn.train()
            _pause_dropout(rnn)


def resume_dropout(model: nn.Module) -> None:
    for module in model.modules():
        for name, rate in _paused_rates.pop(module, {}).items():
            setattr(module, name, rate)


def _pause_dropout(rnn: Any) -> None:
    names = ["dropout"] if isinstance(rnn, nn.RNNBase) else getattr(rnn, "names_of_dropout_rates", [])
    _paused_rates.setdefault(rnn, {name: getattr(rnn, name) for name in names})
    for name in names:
        setattr(rnn, name, 0.0)
