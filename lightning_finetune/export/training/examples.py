"""Finds an example for a model that is being trained, in what its module declares, its step passes or a batch holds."""

import re
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_finetune.errors import ExportError
from lightning_finetune.export.model.calls import (
    Arguments,
    as_call,
    forward_parameters,
    plain_call,
    positional_names,
    with_items,
)
from lightning_finetune.export.model.copying import ModelCopies
from lightning_finetune.export.model.reference import answer, difference
from lightning_finetune.export.training.steps import StepCalls
from lightning_finetune.introspect.batches import TARGET_KEY

_FIX = "Give Export its example_inputs: a tuple of forward's arguments, or a mapping of its keyword arguments."
_DECLARED = "example_input_array"
_LARGEST_PLAUSIBLE, _SMALLEST_PLAUSIBLE = 1e20, 1e-30
_NAME_OF_A_TARGET = re.compile(r"y|(\w+_)?(label|target)s?(_ids)?|(start|end)_positions|num_items_in_batch")


class Sources(NamedTuple):
    declared: Any
    """The module's `example_input_array`."""
    batch: Any
    calls: StepCalls | None


class Found(NamedTuple):
    example: Arguments
    is_from_the_step: bool


def find_example(copies: ModelCopies, sources: Sources) -> Found:
    """The first candidate that the model takes in eval mode, less what serves only its loss."""
    failures = []
    step = sources.calls.of_model if sources.calls else None
    for origin, candidate in _candidates(sources):
        try:
            call = candidate if isinstance(candidate, Arguments) else _call_from_batch(copies.untouched, sources.batch)
            is_declared = origin == _DECLARED
            example = without_targets(copies, call, _target_of(sources.batch), origin, is_declared=is_declared)
        except ExportError as error:
            failures.append(str(error).partition("\n")[0])
        else:
            return Found(example, step is not None and candidate is step)
    shown = failures[: 1 if step is not None and sources.declared is None else 2]
    raise ExportError("\n".join(["Export found no inputs that forward takes in eval mode.", *shown, _FIX]))


def _candidates(sources: Sources) -> Iterator[tuple[str, Arguments | None]]:
    """None stands for the batch."""
    step = sources.calls.of_model if sources.calls else None
    children = sources.calls.of_children if sources.calls else {}
    if sources.declared is not None:
        yield _DECLARED, _with_real_values(as_call(sources.declared), step)
    if step is not None:
        yield "what the training step passes to it", step
    # A step that calls `self.net(x, mask)` shows better than the batch's order what the inputs are.
    inner = sources.calls.of_network if sources.calls else None
    in_batch = set(map(id, Arguments((sources.batch,), {}).tensors()))
    if inner is not None and in_batch.issuperset(map(id, inner.tensors())):
        yield "what the training step passes to its network", inner
    yield "the first batch", None
    for child, call in children.items():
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


def _target_of(batch: Any) -> Any:
    return batch[-1] if isinstance(batch, tuple | list) and len(batch) > 1 else None


def _call_from_batch(model: nn.Module, batch: Any) -> Arguments:
    """What `forward` takes of a batch: a sequence less its target, or the values of a mapping by their names."""
    parameters = forward_parameters(model)
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    required = [each.name for each in named if each.default is each.empty]
    if isinstance(batch, Mapping):
        if len(required) == 1 and all(each.name not in batch for each in named):
            return Arguments((batch,), {})
        if missing := [name for name in required if name not in batch]:
            raise ExportError(f"forward needs {missing}, but a batch has the keys {list(batch)}.")
        keys = [each.name for each in named if each.name in batch]
        if any(each.kind is each.VAR_KEYWORD for each in parameters):
            keys += [key for key in batch if key not in keys and isinstance(batch[key], Tensor)]
        return Arguments((), {key: batch[key] for key in keys if batch[key] is not None})
    if not isinstance(batch, Sequence) or isinstance(batch, str):
        return Arguments((batch,), {})
    if len(batch) == 2 and isinstance(batch[0], Mapping):
        return _call_from_batch(model, batch[0])
    if len(required) > len(batch):
        raise ExportError(f"forward needs {len(required)} arguments, but a batch has {len(batch)} items.")
    count = max(len(batch) - 1, len(required), 1)
    if not any(each.kind is each.VAR_POSITIONAL for each in parameters):
        count = min(count, sum(each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters))
    return Arguments(tuple(batch[:count]), {})


def without_targets(
    copies: ModelCopies, call: Arguments, target_of_batch: Any, label: str, *, is_declared: bool
) -> Arguments:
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


def _without_unused_targets(copies: ModelCopies, call: Arguments, outputs: list[Tensor]) -> Arguments:
    """Put None for each target inside an argument that changes nothing. A forecaster needs its past, not its future."""
    for path, value in call.leaves().items():
        if len(path) > 1 and isinstance(value, Tensor) and _NAME_OF_A_TARGET.fullmatch(str(path[-1])):
            bare = call.mapped(lambda other, leaf, path=path: None if other == path else leaf)  # type: ignore[misc]
            with suppress(ExportError):
                if bare.tensors() and difference(answer(copies, bare, ""), outputs)[0] == 0:
                    call = bare
    return call


def _names_of_targets(model: nn.Module, call: Arguments, target_of_batch: Any) -> list[str]:
    named = {**dict(zip(positional_names(model), call.args, strict=False)), **call.kwargs}
    keys = [key for value in (*call.args, *call.kwargs.values()) if isinstance(value, Mapping) for key in value]
    by_identity = [name for name, value in named.items() if value is target_of_batch is not None]
    return [*by_identity, *(name for name in (*named, *keys) if _NAME_OF_A_TARGET.fullmatch(str(name)))]


def _without(model: nn.Module, call: Arguments, names: list[str]) -> Arguments:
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
        with_targets = answer(copies, whole, "")
    except ExportError:  # In eval mode it takes only the call without them.
        return False
    losses = [sum(tensor.dim() == 0 for tensor in each) for each in (with_targets, outputs)]
    return losses[0] <= losses[1] and difference(outputs, with_targets)[0] != 0
