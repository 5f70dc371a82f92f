"""How an exported file is called: named tensors in, and one tensor or a flat tuple of tensors out."""

import dataclasses
import inspect
import keyword
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_finetune.export.calls import Call, ObjectOfEachRow, Path, SizeOf, Slot, spelled
from lightning_finetune.export.copying import plain_tensor
from lightning_finetune.export.diagnosis import line_to_show
from lightning_finetune.torchscript.capture import argument_names, is_compiled
from lightning_finetune.torchscript.source_lines import Line

Inputs = tuple[Tensor, ...]
Parameter = inspect.Parameter
_MOST_AXES_OF_A_SIZE = 3


def forward_parameters(model: nn.Module) -> list[inspect.Parameter]:
    """The parameters of the model's `forward`."""
    if is_compiled(model):
        return [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in argument_names(model)]
    return list(inspect.signature(model.forward).parameters.values())


def positional_names(model: nn.Module) -> list[str]:
    """The names of the arguments of `forward` that can be given by position."""
    return [each.name for each in forward_parameters(model) if each.kind <= Parameter.POSITIONAL_OR_KEYWORD]


def forward_line(model: nn.Module) -> Line | None:
    """The last `return` of the model's `forward`, unless that is torch's code or ours."""
    try:
        function = inspect.unwrap(model.forward)
        source, first = inspect.getsourcelines(function)
    except (AttributeError, OSError, TypeError):  # A compiled container has no forward.
        return None
    returns = [at for at, text in enumerate(source) if text.lstrip().startswith("return")]
    return line_to_show([Line(inspect.getfile(function), first + max(returns, default=0))])


def in_forward_order(model: nn.Module, call: Call) -> Call:
    """The same call with its keywords in the order of `forward`'s parameters, and by position where that is the same.

    A mapping whose keys `forward` does not know is its one argument.
    """
    parameters = forward_parameters(model)
    named = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    required = [each.name for each in parameters if each.name in named and each.default is each.empty]
    if not call.args and len(required) == 1 and call.kwargs.keys().isdisjoint(named):
        return Call((call.kwargs,), {})
    args = list(call.args)
    kwargs = {name: call.kwargs[name] for name in (*named, *call.kwargs) if name in call.kwargs}
    for name in positional_names(model)[len(args) :]:
        if name not in kwargs:
            break
        args.append(kwargs.pop(name))
    return Call(tuple(args), kwargs)


@dataclasses.dataclass(frozen=True)
class Signature:
    """The names of the file's inputs, and the call of the model that they make."""

    names: tuple[str, ...]
    places: tuple[str, ...]
    """Where each input goes, as code."""
    constants: tuple[str, ...]
    """The arguments that are fixed in the file."""
    example: Call
    stand_ins: Mapping[Path, Any]
    """What takes the place of parts of the example. They are kept apart, since a batch's class may check its fields."""

    @classmethod
    def of(cls, model: nn.Module, call: Call) -> "Signature":
        tensors, call = call.tensors(), in_forward_order(model, call)
        by_position, leaves = positional_names(model), call.leaves()
        shape = next((tensor.shape for tensor in call.tensors()), ())
        rows = set(shape[:1])

        def named(path: Path) -> Path:
            if not isinstance(path[0], int):
                return path
            return (by_position[path[0]] if path[0] < len(by_position) else f"input_{path[0]}", *path[1:])

        places = {path: spelled(named(path)[0], path[1:]) for path in leaves}
        forms = {path: form for path, value in leaves.items() if (form := _form(value, shape))}
        names = dict(zip(forms, _distinct_names([named(path) for path in forms]), strict=True))
        constants, stand_ins = [], dict[Path, Any]()
        for path, value in leaves.items():
            if path in forms:
                stand_ins[path] = Slot(names[path], forms[path])
            elif isinstance(value, SizeOf):
                name = next(names[each] for each in names if leaves[each] is tensors[value.tensor])
                stand_ins[path] = dataclasses.replace(value, name=name)
            elif _has_an_item_per_row(value, rows):
                stand_ins[path] = ObjectOfEachRow(places[path])
            elif value is not None:
                constants.append(f"{places[path]}={reprlib.repr(value)}")
        return cls(tuple(names.values()), tuple(places[path] for path in forms), tuple(constants), call, stand_ins)

    @property
    def is_flat(self) -> bool:
        """Whether the inputs are the model's first arguments, and it gets no others."""
        arguments = [self.stand_ins.get((position,)) for position in range(len(self.example.args))]
        return not self.example.kwargs and arguments == list(map(Slot, self.names))

    def inputs_of(self, call: Call) -> Inputs:
        """The file's inputs in the call that the signature was made from, in forward's order."""
        values = [value for path, value in call.leaves().items() if isinstance(self.stand_ins.get(path), Slot)]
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


def _has_an_item_per_row(value: Any, rows: set[int]) -> bool:
    is_list = type(value) is list or (type(value) is tuple and all(isinstance(item, str) for item in value))
    is_array = isinstance(value, np.ndarray) and value.ndim > 0
    return (is_list or is_array) and len(value) in rows


def _form(value: Any, first_shape: Sequence[int]) -> str | None:
    """How the model takes a value that has to be an input of the file. Lengths often come as a list."""
    if isinstance(value, Tensor):
        return "tensor"
    if isinstance(value, np.ndarray):
        return "numpy" if value.dtype.kind in "biuf" else None
    if type(value) not in (list, tuple) or not all(isinstance(item, int | float) for item in value):
        return None
    if _has_an_item_per_row(value, set(first_shape[:1])) or _are_lengths(value, first_shape):
        return "tolist"
    return None


def _are_lengths(numbers: Sequence[float], shape: Sequence[int]) -> bool:
    """Of the rows of a padded tensor, which may have time first. `zip(*batch)` gives them as a tuple."""
    is_like_a_size = len(numbers) <= _MOST_AXES_OF_A_SIZE and len(set(numbers)) <= 1
    if is_like_a_size or len(shape) < 2 or not all(type(each) is int and each >= 0 for each in numbers):
        return False
    return any(len(numbers) == rows and max(numbers) <= steps for rows, steps in (shape[:2], shape[1::-1]))


def _distinct_names(paths: list[Path]) -> list[str]:
    """Each input's last key, or its whole path where that would be taken twice."""

    def identifier(steps: Path) -> str:
        name = re.sub(r"\W", "_", "_".join(map(str, steps)), flags=re.ASCII)
        is_free = name.isidentifier() and not keyword.iskeyword(name) and not re.fullmatch(r"self|output(_\d+)?", name)
        return name if is_free else f"input_{name}"

    last_keys = [max(at for at, step in enumerate(path) if isinstance(step, str)) for path in paths]
    short = [identifier(path[at:]) for path, at in zip(paths, last_keys, strict=True)]
    names = [name if short.count(name) == 1 else identifier(path) for name, path in zip(short, paths, strict=True)]
    return [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        for field in dataclasses.fields(value):
            yield from _leaves(getattr(value, field.name), f"{path}.{field.name}")
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{path}[{key!r}]")


def output_tensors(output: Any) -> dict[str, Tensor]:
    """The tensors of an output, in order but `.logits` first, each under the code that reaches it, like `[0]`."""
    leaves = dict(_leaves(output, ""))
    logits = getattr(output, "logits", None)
    if not isinstance(logits, Tensor):
        return leaves
    return {".logits": logits, **{path: tensor for path, tensor in leaves.items() if tensor is not logits}}


def with_signature(
    model: nn.Module, signature: Signature, *, flatten: bool = True, around: Callable[[Inputs], Any] = nullcontext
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
    if is_compiled(model):
        entry.model = model
    else:
        for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
            vars(entry)[name] = vars(model)[name]
    entry.training = False
    return entry
