"""Walking the tensors inside a batch, and those that a module keeps in its attributes."""

import copy
import dataclasses
import inspect
from collections import UserDict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

Visit = Callable[[str, Any], Any]

_MAX_DEPTH = 12
# A longer container in an attribute is a data set or a vocabulary, not part of the computation.
_MAX_KEPT_ITEMS = 10_000
_MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))
# Objects of these packages lead to the whole process (the Trainer, loggers, process groups) and to no model state.
_FOREIGN_PACKAGES = frozenset(
    {"lightning", "pytorch_lightning", "lightning_fabric", "logging", "omegaconf", "torch", "threading"}
)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors among the arguments or results of a torch function."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def map_batch(batch: Any, visit: Visit, path: str = "batch") -> Any:
    """Replace each tensor by `visit(path, tensor)`. Containers that change are copied, and the rest are shared."""
    return _Walk(visit, in_place=False).value(batch, path, 0)


def map_attributes(model: nn.Module, visit: Callable[[str, str, Any], Any]) -> None:
    """Replace, in place, each tensor and iterator that a module keeps by `visit(module name, path, value)`."""
    modules = dict(model.named_modules())
    walk = _Walk(lambda path, value: visit(holder, path, value), in_place=True)
    walk.done.update({id(module): (module, module) for module in modules.values()})
    for holder, module in modules.items():
        walk.children(module, holder, 0)


class _Walk:
    def __init__(self, visit: Visit, *, in_place: bool) -> None:
        self.visit = visit
        self.in_place = in_place
        self.done: dict[int, tuple[Any, Any]] = {}  # holds the original too, so that its id is not used again

    def value(self, value: Any, path: str, depth: int) -> Any:
        if value is None or isinstance(value, str | bytes | int | float) or depth > _MAX_DEPTH:
            return value
        if isinstance(value, Tensor) or (self.in_place and isinstance(value, Iterator)):
            return self.visit(path, value)
        if id(value) not in self.done:
            self.done[id(value)] = (value, value)
            self.done[id(value)] = (value, self.children(value, path, depth + 1))
        return self.done[id(value)][1]

    def children(self, value: Any, path: str, depth: int) -> Any:
        is_mapping = isinstance(value, (dict, UserDict) if self.in_place else Mapping)
        if is_mapping or isinstance(value, list | tuple | deque):
            if self.in_place and len(value) > _MAX_KEPT_ITEMS:
                return value
            items = {
                key: new
                for key, old in list(value.items() if is_mapping else enumerate(value))
                if (new := self.value(old, f"{path}[{key!r}]", depth)) is not old
            }
            return self.with_items(value, items) if items else value
        changes = {
            name: new
            for name, old in self.attributes(value).items()
            if (new := self.value(old, f"{path}.{name}".lstrip("."), depth)) is not old
        }
        return self.with_attributes(value, changes) if changes else value

    def attributes(self, value: Any) -> dict[str, Any]:
        if isinstance(value, nn.Module):
            return _module_attributes(value) if self.in_place else {}
        if inspect.isclass(value) or inspect.ismodule(value) or inspect.isroutine(value):
            return {}
        if _is_foreign(type(value)) and not isinstance(value, Optimizer):  # type: ignore[arg-type]
            return {}
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        return {field.name: getattr(value, field.name, None) for field in fields} | dict(getattr(value, "__dict__", {}))

    def with_items(self, value: Any, changes: dict[Any, Any]) -> Any:
        if isinstance(value, tuple):
            items = [changes.get(index, item) for index, item in enumerate(value)]
            return value._make(items) if hasattr(value, "_make") else type(value)(items)
        if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
            return {**value, **changes}
        result = value if self.in_place else copy.copy(value)
        for key, item in changes.items():
            result[key] = item
        return result

    def with_attributes(self, value: Any, changes: dict[str, Any]) -> Any:
        result = value if self.in_place else copy.copy(value)
        assign = setattr if isinstance(value, nn.Module) else object.__setattr__  # a dataclass may be frozen
        for name, item in changes.items():
            assign(result, name, item)
        return result


def _module_attributes(module: nn.Module) -> dict[str, Any]:
    return {
        **dict(module.named_parameters(recurse=False, remove_duplicate=False)),
        **dict(module.named_buffers(recurse=False, remove_duplicate=False)),
        **dict(module.named_children()),
        **{name: value for name, value in vars(module).items() if name not in _MODULE_BOOKKEEPING},
    }


@cache
def _is_foreign(kind: type) -> bool:
    return any(str(base.__module__).partition(".")[0] in _FOREIGN_PACKAGES for base in kind.__mro__)
