"""How an exported file is called: named tensors in, and one tensor or a flat tuple of tensors out."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from lightning_finetune.torchscript.capture import argument_names, is_compiled

Inputs = tuple[Tensor, ...]
Parameter = inspect.Parameter


def forward_parameters(model: nn.Module) -> list[inspect.Parameter]:
    """The parameters of the model's `forward`."""
    if is_compiled(model):
        return [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in argument_names(model)]
    return list(inspect.signature(model.forward).parameters.values())


def positional_names(model: nn.Module) -> list[str]:
    """The names of the arguments of `forward` that can be given by position."""
    return [each.name for each in forward_parameters(model) if each.kind <= Parameter.POSITIONAL_OR_KEYWORD]


@dataclasses.dataclass(frozen=True)
class Signature:
    """The names of the file's inputs. The last `keywords` of them reach the model by keyword."""

    names: tuple[str, ...]
    keywords: int = 0

    @classmethod
    def positional(cls, model: nn.Module, count: int) -> "Signature":
        names = positional_names(model)[:count]
        return cls((*names, *(f"input_{index}" for index in range(len(names), count))))

    @classmethod
    def named(cls, model: nn.Module, names: Sequence[str]) -> "Signature":
        matches = [name == expected for name, expected in zip(names, positional_names(model), strict=False)]
        return cls(tuple(names), len(names) - [*matches, False].index(False))

    def call(self, model: nn.Module, inputs: Sequence[Tensor]) -> Any:
        cut = len(self.names) - self.keywords
        return model(*inputs[:cut], **dict(zip(self.names[cut:], inputs[cut:], strict=True)))

    def call_source(self) -> str:
        """The arguments of `call`, as code."""
        cut = len(self.names) - self.keywords
        return ", ".join([*self.names[:cut], *(f"{name}={name}" for name in self.names[cut:])])

    def describe(self, inputs: Inputs) -> str:
        return ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in zip(self.names, inputs, strict=True))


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


def with_signature(model: nn.Module, signature: Signature, *, flatten: bool = True) -> nn.Module:
    """A module that calls the model, hooks and all, and holds its weights under the same names."""

    def forward(self: nn.Module, *inputs: Tensor) -> Any:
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
