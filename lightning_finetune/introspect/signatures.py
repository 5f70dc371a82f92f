"""The one reader of signatures: what a model's `forward` takes, and who wrote it."""

import inspect
import sys
from inspect import Parameter
from typing import Any

from torch import nn

# Where annotations are lazy, they may name what only a type checker imports.
_LENIENTLY: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _LENIENTLY["annotation_format"] = Format.FORWARDREF


def forward_parameters(model: Any) -> list[Parameter]:
    """Those of the module inside `torch.compile`, and also of TorchScript. A `forward` that does not tell takes all."""
    model = dict(model.named_children()).get("_orig_mod", model)
    forward: Any = getattr(model, "forward", None)
    method = inspect.unwrap(forward, stop=lambda each: hasattr(each, "schema"))  # A watcher may have wrapped it.
    if is_scripted(model) and hasattr(method, "schema"):
        return script_parameters(method)
    try:
        return list(inspect.signature(forward, **_LENIENTLY).parameters.values())
    except (TypeError, ValueError):
        return [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]


def script_parameters(method: Any) -> list[Parameter]:
    """Those of a TorchScript method, which `inspect` cannot read."""
    return [
        Parameter(
            argument.name,
            Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
            default=argument.default_value if argument.has_default_value() else Parameter.empty,
        )
        for argument in method.schema.arguments[1:]
    ]


def argument_names(model: nn.Module) -> list[str]:
    variable = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return [parameter.name for parameter in forward_parameters(model) if parameter.kind not in variable]


def positional_names(model: nn.Module) -> list[str]:
    return [each.name for each in forward_parameters(model) if each.kind <= Parameter.POSITIONAL_OR_KEYWORD]


def defaults_of(model: nn.Module) -> dict[str, Any]:
    return {each.name: each.default for each in forward_parameters(model) if each.default is not Parameter.empty}


def required_names(model: nn.Module) -> list[str]:
    optional = defaults_of(model)
    return [name for name in argument_names(model) if name not in optional]


def takes_any_keyword(model: nn.Module) -> bool:
    return any(parameter.kind == Parameter.VAR_KEYWORD for parameter in forward_parameters(model))


def positional_range(model: nn.Module) -> tuple[int, float]:
    """The fewest and the most arguments that it takes by position."""
    names = set(positional_names(model))
    is_open = any(parameter.kind == Parameter.VAR_POSITIONAL for parameter in forward_parameters(model))
    return len(names - defaults_of(model).keys()), float("inf") if is_open else len(names)


def is_scripted(module: nn.Module) -> bool:
    """Whether the module is scripted, traced or loaded from an archive."""
    return any(base.__name__ == "ScriptModule" for base in type(module).__mro__)


def is_from_transformers(model: nn.Module) -> bool:
    """Whether transformers wrote its `forward`, as opposed to a user's subclass."""
    return hasattr(model, "config") and str(getattr(type(model).forward, "__module__", "")).startswith("transformers.")


def transformers_model(model: nn.Module) -> Any:
    """The outermost model of transformers in it, or None."""
    return next(filter(is_from_transformers, model.modules()), None)
