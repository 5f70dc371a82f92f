"""Finds an example for a model that is being trained, in what its module declares, its step passes or a batch holds."""

import re
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_finetune.errors import ExportError
from lightning_finetune.export.model.calls import Arguments, as_call, plain_call
from lightning_finetune.export.model.copying import ModelCopies
from lightning_finetune.export.model.reference import answer, difference
from lightning_finetune.export.training.steps import StepCalls
from lightning_finetune.introspect.batches import TARGET_KEY, target_of
from lightning_finetune.introspect.nested import with_items
from lightning_finetune.introspect.signatures import (
    argument_names,
    defaults_of,
    positional_names,
    positional_range,
    required_names,
    takes_any_keyword,
)

_FIX = "Give Export its example_inputs: a tuple of forward's arguments, or a mapping of its keyword arguments."
_DECLARED = "example_input_array"
_LARGEST_PLAUSIBLE, _SMALLEST_PLAUSIBLE = 1e20, 1e-30
_NAME_OF_A_TARGET = re.compile(r"y|(\w+_)?(label|target)s?(_ids)?|(start|end)_positions|num_items_in_batch")


def find_example(copies: ModelCopies, declared: Any, batch: Any, calls: StepCalls) -> tuple[Arguments, bool]:
    """The first candidate that the model takes in eval mode, less its targets, and whether it is the step's call.

    `declared` is the module's `example_input_array`.
    """
    failures = []
    target = None if isinstance(batch, Mapping) else target_of(batch)  # Those of a mapping are known by their names.
    for origin, candidate in _candidates(declared, batch, calls):
        try:
            call = _call_from_batch(copies.untouched, batch) if candidate is None else candidate
            example = _without_targets(copies, call, target, origin)
        except ExportError as error:
            failures.append(str(error).partition("\n")[0])
        else:
            return example, call is calls.of_model
    shown = failures[: 1 if calls.of_model is not None and declared is None else 2]
    raise ExportError("\n".join(["Export found no inputs that forward takes in eval mode.", *shown, _FIX]))


def _candidates(declared: Any, batch: Any, calls: StepCalls) -> Iterator[tuple[str, Arguments | None]]:
    """None stands for the batch."""
    if declared is not None:
        yield _DECLARED, _with_real_values(as_call(declared), calls.of_model)
    if calls.of_model is not None:
        yield "what the training step passes to it", calls.of_model
    # A step that calls `self.net(x, mask)` shows better than the batch's order what the inputs are.
    in_batch = set(map(id, Arguments((batch,), {}).tensors()))
    if (inner := calls.of_network) is not None and in_batch.issuperset(map(id, inner.tensors())):
        yield "what the training step passes to its network", inner
    yield "the first batch", None
    for child, call in calls.of_children.items():
        yield f"what the training step passes to its {type(child).__name__}", call


def _with_real_values(declared: Arguments, step: Arguments | None) -> Arguments:
    """An `example_input_array` often gives only shapes, in zeros or in memory that was never written."""
    real = dict(enumerate(step.tensors() if step is not None else ()))
    positions = iter(range(len(declared.tensors())))

    def filled(_: Any, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        other = real.get(next(positions))
        if not _is_placeholder(value):
            return value
        if other is not None and (other.dtype, other.shape[1:]) == (value.dtype, value.shape[1:]) and len(other):
            return other.detach()[torch.arange(len(value), device=other.device) % len(other)]
        return torch.zeros_like(value) if _is_unwritten(value) else value

    return declared.mapped(filled)


def _is_unwritten(tensor: Tensor) -> bool:
    if not tensor.is_floating_point():
        return False
    sizes = tensor.detach().abs()
    return bool((~(sizes < _LARGEST_PLAUSIBLE) | ((sizes > 0) & (sizes < _SMALLEST_PLAUSIBLE))).any())


def _is_placeholder(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_meta and tensor.dim() > 0 and tensor.numel() > 0
    return is_dense and (_is_unwritten(tensor) or bool((tensor == tensor.flatten()[0]).all()))


def _call_from_batch(model: nn.Module, batch: Any) -> Arguments:
    """What `forward` takes of a batch: a sequence less its target, or the values of a mapping by their names."""
    named, required = argument_names(model), required_names(model)
    if isinstance(batch, Mapping):
        if len(required) == 1 and all(name not in batch for name in named):
            return Arguments((batch,), {})
        if missing := [name for name in required if name not in batch]:
            raise ExportError(f"forward needs {missing}, but a batch has the keys {list(batch)}.")
        keys = [name for name in named if name in batch]
        if takes_any_keyword(model):
            keys += [key for key in batch if key not in keys and isinstance(batch[key], Tensor)]
        return Arguments((), {key: batch[key] for key in keys if batch[key] is not None})
    if not isinstance(batch, Sequence) or isinstance(batch, str):
        return Arguments((batch,), {})
    if len(batch) == 2 and isinstance(batch[0], Mapping):
        return _call_from_batch(model, batch[0])
    _, most = positional_range(model)
    count = int(min(max(len(batch) - 1, len(required), 1), most))
    return Arguments(tuple(batch[:count]), {})


def _without_targets(copies: ModelCopies, call: Arguments, target_of_batch: Any, label: str) -> Arguments:
    """A plain copy of a call, less the targets. A served model has none, and a model that got them returns its loss.

    An argument stays unless the model is shown not to need it.
    `labels` goes whenever the model runs without it, unless the user's own example has it and it changes the answer.
    """
    whole = plain_call(call, label)
    dropped = [*_names_of_targets(copies.untouched, call, target_of_batch)]
    bare = _without(copies.untouched, whole, dropped)
    if len(bare.leaves()) != len(whole.leaves()) or TARGET_KEY in dropped:
        with suppress(ExportError):
            outputs = answer(copies, plain_call(bare, label), label)
            if (TARGET_KEY in dropped and label != _DECLARED) or not _needs_targets(copies, whole, outputs):
                return bare
    return _without_unused_targets(copies, whole, answer(copies, whole, label))


def _without_unused_targets(copies: ModelCopies, call: Arguments, outputs: list[Tensor]) -> Arguments:
    """Put None for each target inside an argument that changes nothing. A forecaster needs its past, not its future."""
    for path, value in call.leaves().items():
        if len(path) > 1 and isinstance(value, Tensor) and _NAME_OF_A_TARGET.fullmatch(str(path[-1])):
            bare = call.mapped(lambda other, leaf, path=path: None if other == path else leaf)  # type: ignore[misc]
            with suppress(ExportError):
                if bare.tensors() and difference(answer(copies, bare), outputs)[0] == 0:
                    call = bare
    return call


def _names_of_targets(model: nn.Module, call: Arguments, target_of_batch: Any) -> list[str]:
    named = {**dict(zip(positional_names(model), call.args, strict=False)), **call.kwargs}
    keys = [key for value in (*call.args, *call.kwargs.values()) if isinstance(value, Mapping) for key in value]
    by_identity = [name for name, value in named.items() if value is target_of_batch is not None]
    return [*by_identity, *(name for name in (*named, *keys) if _NAME_OF_A_TARGET.fullmatch(str(name)))]


def _without(model: nn.Module, call: Arguments, names: list[str]) -> Arguments:
    optional, required = defaults_of(model), required_names(model)
    args = [_without_keys(value, names) for value in call.args]
    for position, name in reversed(list(enumerate(positional_names(model)[: len(args)]))):
        if name in names and name in optional:
            args[position : position + 1] = [] if position == len(args) - 1 else [optional[name]]
    kept = {name: value for name, value in call.kwargs.items() if name not in names or name in required}
    kwargs = {name: _without_keys(value, names) for name, value in kept.items()}
    labels = call.kwargs.get(TARGET_KEY)
    if isinstance(labels, Tensor) and _decodes_its_labels(model, labels) and kwargs.get("decoder_input_ids") is None:
        kwargs["decoder_input_ids"] = labels.clamp(min=0)
    return Arguments(tuple(args), kwargs)


def _without_keys(value: Any, names: list[str]) -> Any:
    if not isinstance(value, MutableMapping) or is_dataclass(value):
        return value
    return with_items(value, {key: item for key, item in value.items() if key not in names})


def _decodes_its_labels(model: nn.Module, labels: Tensor) -> bool:
    """Whether the model makes its decoder's input from the labels, as T5 does. BART would else use its input."""
    configs = (getattr(part, "config", None) for part in model.modules() if hasattr(part, "generate"))
    return labels.dim() == 2 and any(getattr(config, "is_encoder_decoder", False) for config in configs)


def _needs_targets(copies: ModelCopies, whole: Arguments, outputs: list[Tensor]) -> bool:
    """Whether the model, which gives `outputs` without its targets, is shown to make more than a loss of them."""
    try:
        with_targets = answer(copies, whole)
    except ExportError:  # In eval mode it takes only the call without them.
        return False
    losses = [sum(tensor.dim() == 0 for tensor in each) for each in (with_targets, outputs)]
    return losses[0] <= losses[1] and difference(outputs, with_targets)[0] != 0
