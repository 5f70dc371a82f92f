"""How the commands speak: errors without a traceback, and warnings without a source line."""

import io
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from lightning_finetune.errors import ConfigError, DataError, FineTuneError, FineTuneWarning

USER_MISTAKE = 2


def say(message: str) -> None:
    """To the error stream. A terminal that was closed must not keep the run from saving."""
    try:
        tqdm.write(message, file=sys.stderr)
    except OSError:
        abandon(sys.stderr)


def show(text: str) -> None:
    """To the standard output or, where that is full or closed, to the error stream."""
    try:
        print(text, flush=True)
    except OSError as error:
        abandon(sys.stdout)
        say(f"Warning: Cannot write to the standard output: {error.strerror}.\n{text}")


def version_line() -> str:
    try:
        return f"lightning-finetune {metadata.version('lightning-finetune')}"
    except metadata.PackageNotFoundError:
        return "lightning-finetune, from a checkout that is not installed"


def abandon(stream: TextIO) -> None:
    """Drop what is still written to a stream that has failed. Python would fail again when it flushes at exit."""
    with suppress(OSError), Path(os.devnull).open("wb") as nothing:
        os.dup2(nothing.fileno(), stream.fileno())


def print_any_letter() -> None:
    """Have a console that lacks a letter of a path or a label show its escape code, as the error stream does."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def progress_bar(title: str, unit: str, **options: Any) -> tqdm:
    """A bar on a terminal, and a line now and then in a log file."""
    if sys.stderr.isatty():
        return tqdm(desc=title, unit=unit, **options)
    counts = "{n_fmt}/{total_fmt}, {remaining} left" if options.get("total") else "{n_fmt}"
    layout = f"{{desc}}: {counts}, {{rate_fmt}}{{postfix}}"
    return tqdm(
        desc=title, unit=unit, file=_Lines(), bar_format=layout, mininterval=20, miniters=1, delay=1e-6, **options
    )


class _Lines(io.StringIO):
    def write(self, text: str) -> int:
        if text.strip():
            say(text.strip())
        return len(text)


def message_of(error: FineTuneError) -> str:
    return f"{type(error).__name__}: {error}"


def status_of(error: FineTuneError) -> int:
    return USER_MISTAKE if isinstance(error, ConfigError | DataError) else 1


@contextmanager
def warning_if_it_fails(consequence: str) -> Iterator[None]:
    """For work that a finished run can do without."""
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, FineTuneError) else f"{type(error).__name__}: {error}"
        warnings.warn(f"{consequence}. {cause}", FineTuneWarning, stacklevel=3)


@contextmanager
def own_warnings(*, show: bool = True, censor: Callable[[str], str] = str) -> Iterator[list[str]]:
    """Yield a list that gathers this package's warnings, each once."""
    messages: list[str] = []
    show_other = warnings.showwarning

    def handle(message: Warning | str, category: type[Warning], *details: Any, **more: Any) -> None:
        if not issubclass(category, FineTuneWarning):
            show_other(message, category, *details, **more)
        elif (text := censor(str(message))) not in messages:
            messages.append(text)
            if show:
                say(f"Warning: {text}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", FineTuneWarning, append=True)
        warnings.showwarning = handle
        yield messages
