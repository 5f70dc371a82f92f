"""Finds an example for a model that is being trained, in what its module declares, its step passes or a batch holds."""

import functools
import re
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import is_dataclass
from itertools import combinations
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from lightning_finetune.errors import ExportError
from lightning_finetune.export.isolation import undisturbed
from lightning_finetune.export.model.calls import Arguments, FileSignature, SizeOf, as_call, plain_call
from lightning_finetune.export.model.copying import ModelCopies
from lightning_finetune.export.model.reference import answer, difference
from lightning_finetune.introspect import signatures
from lightning_finetune.introspect.batches import TARGET_KEY, target_of
from lightning_finetune.introspect.nested import with_items

_FIX = "Give Export its example_inputs: a tuple of forward's arguments, or a mapping of its keyword arguments."
_DECLARED = "example_input_array"
_LARGEST_PLAUSIBLE, _SMALLEST_PLAUSIBLE = 1e20, 1e-30
_NAME_OF_A_TARGET = re.compile(r"y|(\w+_)?(label|target)s?(_ids)?|(start|end)_positions|num_items_in_batch")


class StepCalls:
    """The first call of the model, and of each child. It holds the step's own tensors, and calls no torch function."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.by_module: dict[nn.Module, Arguments] = {}

    @property
    def of_model(self) -> Arguments | None:
        return self.by_module.get(self.model)

    @contextmanager
    def watching(self, *, is_lightning_module: bool) -> Iterator[None]:
        forward = self.model.forward

        def noted(*args: Any, **kwargs: Any) -> Any:
            self._note(self.model, args, kwargs)
            return forward(*args, **kwargs)

        with ExitStack() as stack:
            if is_lightning_module:  # Its steps often call `self.forward`, which runs no hook.
                stack.enter_context(mock.patch.object(self.model, "forward", functools.wraps(forward)(noted)))
            for module in self.model.children() if is_lightning_module else [self.model]:
                # A hook would take a frozen transformer layer off its fast path, and so change its rounding.
                if not (signatures.is_scripted(module) or isinstance(module, nn.TransformerEncoderLayer)):
                    stack.enter_context(module.register_forward_pre_hook(self._note, prepend=True, with_kwargs=True))
            yield

    def _note(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and module not in self.by_module:
            self.by_module[module] = Arguments(args, kwargs).mapped(lambda _, value: value)  # forward may empty a dict.


def _settings_in(call: Arguments) -> dict[Any, Any]:
    def is_setting(value: Any) -> bool:
        items = value if isinstance(value, tuple) else [value]
        return all(isinstance(item, int | float | str) for item in items)

    return {path: value for path, value in call.leaves().items() if is_setting(value)}


def _sizes(call: Arguments) -> Iterator[SizeOf]:
    for index, tensor in enumerate(call.tensors()):
        yield from (SizeOf(index, dim) for dim in range(tensor.dim()))
        yield from (SizeOf(index, *ends) for ends in combinations(range(tensor.dim() + 1), 2))


class StepSettings:
    """The numbers, flags and words that a step passes beside its tensors. A file bakes in their last values.

    One that has changed along with a tensor's size, such as `len(x)`, is computed in the file.
    """

    def __init__(self, example: Arguments) -> None:
        self._example, self._changed = example, set[Any]()
        self._other: Arguments | None = None
        self._tensors = [path for path, value in example.leaves().items() if isinstance(value, Tensor)]
        self._sizes = {path: list(_sizes(example)) for path in _settings_in(example)}
        """For each setting, the sizes that it has equalled at every step."""
        self.follow(example)

    @property
    def example(self) -> Arguments:
        return self._with_sizes(self._example)

    def follow(self, call: Arguments) -> None:
        leaves, old, now = call.leaves(), _settings_in(self._example), _settings_in(call)
        tensors: list[Any] = [leaves.get(path) for path in self._tensors]
        dims = [each.dim() if isinstance(each, Tensor) else 0 for each in tensors]
        for path, sizes in self._sizes.items():
            present = (size for size in sizes if size.start < dims[size.tensor])
            sizes[:] = [size for size in present if size.filled(tensors[size.tensor]) == now.get(path)]
        new = {path: value for path, value in now.items() if old.get(path, value) != value}
        self._changed.update(new)
        if not (new := {path: value for path, value in new.items() if not self._sizes[path]}):
            return
        latest = self._example.mapped(new.get)
        if any(isinstance(value, tuple) for value in new.values()):  # It may fit only the tensors that it came with.
            self._other = latest
        else:
            self._other, self._example = self._example, latest

    def _with_sizes(self, call: Arguments) -> Arguments:
        return call.mapped({path: self._sizes[path][0] for path in self._changed if self._sizes[path]}.get)

    def caution(self, model: nn.Module, path: Path) -> str | None:
        """A warning if a setting has changed from step to step, and the model's answer follows it."""
        if self._other is None:
            return None
        calls = self.example, self._with_sizes(self._other)
        with undisturbed(), suppress(ExportError):
            copies = ModelCopies(model)
            last, earlier = (answer(copies, call) for call in calls)
            if difference(last, earlier)[0] == 0:
                return None
        baked, other = (FileSignature.of(model, call).constants for call in calls)
        changed = ", ".join(constant for constant in baked if constant not in other)
        if not changed:  # It is an input of the file.
            return None
        return (
            f"{path.name} bakes in {changed}, though it changed from step to step.\n"
            "If it has to vary when the model is served, pass it to forward as a tensor."
        )


def find_example(copies: ModelCopies, declared: Any, batch: Any, calls: StepCalls) -> tuple[Arguments, bool]:
    """The first candidate that the model takes in eval mode, less its targets, and whether later steps can change it.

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
            return example, call is calls.of_model and bool(_settings_in(example))
    shown = failures[: 1 if calls.of_model is not None and declared is None else 2]
    raise ExportError("\n".join(["Export found no inputs that forward takes in eval mode.", *shown, _FIX]))


def _candidates(declared: Any, batch: Any, calls: StepCalls) -> Iterator[tuple[str, Arguments | None]]:
    """None stands for the batch."""
    if declared is not None:
        yield _DECLARED, _with_real_values(as_call(declared), calls.of_model)
    if calls.of_model is not None:
        yield "what the training step passes to it", calls.of_model
    # A step that calls `self.net(x, mask)` shows better than the batch's order what the inputs are.
    children = {module: call for module, call in calls.by_module.items() if module is not calls.model}
    in_batch, weights = set(map(id, Arguments((batch,), {}).tensors())), set(map(id, calls.model.parameters()))
    inner = next((call for child, call in children.items() if weights <= set(map(id, child.parameters()))), None)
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


def _call_from_batch(model: nn.Module, batch: Any) -> Arguments:
    """What `forward` takes of a batch: a sequence less its target, or the values of a mapping by their names."""
    named, required = signatures.argument_names(model), signatures.required_names(model)
    if isinstance(batch, Mapping):
        if len(required) == 1 and all(name not in batch for name in named):
            return Arguments((batch,), {})
        if missing := [name for name in required if name not in batch]:
            raise ExportError(f"forward needs {missing}, but a batch has the keys {list(batch)}.")
        keys = [name for name in named if name in batch]
        if signatures.takes_any_keyword(model):
            keys += [key for key in batch if key not in keys and isinstance(batch[key], Tensor)]
        return Arguments((), {key: batch[key] for key in keys if batch[key] is not None})
    if not isinstance(batch, Sequence) or isinstance(batch, str):
        return Arguments((batch,), {})
    if len(batch) == 2 and isinstance(batch[0], Mapping):
        return _call_from_batch(model, batch[0])
    _, most = signatures.positional_range(model)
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
    named = {**dict(zip(signatures.positional_names(model), call.args, strict=False)), **call.kwargs}
    keys = [key for value in (*call.args, *call.kwargs.values()) if isinstance(value, Mapping) for key in value]
    by_identity = [name for name, value in named.items() if value is target_of_batch is not None]
    return [*by_identity, *(name for name in (*named, *keys) if _NAME_OF_A_TARGET.fullmatch(str(name)))]


def _without(model: nn.Module, call: Arguments, names: list[str]) -> Arguments:
    optional, required = signatures.defaults_of(model), signatures.required_names(model)
    args = [_without_keys(value, names) for value in call.args]
    for position, name in reversed(list(enumerate(signatures.positional_names(model)[: len(args)]))):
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
