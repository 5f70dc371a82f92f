"""Train mode for the parts of a model that learn, and eval mode for those that are frozen."""

from weakref import WeakKeyDictionary

from torch import nn

from lightning_finetune.autograd.parameters import frozen_parts

_paused_rates: WeakKeyDictionary[nn.Module, dict[str, float]] = WeakKeyDictionary()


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
            names = ["dropout"] if isinstance(rnn, nn.RNNBase) else getattr(rnn, "names_of_dropout_rates", [])
            _paused_rates.setdefault(rnn, {name: getattr(rnn, name) for name in names})
            for name in names:
                setattr(rnn, name, 0.0)


def resume_dropout(model: nn.Module) -> None:
    for module in model.modules():
        for name, rate in _paused_rates.pop(module, {}).items():
            setattr(module, name, rate)
