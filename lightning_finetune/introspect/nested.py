"""The one walker of nested values: batches, calls, outputs, and what a module keeps in its attributes."""

import copy
import dataclasses
import inspect
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

Steps = tuple[Any, ...]
"""The way to a part of a value: keys, positions and `Attribute`s."""
Parts = dict[Any, Any]
"""What a value holds, by the step to each."""

_MAX_DEPTH = 12
_SEQUENCES = (list, tuple, deque)
# A longer container in an attribute is a data set or a vocabulary, not part of the computation.
_MAX_KEPT_ITEMS = 10_000
_MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))
# Objects of these packages lead to the whole process (the Trainer, loggers, process groups) and to no model state.
_FOREIGN_PACKAGES = frozenset(
    {"lightning", "pytorch_lightning", "lightning_fabric", "logging", "omegaconf", "torch", "threading"}
)


class Attribute(str):
    """A step that reads an attribute, not an item."""


def spelled(start: str, steps: Iterable[Any]) -> str:
    """The steps as code, such as `batch['image'].pixels`."""
    return start + "".join(f".{step}" if isinstance(step, Attribute) else f"[{step!r}]" for step in steps)


def declared_parts(value: Any) -> Parts:
    """The items of a container, or the fields of a dataclass."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, _SEQUENCES):
        steps = map(Attribute, value._fields) if hasattr(value, "_fields") else range(len(value))
        return dict(zip(steps, value, strict=True))
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return {Attribute(field.name): getattr(value, field.name, None) for field in fields}


def all_parts(value: Any) -> Parts:
    """The items of a container, or the attributes of any object but a tensor, a module or code."""
    if isinstance(value, (Mapping, *_SEQUENCES)):
        return declared_parts(value)
    if isinstance(value, Tensor | nn.Module | type) or inspect.ismodule(value) or inspect.isroutine(value):
        return {}
    return declared_parts(value) | _by_attribute(getattr(value, "__dict__", {}))


def leaves_of(value: Any, parts: Callable[[Any], Parts], start: Steps = ()) -> dict[Steps, Any]:
    """All in `value` that has no `parts`, in order. What stands in two places is found in both."""
    found: dict[Steps, Any] = {}
    _walk(value, start, parts, found.setdefault, lambda container, _: container)
    return found


def map_leaves(
    value: Any, change: Callable[[Steps, Any], Any], parts: Callable[[Any], Parts], start: Steps = ()
) -> Any:
    """`value` in new containers, with `change(steps, leaf)` in the place of each of its `leaves_of`."""
    return _walk(value, start, parts, change, _copy_with)


def map_batch(batch: Any, visit: Callable[[str, Tensor], Any]) -> Any:
    """Replace each tensor by `visit(path, tensor)`. Containers that change are copied, and the rest are shared."""

    def change(steps: Steps, leaf: Any) -> Any:
        return visit(spelled("batch", steps), leaf) if isinstance(leaf, Tensor) else leaf

    return _walk(batch, (), _batch_parts, change, lambda old, new: _copy_with(old, new) if new else old, done={})


def cloned(batch: Any) -> Any:
    """For a trial call, since a `forward` may change its arguments."""
    return map_batch(batch, lambda _, tensor: tensor.clone())


def map_attributes(model: nn.Module, visit: Callable[[str, str, Any], Any]) -> None:
    """Replace, in place, each tensor and iterator that a module keeps by `visit(module name, path, value)`."""

    def change(steps: Steps, leaf: Any) -> Any:
        is_visited = isinstance(leaf, Tensor | Iterator)
        return visit(steps[0], spelled(steps[0], steps[1:]).lstrip("."), leaf) if is_visited else leaf

    modules = dict(model.named_modules())
    done = {id(module): (module, module) for module in modules.values()}
    for name, module in modules.items():
        del done[id(module)]  # Each is opened under its own name, whichever attribute leads to it first.
        _walk(module, (name,), kept_parts, change, _write_into, done)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors among the arguments or results of a torch function. It runs for each one, so it keeps no steps."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def _walk(
    value: Any,
    steps: Steps,
    parts: Callable[[Any], Parts],
    change: Callable[[Steps, Any], Any],
    rebuild: Callable[[Any, Parts], Any],
    done: dict[int, tuple[Any, Any]] | None = None,
) -> Any:
    """`rebuild` gets each container with the parts that changed. With `done`, each container is opened only once."""
    if done is not None and id(value) in done:
        return done[id(value)][1]
    is_leaf = value is None or isinstance(value, str | bytes | int | float) or len(steps) > _MAX_DEPTH
    if is_leaf or not (held := parts(value)):
        return change(steps, value)
    if done is not None:
        done[id(value)] = (value, value)  # It holds the original too, so that its id is not used again.
    changes = {
        step: new
        for step, old in held.items()
        if (new := _walk(old, (*steps, step), parts, change, rebuild, done)) is not old
    }
    result = rebuild(value, changes)
    if done is not None:
        done[id(value)] = (value, result)
    return result


def _batch_parts(value: Any) -> Parts:
    is_open = isinstance(value, (Mapping, *_SEQUENCES)) or not _is_foreign(type(value))  # type: ignore[arg-type]
    return all_parts(value) if is_open else {}


def kept_parts(value: Any) -> Parts:
    """What a module keeps, or a value in one of its attributes."""
    if isinstance(value, nn.Module):
        return _by_attribute(
            dict(value.named_parameters(recurse=False, remove_duplicate=False))
            | dict(value.named_buffers(recurse=False, remove_duplicate=False))
            | dict(value.named_children())
            | {name: part for name, part in vars(value).items() if name not in _MODULE_BOOKKEEPING}
        )
    if isinstance(value, (dict, UserDict, *_SEQUENCES)):
        return declared_parts(value) if len(value) <= _MAX_KEPT_ITEMS else {}
    if isinstance(value, Iterator) or _is_foreign(type(value)):  # type: ignore[arg-type]
        return {}
    # Any other mapping may load each item as it is asked for.
    return _by_attribute(getattr(value, "__dict__", {})) if isinstance(value, Mapping) else all_parts(value)


def _by_attribute(attributes: Mapping[str, Any]) -> Parts:
    return {Attribute(name): part for name, part in attributes.items()}


@cache
def _is_foreign(kind: type) -> bool:
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    return not issubclass(kind, Optimizer) and not packages.isdisjoint(_FOREIGN_PACKAGES)


def _copy_with(value: Any, changes: Parts) -> Any:
    if isinstance(value, Mapping):
        return with_items(value, declared_parts(value) | changes)
    return _write_into(value if isinstance(value, tuple) else copy.copy(value), changes)


def _write_into(value: Any, changes: Parts) -> Any:
    """`value` with these parts: itself, unless it is a tuple."""
    if isinstance(value, tuple) and changes:
        items = list((declared_parts(value) | changes).values())
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    assign = setattr if isinstance(value, nn.Module) else object.__setattr__  # A dataclass may be frozen.
    for step, part in changes.items():
        if isinstance(step, Attribute):
            assign(value, str(step), part)
        else:
            value[step] = part
    return value


def with_items(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """A mapping of the same class with other values, or with fewer keys.

    They go straight to where the class keeps them. Its `__setitem__` may check each one against the others, which
    cannot change their size all at once, and its copy may share a dict with the user's batch.
    """
    if not isinstance(mapping, MutableMapping):
        return items
    old = dict(mapping.items())

    def renewed(store: dict[Any, Any]) -> dict[Any, Any]:
        held = [key for key in store if key in old and store[key] is old[key]]
        for key in held:
            store.update({key: items[key]}) if key in items else store.pop(key)
        return store

    if isinstance(mapping, dict):
        base: Any = next(kind for kind in (OrderedDict, defaultdict, dict) if isinstance(mapping, kind))
        duplicate = base.__new__(type(mapping))
        if isinstance(mapping, defaultdict):
            duplicate.default_factory = mapping.default_factory
        for key, item in items.items():
            base.__setitem__(duplicate, key, item)
    else:
        duplicate = copy.copy(mapping)
    for name, value in renewed(dict(getattr(mapping, "__dict__", {}))).items():
        vars(duplicate)[name] = renewed(copy.copy(value)) if type(value) in (dict, OrderedDict, defaultdict) else value
    for key, value in dict(duplicate.items()).items():  # What is kept somewhere else has to go through the class.
        if key not in items:
            del duplicate[key]
        elif value is not items[key]:
            duplicate[key] = items[key]
    return duplicate
