"""How both commands speak: errors without a traceback, and warnings without a source line."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from lightning_finetune.errors import ConfigError, DataError, FineTuneError, FineTuneWarning

USER_MISTAKE = 2


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def progress_bar(title: str, unit: str, **options: Any) -> tqdm:
    """A bar that is redrawn rarely where it goes to a log file."""
    return tqdm(desc=title, unit=unit, mininterval=0.2 if sys.stderr.isatty() else 20, maxinterval=60, **options)


def message_of(error: FineTuneError) -> str:
    return f"{type(error).__name__}: {error}"


def status_of(error: FineTuneError) -> int:
    return USER_MISTAKE if isinstance(error, ConfigError | DataError) else 1


@contextmanager
def own_warnings(*, show: bool = True) -> Iterator[list[str]]:
    """Yield a list that gathers this package's warnings, each once."""
    messages: list[str] = []
    show_other = warnings.showwarning

    def handle(message: Warning | str, category: type[Warning], *details: Any, **more: Any) -> None:
        if not issubclass(category, FineTuneWarning):
            show_other(message, category, *details, **more)
        elif str(message) not in messages:
            messages.append(str(message))
            if show:
                say(f"Warning: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", FineTuneWarning, append=True)
        warnings.showwarning = handle
        yield messages
