"""Finds a model's inputs in a training batch."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_finetune.autograd.batches import TARGET_KEY
from lightning_finetune.errors import ExportError
from lightning_finetune.export.copying import unwrapped
from lightning_finetune.export.exporter import as_inputs
from lightning_finetune.export.signature import Inputs, forward_parameters

_FIX = "Give Export its example_inputs: a tuple of tensors, in the order of forward's arguments."


class Example(NamedTuple):
    """Inputs, with their names if they came from a mapping."""

    inputs: Inputs
    names: tuple[str, ...] | None = None


def example_from_batch(model: nn.Module, batch: Any) -> Example:
    """The tensors of a batch that `forward` takes: a sequence less its target, or a mapping in `forward`'s order."""
    parameters = forward_parameters(unwrapped(model))
    if isinstance(batch, Mapping):
        names = _names_taken(parameters, batch)
        return Example(_tensors([batch[name] for name in names]), names)
    if isinstance(batch, Tensor):
        return Example(_tensors([batch]))
    if not isinstance(batch, Sequence) or isinstance(batch, str):
        raise ExportError(f"Export cannot find the model's inputs in a batch that is a {type(batch).__name__}.\n{_FIX}")
    if len(batch) == 2 and isinstance(batch[0], Mapping):
        return example_from_batch(model, batch[0])
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    required = sum(each.default is each.empty for each in positional)
    if required > len(batch):
        raise ExportError(f"forward needs {required} arguments, but a batch has {len(batch)} items.\n{_FIX}")
    count = max(len(batch) - 1, required, 1)
    if not any(each.kind is each.VAR_POSITIONAL for each in parameters):
        count = min(count, len(positional))
    return Example(_tensors(list(batch[:count])))


def _names_taken(parameters: list[inspect.Parameter], batch: Mapping[str, Any]) -> tuple[str, ...]:
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    required = [each.name for each in named if each.default is each.empty]
    if missing := [name for name in required if name not in batch]:
        raise ExportError(f"forward needs {missing}, but a batch has the keys {list(batch)}.\n{_FIX}")
    offered = [key for key in batch if key != TARGET_KEY and batch[key] is not None]
    names = [each.name for each in named if each.name in required or each.name in offered]
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        names += [key for key in offered if key not in names and isinstance(batch[key], Tensor)]
    return tuple(names)


def _tensors(values: list[Any]) -> Inputs:
    try:
        return as_inputs(values, "What forward takes of a batch")
    except ExportError as error:
        raise ExportError(f"{error}\nOr: {_FIX}") from None
