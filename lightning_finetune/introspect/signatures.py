"""What a model's `forward` takes."""

import inspect
from inspect import Parameter
from typing import Any

from torch import nn

from lightning_finetune.autograd.watching import WholeCall, is_scripted


def forward_parameters(model: Any) -> list[Parameter]:
    """Those of the module inside `torch.compile`, and also of TorchScript. A `forward` that does not tell takes all."""
    model = dict(model.named_children()).get("_orig_mod", model)
    forward: Any = getattr(model, "forward", None)
    forward = forward.call if isinstance(forward, WholeCall) else forward
    if is_scripted(model) and hasattr(forward, "schema"):
        return [_parameter(argument) for argument in forward.schema.arguments[1:]]
    try:
        return list(inspect.signature(forward).parameters.values())
    except (TypeError, ValueError):
        return [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]


def argument_names(model: nn.Module) -> list[str]:
    variable = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return [parameter.name for parameter in forward_parameters(model) if parameter.kind not in variable]


def takes_any_keyword(model: nn.Module) -> bool:
    return any(parameter.kind == Parameter.VAR_KEYWORD for parameter in forward_parameters(model))


def positional_range(model: nn.Module) -> tuple[int, float]:
    """The fewest and the most arguments that it takes by position."""
    parameters = forward_parameters(model)
    positional = [parameter for parameter in parameters if parameter.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    fewest = sum(parameter.default is Parameter.empty for parameter in positional)
    is_open = any(parameter.kind == Parameter.VAR_POSITIONAL for parameter in parameters)
    return fewest, float("inf") if is_open else len(positional)


def is_from_transformers(model: nn.Module) -> bool:
    """Whether transformers wrote its `forward`, as opposed to a user's subclass."""
    return hasattr(model, "config") and str(getattr(type(model).forward, "__module__", "")).startswith("transformers.")


def transformers_model(model: nn.Module) -> Any:
    """The outermost model of transformers in it, or None."""
    return next(filter(is_from_transformers, model.modules()), None)


def _parameter(argument: Any) -> Parameter:
    default = argument.default_value if argument.has_default_value() else Parameter.empty
    return Parameter(argument.name, Parameter.POSITIONAL_OR_KEYWORD, default=default)
