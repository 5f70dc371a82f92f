"""Objects that the config names by their `_target_`."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_finetune.errors import ConfigError
from lightning_finetune.run.settings import is_built_in, unknown_key


def factory(key: str, section: Any) -> partial[Any]:
    """The section's target with its keys bound. Calling it raises the target's own errors, unwrapped."""
    if not isinstance(section, Mapping) or not section.get("_target_"):
        raise ConfigError(f"{key} needs a class or a function to call: +{key}._target_=package.module.Name.")
    try:
        bound = _bind(section)
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"{key}._target_={section['_target_']} cannot be loaded: {error}\n"
            "Check the spelling, and that its module is installed or on PYTHONPATH."
        ) from error
    require_arguments(key, bound.func, bound.keywords)
    return bound


def _bind(section: Mapping[str, Any]) -> partial[Any]:
    is_flat = not any(isinstance(value, Mapping) for value in section.values())
    if is_flat and (is_built_in(section) or find_spec("hydra") is None):
        # So a run works where Hydra cannot be installed, as on a GPU machine with no network.
        arguments = dict(section)
        return partial(pkgutil.resolve_name(arguments.pop("_target_")), **arguments)
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    try:
        return instantiate(section, _partial_=True, _convert_="all")
    except InstantiationException as error:
        raise ImportError(error.__cause__ or error) from error


def build(key: str, section: Any) -> Any:
    """Call the section's target, whose complaints about its arguments are the user's mistakes."""
    try:
        return factory(key, section)()
    except (TypeError, ValueError, MisconfigurationException) as error:
        raise ConfigError(f"{key}: {error}\nGive its arguments as +{key}.NAME=VALUE.") from error


def require_arguments(key: str, target: Callable[..., Any], names: Iterable[str]) -> None:
    """Refuse names that `target` does not take. A class's `**options` are taken to go to its base."""
    known: list[str] = []
    for function in [base.__init__ for base in target.__mro__[:-1]] if isinstance(target, type) else [target]:  # type: ignore[misc]
        parameters = inspect.signature(function).parameters.values()
        known += [each.name for each in parameters if each.name != "self" and each.kind != each.VAR_KEYWORD]
        if all(each.kind != each.VAR_KEYWORD for each in parameters):
            break
    else:
        return
    if problems := [
        unknown_key(f"{key}.{name}", (f"{key}.{each}" for each in known)) for name in names if name not in known
    ]:
        raise ConfigError("\n".join(problems))
