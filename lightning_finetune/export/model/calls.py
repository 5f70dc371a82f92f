"""How a model is called, and how its file is: named tensors in, and one tensor or a flat tuple of tensors out."""

import dataclasses
import inspect
import keyword
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from inspect import Parameter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_finetune.errors import ExportError
from lightning_finetune.export.model.copying import plain_tensor
from lightning_finetune.introspect.nested import Parts, Steps, all_parts, declared_parts, leaves_of, map_leaves, spelled
from lightning_finetune.introspect.signatures import argument_names, is_scripted, positional_names, required_names
from lightning_finetune.introspect.sites import Line, line_to_show

_DEEPEST = 8
_INPUT_TYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
}
Inputs = tuple[Tensor, ...]
_MOST_AXES_OF_A_SIZE = 3


class Arguments(NamedTuple):
    """Those of one call, as they were nested."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def mapped(self, change: Callable[[Steps, Any], Any]) -> "Arguments":
        """The same call in new containers, with `change` applied to all that holds no tensor, and to each tensor."""
        args = tuple(map_leaves(value, change, _input_parts, (at,)) for at, value in enumerate(self.args))
        kwargs = {name: map_leaves(value, change, _input_parts, (name,)) for name, value in self.kwargs.items()}
        return Arguments(args, kwargs)

    def leaves(self) -> dict[Steps, Any]:
        found: dict[Steps, Any] = {}
        self.mapped(found.setdefault)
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


def _holds_input(value: Any, depth: int = 1) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return True
    return depth < _DEEPEST and any(_holds_input(part, depth + 1) for part in all_parts(value).values())


def _input_parts(value: Any) -> Parts:
    return all_parts(value) if _holds_input(value) else {}


def as_call(value: Any) -> Arguments:
    """A tuple or list holds positional arguments, a mapping keyword arguments, and anything else is one argument."""
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return Arguments((), dict(value.items()))
    if isinstance(value, tuple | list):
        return Arguments(tuple(value), {})
    return Arguments((value,), {})


def plain_call(call: Arguments, what: str) -> Arguments:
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


def _plain(_: Steps, value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return plain_tensor(value).contiguous() if isinstance(value, Tensor) else value


def forward_line(model: nn.Module) -> Line | None:
    """The last `return` of the model's `forward`, unless that is torch's code or ours."""
    try:
        function = inspect.unwrap(model.forward)
        source, first = inspect.getsourcelines(function)
    except (AttributeError, OSError, TypeError):  # A compiled container has no forward.
        return None
    returns = [at for at, text in enumerate(source) if text.lstrip().startswith("return")]
    return line_to_show([Line(inspect.getfile(function), first + max(returns, default=0))])


def _in_forward_order(model: nn.Module, call: Arguments) -> Arguments:
    """The same call with its keywords in the order of `forward`'s parameters, and by position where that is the same.

    A mapping whose keys `forward` does not know is its one argument.
    """
    named = argument_names(model)
    if not call.args and len(required_names(model)) == 1 and call.kwargs.keys().isdisjoint(named):
        return Arguments((call.kwargs,), {})
    args = list(call.args)
    kwargs = {name: call.kwargs[name] for name in (*named, *call.kwargs) if name in call.kwargs}
    for name in positional_names(model)[len(args) :]:
        if name not in kwargs:
            break
        args.append(kwargs.pop(name))
    return Arguments(tuple(args), kwargs)


@dataclasses.dataclass(frozen=True)
class FileSignature:
    """The names of the file's inputs, and the call of the model that they make."""

    names: tuple[str, ...]
    places: tuple[str, ...]
    """Where each input goes, as code."""
    constants: tuple[str, ...]
    """The arguments that are fixed in the file."""
    example: Arguments
    stand_ins: Mapping[Steps, Any]
    """What takes the place of parts of the example. They are kept apart, since a batch's class may check its fields."""

    @classmethod
    def of(cls, model: nn.Module, call: Arguments) -> "FileSignature":
        tensors, call = call.tensors(), _in_forward_order(model, call)
        by_position, leaves = positional_names(model), call.leaves()
        shape = next((tensor.shape for tensor in call.tensors()), ())

        def named(path: Steps) -> Steps:
            if not isinstance(path[0], int):
                return path
            return (by_position[path[0]] if path[0] < len(by_position) else f"input_{path[0]}", *path[1:])

        places = {path: spelled(named(path)[0], path[1:]) for path in leaves}
        forms = {path: form for path, value in leaves.items() if (form := _form(value, shape))}
        names = dict(zip(forms, _distinct_names([named(path) for path in forms]), strict=True))
        constants, stand_ins = [], dict[Steps, Any]()
        for path, value in leaves.items():
            if path in forms:
                stand_ins[path] = Slot(names[path], forms[path])
            elif isinstance(value, SizeOf):
                name = next(names[each] for each in names if leaves[each] is tensors[value.tensor])
                stand_ins[path] = dataclasses.replace(value, name=name)
            elif _has_an_item_per_row(value, shape):
                stand_ins[path] = ObjectOfEachRow(places[path])
            elif value is not None:
                constants.append(f"{places[path]}={reprlib.repr(value)}")
        return cls(tuple(names.values()), tuple(places[path] for path in forms), tuple(constants), call, stand_ins)

    @property
    def is_flat(self) -> bool:
        """Whether the inputs are the model's first arguments, and it gets no others."""
        arguments = [self.stand_ins.get((position,)) for position in range(len(self.example.args))]
        return not self.example.kwargs and arguments == list(map(Slot, self.names))

    def example_inputs(self) -> Inputs:
        """The file's inputs in the call that the signature was made from."""
        leaves = self.example.leaves()
        values = [leaves[path] for path, each in self.stand_ins.items() if isinstance(each, Slot)]
        return tuple(plain_tensor(torch.as_tensor(value)) for value in values)

    def call(self, model: nn.Module, inputs: Sequence[Tensor]) -> Any:
        by_name = dict(zip(self.names, inputs, strict=True))
        parts = {
            path: each.filled(by_name[each.name]) if isinstance(each, Slot | SizeOf) else each
            for path, each in self.stand_ins.items()
        }
        call = self.example.mapped(parts.get)
        return model(*call.args, **call.kwargs)

    def call_source(self) -> str:
        """The arguments of `call`, as code."""
        call = self.example.mapped(self.stand_ins.get)
        return ", ".join([*map(repr, call.args), *(f"{name}={value!r}" for name, value in call.kwargs.items())])

    def describe(self, inputs: Inputs) -> str:
        return ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in zip(self.names, inputs, strict=True))


def _has_an_item_per_row(value: Any, first_shape: Sequence[int]) -> bool:
    is_list = type(value) is list or (type(value) is tuple and all(isinstance(item, str) for item in value))
    is_array = isinstance(value, np.ndarray) and value.ndim > 0
    return (is_list or is_array) and len(value) in first_shape[:1]


def _form(value: Any, first_shape: Sequence[int]) -> str | None:
    """How the model takes a value that has to be an input of the file. Lengths often come as a list."""
    if isinstance(value, Tensor):
        return "tensor"
    if isinstance(value, np.ndarray):
        return "numpy" if value.dtype.kind in "biuf" else None
    if type(value) not in (list, tuple) or not all(isinstance(item, int | float) for item in value):
        return None
    return "tolist" if _has_an_item_per_row(value, first_shape) or _are_lengths(value, first_shape) else None


def _are_lengths(numbers: Sequence[float], shape: Sequence[int]) -> bool:
    """Of the rows of a padded tensor, which may have time first. `zip(*batch)` gives them as a tuple."""
    is_like_a_size = len(numbers) <= _MOST_AXES_OF_A_SIZE and len(set(numbers)) <= 1
    if is_like_a_size or len(shape) < 2 or not all(type(each) is int and each >= 0 for each in numbers):
        return False
    return any(len(numbers) == rows and max(numbers) <= steps for rows, steps in (shape[:2], shape[1::-1]))


def _distinct_names(paths: list[Steps]) -> list[str]:
    """Each input's last key, or its whole path where that would be taken twice."""

    def identifier(steps: Steps) -> str:
        name = re.sub(r"\W", "_", "_".join(map(str, steps)), flags=re.ASCII)
        is_free = name.isidentifier() and not keyword.iskeyword(name) and not re.fullmatch(r"self|output(_\d+)?", name)
        return name if is_free else f"input_{name}"

    last_keys = [max(at for at, step in enumerate(path) if isinstance(step, str)) for path in paths]
    short = [identifier(path[at:]) for path, at in zip(paths, last_keys, strict=True)]
    names = [name if short.count(name) == 1 else identifier(path) for name, path in zip(short, paths, strict=True)]
    return [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]


def _output_parts(value: Any) -> Parts:
    """A named tuple goes by position, since compiled code may declare it a plain one."""
    return dict(enumerate(value)) if isinstance(value, tuple) else declared_parts(value)


def output_tensors(output: Any) -> dict[str, Tensor]:
    """The tensors of an output, in order but `.logits` first, each under the code that reaches it, like `[0]`."""
    found = leaves_of(output, _output_parts).items()
    if any(_output_parts(leaf) for _, leaf in found):  # The walk has ended above some tensors.
        raise ExportError("Its output is nested too deeply for a file. Return a flat tuple of tensors.")
    leaves = {spelled("", path): leaf for path, leaf in found if isinstance(leaf, Tensor)}
    logits = getattr(output, "logits", None)
    if not isinstance(logits, Tensor):
        return leaves
    return {".logits": logits, **{path: tensor for path, tensor in leaves.items() if tensor is not logits}}


def with_signature(
    model: nn.Module, signature: FileSignature, *, flatten: bool = True, around: Callable[[Inputs], Any] = nullcontext
) -> nn.Module:
    """A module that calls the model, hooks and all, and holds its weights under the same names."""

    def forward(self: nn.Module, *inputs: Tensor) -> Any:
        with around(inputs):
            output = signature.call(model, inputs)
        if not flatten:
            return output
        tensors = tuple(output_tensors(output).values())
        return tensors[0] if len(tensors) == 1 else tensors

    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *signature.names)]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    entry = type(type(model).__name__, (nn.Module,), {"forward": forward, "__module__": "exported"})()
    if is_scripted(model):
        entry.model = model
    else:
        for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
            vars(entry)[name] = vars(model)[name]
    entry.training = False
    return entry
