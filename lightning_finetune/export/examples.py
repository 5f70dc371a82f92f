"""Finds an example for a model that is being trained, in what its module declares, its step passes or a batch holds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_finetune.errors import ExportError
from lightning_finetune.export.calls import Call, as_call
from lightning_finetune.export.copies import Copies
from lightning_finetune.export.signature import forward_parameters
from lightning_finetune.export.step_calls import StepCalls
from lightning_finetune.export.targets import without_targets

_FIX = "Give Export its example_inputs: a tuple of forward's arguments, or a mapping of its keyword arguments."
_DECLARED = "example_input_array"
_LARGEST_PLAUSIBLE, _SMALLEST_PLAUSIBLE = 1e20, 1e-30


class Sources(NamedTuple):
    declared: Any
    """The module's `example_input_array`."""
    batch: Any
    calls: StepCalls | None


class Found(NamedTuple):
    example: Call
    is_from_the_step: bool


def find_example(copies: Copies, sources: Sources) -> Found:
    """The first candidate that the model takes in eval mode, less what serves only its loss."""
    failures = []
    step = sources.calls.of_model if sources.calls else None
    for origin, candidate in _candidates(sources):
        try:
            call = candidate if isinstance(candidate, Call) else _call_from_batch(copies.untouched, sources.batch)
            is_declared = origin == _DECLARED
            example = without_targets(copies, call, _target_of(sources.batch), origin, is_declared=is_declared)
        except ExportError as error:
            failures.append(str(error).partition("\n")[0])
        else:
            return Found(example, step is not None and candidate is step)
    shown = failures[: 1 if step is not None and sources.declared is None else 2]
    raise ExportError("\n".join(["Export found no inputs that forward takes in eval mode.", *shown, _FIX]))


def _candidates(sources: Sources) -> Iterator[tuple[str, Call | None]]:
    """None stands for the batch."""
    step = sources.calls.of_model if sources.calls else None
    children = sources.calls.of_children if sources.calls else {}
    if sources.declared is not None:
        yield _DECLARED, _with_real_values(as_call(sources.declared), step)
    if step is not None:
        yield "what the training step passes to it", step
    # A step that calls `self.net(x, mask)` shows better than the batch's order what the inputs are.
    inner = sources.calls.of_network if sources.calls else None
    in_batch = set(map(id, Call((sources.batch,), {}).tensors()))
    if inner is not None and in_batch.issuperset(map(id, inner.tensors())):
        yield "what the training step passes to its network", inner
    yield "the first batch", None
    for child, call in children.items():
        yield f"what the training step passes to its {type(child).__name__}", call


def _with_real_values(declared: Call, step: Call | None) -> Call:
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


def _call_from_batch(model: nn.Module, batch: Any) -> Call:
    """What `forward` takes of a batch: a sequence less its target, or the values of a mapping by their names."""
    parameters = forward_parameters(model)
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    required = [each.name for each in named if each.default is each.empty]
    if isinstance(batch, Mapping):
        if len(required) == 1 and all(each.name not in batch for each in named):
            return Call((batch,), {})
        if missing := [name for name in required if name not in batch]:
            raise ExportError(f"forward needs {missing}, but a batch has the keys {list(batch)}.")
        keys = [each.name for each in named if each.name in batch]
        if any(each.kind is each.VAR_KEYWORD for each in parameters):
            keys += [key for key in batch if key not in keys and isinstance(batch[key], Tensor)]
        return Call((), {key: batch[key] for key in keys if batch[key] is not None})
    if not isinstance(batch, Sequence) or isinstance(batch, str):
        return Call((batch,), {})
    if len(batch) == 2 and isinstance(batch[0], Mapping):
        return _call_from_batch(model, batch[0])
    if len(required) > len(batch):
        raise ExportError(f"forward needs {len(required)} arguments, but a batch has {len(batch)} items.")
    count = max(len(batch) - 1, len(required), 1)
    if not any(each.kind is each.VAR_POSITIONAL for each in parameters):
        count = min(count, sum(each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters))
    return Call(tuple(batch[:count]), {})
