"""Takes the targets out of a training call. A served model has none, and a model that got them returns its loss."""

import re
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor, nn

from lightning_finetune.errors import ExportError
from lightning_finetune.export.calls import Call, plain_call, with_items
from lightning_finetune.export.copies import Copies
from lightning_finetune.export.reference import Reference, difference
from lightning_finetune.export.signature import Signature, forward_parameters, in_forward_order, positional_names
from lightning_finetune.introspect.batches import TARGET_KEY

_NAME_OF_A_TARGET = re.compile(r"y|(\w+_)?(label|target)s?(_ids)?|(start|end)_positions|num_items_in_batch")


def answer(copies: Copies, call: Call, label: str) -> list[Tensor]:
    """The model's output on a call. Raises ExportError if it fails."""
    signature = Signature.of(copies.untouched, call)
    inputs = signature.inputs_of(in_forward_order(copies.untouched, call))
    return Reference(copies, signature, inputs, label).example.expected


def without_targets(copies: Copies, call: Call, target_of_batch: Any, label: str, *, is_declared: bool) -> Call:
    """A plain copy of a call that the model takes. An argument stays unless the model is shown not to need it.

    `labels` goes whenever the model runs without it, unless the user's own example has it and it changes the answer.
    """
    whole = plain_call(call, label)
    dropped = [*_names_of_targets(copies.untouched, call, target_of_batch)]
    bare = _without(copies.untouched, whole, dropped)
    if len(bare.leaves()) != len(whole.leaves()) or TARGET_KEY in dropped:
        with suppress(ExportError):
            outputs = answer(copies, plain_call(bare, label), label)
            if (TARGET_KEY in dropped and not is_declared) or not _needs_targets(copies, whole, outputs):
                return bare
    return _without_unused_targets(copies, whole, answer(copies, whole, label))


def _without_unused_targets(copies: Copies, call: Call, outputs: list[Tensor]) -> Call:
    """Put None for each target inside an argument that changes nothing. A forecaster needs its past, not its future."""
    for path, value in call.leaves().items():
        if len(path) > 1 and isinstance(value, Tensor) and _NAME_OF_A_TARGET.fullmatch(str(path[-1])):
            bare = call.mapped(lambda other, leaf, path=path: None if other == path else leaf)  # type: ignore[misc]
            with suppress(ExportError):
                if bare.tensors() and difference(answer(copies, bare, ""), outputs)[0] == 0:
                    call = bare
    return call


def _names_of_targets(model: nn.Module, call: Call, target_of_batch: Any) -> list[str]:
    named = {**dict(zip(positional_names(model), call.args, strict=False)), **call.kwargs}
    keys = [key for value in (*call.args, *call.kwargs.values()) if isinstance(value, Mapping) for key in value]
    by_identity = [name for name, value in named.items() if value is target_of_batch is not None]
    return [*by_identity, *(name for name in (*named, *keys) if _NAME_OF_A_TARGET.fullmatch(str(name)))]


def _without(model: nn.Module, call: Call, names: list[str]) -> Call:
    optional = {each.name: each.default for each in forward_parameters(model) if each.default is not each.empty}
    required = {each.name for each in forward_parameters(model)} - optional.keys()
    args = [_without_keys(value, names) for value in call.args]
    for position, name in reversed(list(enumerate(positional_names(model)[: len(args)]))):
        if name in names and name in optional:
            args[position : position + 1] = [] if position == len(args) - 1 else [optional[name]]
    kept = {name: value for name, value in call.kwargs.items() if name not in names or name in required}
    kwargs = {name: _without_keys(value, names) for name, value in kept.items()}
    labels = call.kwargs.get(TARGET_KEY)
    if isinstance(labels, Tensor) and _decodes_its_labels(model, labels) and kwargs.get("decoder_input_ids") is None:
        kwargs["decoder_input_ids"] = labels.clamp(min=0)
    return Call(tuple(args), kwargs)


def _without_keys(value: Any, names: list[str]) -> Any:
    if not isinstance(value, MutableMapping) or is_dataclass(value):
        return value
    return with_items(value, {key: item for key, item in value.items() if key not in names})


def _decodes_its_labels(model: nn.Module, labels: Tensor) -> bool:
    """Whether the model makes its decoder's input from the labels, as T5 does. BART would else use its input."""
    configs = (getattr(part, "config", None) for part in model.modules() if hasattr(part, "generate"))
    return labels.dim() == 2 and any(getattr(config, "is_encoder_decoder", False) for config in configs)


def _needs_targets(copies: Copies, whole: Call, outputs: list[Tensor]) -> bool:
    """Whether the model, which gives `outputs` without its targets, is shown to make more than a loss of them."""
    try:
        with_targets = answer(copies, whole, "")
    except ExportError:  # In eval mode it takes only the call without them.
        return False
    losses = [sum(tensor.dim() == 0 for tensor in each) for each in (with_targets, outputs)]
    return losses[0] <= losses[1] and difference(outputs, with_targets)[0] != 0
