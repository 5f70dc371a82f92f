"""Lightning ships twice, as `lightning.pytorch` and as `pytorch_lightning`: the same code, but unrelated classes."""

import importlib
import sys
from typing import TYPE_CHECKING, NoReturn

from lightning_utilities.core import rank_zero

from lightning_finetune.errors import ConfigError

# The last one wins Lightning's messages in a program that has imported neither.
_PACKAGES = ("pytorch_lightning", "lightning.pytorch")


def _callback_classes() -> list[type]:
    """Each package redirects Lightning's messages to its own logger on import, which would undo a user's log level."""
    logger = rank_zero.log
    has_chosen = any(package in sys.modules for package in _PACKAGES)
    classes = []
    for package in _PACKAGES:
        try:
            classes.append(importlib.import_module(package).Callback)
        except ImportError:
            if package == "lightning.pytorch":
                raise
    if has_chosen:
        rank_zero.log = logger
    return list(dict.fromkeys(reversed(classes)))  # a program may have made one name an alias of the other


def _for_lightning_alone(callback: object) -> str:
    return (
        f"{type(callback).__name__} is a callback for Lightning's Trainer alone.\n"
        "To check any other training, run it inside `with lightning_finetune.watch(model):`."
    )


class _UnknownHook(ConfigError, AttributeError):
    """To `hasattr`, it is an attribute that is missing."""


if TYPE_CHECKING:
    from lightning.pytorch import Callback as EitherCallback
else:

    class EitherCallback(*_callback_classes()):
        """A callback for the Trainer of either package."""

        def __getattr__(self, name: str) -> NoReturn:
            """The trainer of another library asks for hooks of its own."""
            raise _UnknownHook(f"There is no '{name}'. {_for_lightning_alone(self)}")

        def on_after_setup(self, **_: object) -> NoReturn:
            """Only Fabric calls this. It passes over the hooks that are missing, so it would train unchecked."""
            raise ConfigError(_for_lightning_alone(self))


def lightning_class(value: object, name: str) -> type | None:
    """Lightning's class of that name, from either package, if the value is an instance of it."""
    for base in type(value).__mro__:
        if base.__name__ == name and base.__module__.startswith(_PACKAGES):
            return base
    return None


def is_a(value: object, name: str) -> bool:
    """`isinstance` for Lightning's class of that name, from either package."""
    return lightning_class(value, name) is not None


__all__ = ["EitherCallback", "is_a", "lightning_class"]
