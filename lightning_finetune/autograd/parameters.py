"""Finding parameters in any source, by name and by pattern, and naming them in messages."""

import difflib
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_finetune.errors import ConfigError, GradientError

Setting = TypeVar("Setting")

HALF_TYPES = (torch.float16, torch.bfloat16)


def gather_parameters(*sources: Any) -> list[Tensor]:
    """The trainable leaf parameters of modules, TorchScript modules, tensors and iterables of these.

    They come in order, each once. A tensor is taken whole, never iterated into views of its rows.
    """
    found: dict[int, Tensor] = {}
    for tensor in _tensors_of(sources):
        if not tensor.requires_grad:
            continue
        if not tensor.is_leaf:
            raise GradientError(
                f"A tensor of shape {tuple(tensor.shape)} is a view or a function of a parameter, not a parameter.\n"
                "Pass the parameter itself: `weight`, not `list(weight)`, `weight[i]` or `weight.to(...)`."
            )
        found.setdefault(id(tensor), tensor)
    return list(found.values())


def _tensors_of(source: Any) -> Iterator[Tensor]:
    if isinstance(source, Tensor):
        yield source
    elif isinstance(source, nn.Module):
        yield from source.parameters()
    elif isinstance(source, Mapping):
        yield from _tensors_of(source.values())
    elif isinstance(source, tuple) and len(source) == 2 and isinstance(source[0], str):
        yield from _tensors_of(source[1])  # an item of named_parameters()
    elif inspect.isgenerator(source) and inspect.getgeneratorstate(source) == inspect.GEN_CLOSED:
        raise GradientError(
            f"The generator {source.__qualname__}() has been read already, so it holds no parameters.\n"
            "Pass the module itself, or keep list(module.parameters())."
        )
    elif isinstance(source, Iterable) and not isinstance(source, str | bytes):
        for item in source:
            yield from _tensors_of(item)
    else:
        raise ConfigError(
            f"Cannot gather parameters from {source!r:.60}, a {type(source).__name__}.\n"
            "Pass modules, tensors, or iterables of these."
        )


def plain_name(name: str, prefix: str = "") -> str:
    """A name as its user knows it: without `prefix`, and without the level that torch.compile adds."""
    parts = [part for part in name.split(".") if part != "_orig_mod"]
    return ".".join(parts[1:] if prefix and parts[:1] == [prefix] else parts)


def some_of(names: Sequence[str]) -> str:
    """For messages: "'a.weight' and 15 more"."""
    return f"'{names[0]}'" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parameters_by_name(model: nn.Module) -> dict[str, nn.Parameter]:
    """Every parameter as it is now. A tied one stands under each of its names, and a pruned one under its old too."""
    parameters = {plain_name(name): parameter for name, parameter in model.named_parameters(remove_duplicate=False)}
    if not any(name.endswith(("_orig", ".original")) for name in parameters):
        return parameters
    for mask, _ in model.named_buffers(remove_duplicate=False):
        old, new = _names_around_pruning(plain_name(mask))
        if new in parameters:
            parameters.setdefault(old, parameters[new])
    return parameters


def _names_around_pruning(mask: str) -> tuple[str, str]:
    """What the weight under this mask is called before and after `torch.nn.utils.prune` or `torch.ao.pruning`."""
    if mask.endswith("_mask"):
        return mask.removesuffix("_mask"), mask.removesuffix("_mask") + "_orig"
    if found := re.fullmatch(r"(.*)parametrizations\.(\w+)\.\d+\.mask", mask):
        return found[1] + found[2], f"{found[1]}parametrizations.{found[2]}.original"
    return "", ""


def matching_names(model: nn.Module, pattern: str, setting: str) -> list[str]:
    """One name for each parameter that the glob matches. `setting` says in the error where the pattern stood."""
    parameters = parameters_by_name(model)
    matches = {id(parameter): name for name, parameter in parameters.items() if fnmatchcase(name, pattern)}
    if matches:
        return list(matches.values())
    nearest = difflib.get_close_matches(pattern, list(parameters), n=5, cutoff=0)
    message = f"{setting}: the pattern '{pattern}' matches no parameter.\nThe nearest names: {', '.join(nearest)}."
    for better in (f"{pattern}.*", pattern.partition(".")[2], f"*.{pattern}"):
        if better != "*" and any(fnmatchcase(name, better) for name in parameters):
            raise ConfigError(f"{message}\nDid you mean '{better}'?")
    raise ConfigError(message)


def values_by_name(model: nn.Module, by_pattern: Mapping[str, Setting], setting: str) -> dict[str, Setting]:
    """The value for each matched parameter. Where patterns overlap, the one with the fewest matches wins."""
    parameters = parameters_by_name(model)
    matches = {pattern: matching_names(model, pattern, setting) for pattern in by_pattern}
    chosen = {
        id(parameters[name]): (name, by_pattern[pattern])
        for pattern in sorted(matches, key=lambda pattern: -len(matches[pattern]))
        for name in matches[pattern]
    }
    return dict(chosen.values())


def require_patterns(by_pattern: object, setting: str, example: str) -> None:
    """Refuse anything but a mapping whose keys are text."""
    if not isinstance(by_pattern, Mapping) or not all(isinstance(pattern, str) for pattern in by_pattern):
        raise ConfigError(f"{setting} takes a mapping from name patterns, such as {example}, not {by_pattern!r:.80}.")


def frozen_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The largest parts that have parameters, none of them trainable."""
    trainable = [parameter.requires_grad for parameter in module.parameters()]
    if any(trainable):
        for child in module.children():
            yield from frozen_parts(child)
    elif trainable:
        yield module


def optimized_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
