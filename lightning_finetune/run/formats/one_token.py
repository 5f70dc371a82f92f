"""Where the head reads one token of a row, an exported file computes the encoder's last linear layers for no other.

Such a layer gets that token alone, and the sum with the residual spreads its result over the row again, where it is
right at that token. Only a trace or torch.export takes this way, so the file is verified against the plain model.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_finetune.export.model.copying import ModelCopies
from lightning_finetune.models.classifiers import NativeClassifier, Pooling, TextClassifier
from lightning_finetune.torchscript.access import is_tracing

_FEWEST_TOKENS, _TOKENS_TO_TRY = 3, 16
_ROUNDING = 1e-5


class _Cut:
    """The hooks. With no pooling the head is transformers' own, of which most read the first column."""

    def __init__(self, pooling: Pooling | None, *, is_trial: bool) -> None:
        self._pooling, self._is_trial = pooling, is_trial
        self._mask: Any = None

    def _is_on(self) -> bool:
        return self._is_trial or is_tracing() or torch.compiler.is_compiling()

    def note_mask(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._mask = kwargs.get("attention_mask") if self._is_on() else None

    def one_token(self, _: nn.Module, args: tuple[Tensor]) -> Tensor | None:
        (hidden,) = args
        if not self._is_on():
            return None
        if self._pooling is None:
            return hidden[:, 0, None]
        width = torch.ones_like(hidden[:, :, 0]).long().sum(1)  # ONNX takes no remainder by a size.
        # The remainder serves a row of mere padding, and the layer that follows one that was cut.
        places = (self._pooling.one_token(self._mask).cumsum(1) == 0).long().sum(1) % width
        return hidden.gather(1, places[:, None, None].expand(-1, 1, hidden.size(2)))


def layers_for_one_token(model: nn.Module, row: Sequence[Tensor]) -> list[str]:
    """The linear layers that a trial shows to need no other token, from the last one back. `row` is a batch of one."""
    if not isinstance(model, NativeClassifier | TextClassifier) or model.per_token or row[0].size(1) < _FEWEST_TOKENS:
        return []
    if isinstance(model, TextClassifier) and not model.pooling.reads_one_token:
        return []
    copies, inputs, names = ModelCopies(model), _with_left_padding(row), list[str]()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            expected, called = _vectors_and_layers(copies.fresh(), inputs)
            for name in reversed(called):
                trial: Any = copies.fresh()
                cut_to_one_token(trial, [*names, name], is_trial=True)
                if not (trial.vectors(*inputs) - expected).abs().max() <= _ROUNDING * expected.abs().max():
                    break
                names.append(name)
        except Exception:  # The attention's layers fail on one token, in each architecture in a way of its own.
            return names
    return names


def cut_to_one_token(model: Any, layers: Sequence[str], *, is_trial: bool = False) -> None:
    """Works in place. `layers` are named within the encoder."""
    cut = _Cut(getattr(model, "pooling", None), is_trial=is_trial)
    model.encoder.register_forward_pre_hook(cut.note_mask, with_kwargs=True)
    for name in layers:
        model.encoder.get_submodule(name).register_forward_pre_hook(cut.one_token)


def _with_left_padding(row: Sequence[Tensor]) -> list[Tensor]:
    """The start of the row twice, the second time with its first token masked."""
    inputs = [tensor[:, :_TOKENS_TO_TRY].repeat(2, 1) for tensor in row]
    inputs[1][1, 0] = 0
    return inputs


def _vectors_and_layers(model: Any, inputs: Sequence[Tensor]) -> tuple[Tensor, list[str]]:
    """What the head gets, and the encoder's linear layers that get a vector for each token, as they are called."""
    names = {layer: name for name, layer in model.encoder.named_modules() if isinstance(layer, nn.Linear)}
    called = {}

    def note(layer: nn.Linear, args: tuple[Tensor, ...]) -> None:
        if args[0].shape[:-1] == inputs[0].shape:
            called[layer] = names[layer]

    for layer in names:
        layer.register_forward_pre_hook(note)
    return model.vectors(*inputs), list(called.values())
