"""A call of a model, with its arguments as they were nested, and the tensors among them."""

import copy
import dataclasses
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_finetune.errors import ExportError
from lightning_finetune.export.copying import plain_tensor

_DEEPEST = 8
_INPUT_TYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
}


class Attribute(str):
    """A step of a path that reads an attribute, not an item."""


Path = tuple[Any, ...]


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def mapped(self, change: Callable[[Path, Any], Any]) -> "Call":
        """The same call in new containers, with `change` applied to all that holds no tensor, and to each tensor."""
        args = tuple(mapped(value, change, (position,)) for position, value in enumerate(self.args))
        return Call(args, {name: mapped(value, change, (name,)) for name, value in self.kwargs.items()})

    def leaves(self) -> dict[Path, Any]:
        found: dict[Path, Any] = {}
        self.mapped(lambda path, value: found.setdefault(path, value))
        return found

    def tensors(self) -> list[Tensor]:
        return [value for value in self.leaves().values() if isinstance(value, Tensor)]


@dataclasses.dataclass(frozen=True, repr=False)
class Slot:
    """Stands for the file's input of that name. `form` is how the model takes it: as a tensor, a list or an array."""

    name: str
    form: str = "tensor"

    def __repr__(self) -> str:
        return self.name if self.form == "tensor" else f"{self.name}.{self.form}()"

    def filled(self, tensor: Tensor) -> Any:
        return tensor if self.form == "tensor" else getattr(tensor, self.form)()


@dataclasses.dataclass(frozen=True, repr=False)
class SizeOf:
    """Stands for an argument that is `shape[start]`, or `shape[start:stop]`, of one of the call's tensors."""

    tensor: int
    start: int
    stop: int | None = None
    name: str = ""
    """That of the tensor, once it is an input of a file."""

    def __repr__(self) -> str:
        return f"{self.name}.shape[{self.start}{'' if self.stop is None else f':{self.stop}'}]"

    def filled(self, tensor: Tensor) -> Any:
        return tensor.shape[self.start if self.stop is None else slice(self.start, self.stop)]


class ObjectOfEachRow(list[Any]):
    """Stands for Python objects that come with a batch, such as file names. A model that uses them cannot be a file."""

    def __init__(self, place: str) -> None:
        super().__init__()
        self.place = place

    def _refuse(self, *_: Any) -> Any:
        raise TypeError(f"forward uses {self.place}, a list of Python objects, and a file takes only tensors")

    __iter__ = __len__ = __getitem__ = __contains__ = _refuse


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        names = map(Attribute, value._fields) if hasattr(value, "_fields") else range(len(value))
        return dict(zip(names, value, strict=True))
    if isinstance(value, Tensor | nn.Module | type) or inspect.ismodule(value) or inspect.isroutine(value):
        return {}
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    attributes = {field.name: getattr(value, field.name, None) for field in fields} | getattr(value, "__dict__", {})
    return {Attribute(name): item for name, item in attributes.items()}


def _holds_input(value: Any, depth: int) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return True
    return depth < _DEEPEST and any(_holds_input(part, depth + 1) for part in _parts(value).values())


def _rebuilt(value: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(value, list | tuple):
        return value._make(parts.values()) if hasattr(value, "_make") else type(value)(list(parts.values()))
    if isinstance(value, Mapping):
        return with_items(value, parts)
    duplicate = copy.copy(value)
    for name, part in parts.items():
        object.__setattr__(duplicate, str(name), part)  # A dataclass may be frozen.
    return duplicate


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


def mapped(value: Any, change: Callable[[Path, Any], Any], path: Path) -> Any:
    parts = _parts(value)
    if not parts or not _holds_input(value, len(path)):
        return change(path, value)
    return _rebuilt(value, {key: mapped(part, change, (*path, key)) for key, part in parts.items()})


def spelled(start: str, steps: Iterable[Any]) -> str:
    """A path as code, such as `batch['image'].pixels`."""
    return start + "".join(f".{step}" if isinstance(step, Attribute) else f"[{step!r}]" for step in steps)


def as_call(value: Any) -> Call:
    """A tuple or list holds positional arguments, a mapping keyword arguments, and anything else is one argument."""
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return Call((), dict(value.items()))
    if isinstance(value, tuple | list):
        return Call(tuple(value), {})
    return Call((value,), {})


def plain_call(call: Call, what: str) -> Call:
    """The call with plain copies of its tensors, of which it needs at least one."""
    if not (tensors := call.tensors()):
        found = ", ".join(type(value).__name__ for value in (*call.args, *call.kwargs.values()))
        raise ExportError(
            f"There is no tensor in {what}, which has {found or 'nothing'}. A file takes only tensors.\n"
            'Give a tensor, a tuple of arguments or a mapping of keyword arguments, as from return_tensors="pt".'
        )
    for index, tensor in enumerate(tensors):
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.dtype not in _INPUT_TYPES:
            raise ExportError(
                f"Tensor {index} of {what} is sparse, nested, on the meta device or of a type with few operators "
                f"({tensor.dtype}), so no other inputs can be made from it to verify a file.\n"
                "Pass a dense tensor of a usual type, and convert it in forward."
            )
    with torch.inference_mode(False):
        return call.mapped(_plain)


def _plain(_: Path, value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return plain_tensor(value).contiguous() if isinstance(value, Tensor) else value
