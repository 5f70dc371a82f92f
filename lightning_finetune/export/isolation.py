"""Keeps an export and the rest of the process out of each other's way."""

import io
import logging
import random
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from types import FrameType
from typing import Any

import numpy as np
import torch


class _Terminated(BaseException):
    """SIGTERM, in a program that has no handler for it."""


def _terminate(number: int, frame: FrameType | None) -> None:
    raise _Terminated


class Signals:
    """Lets the program's signal handlers speak, and end the export, whatever is hushed or caught around them."""

    def __init__(self) -> None:
        self._stdout, self._stderr, self._level = sys.stdout, sys.stderr, logging.root.manager.disable
        self._raised: BaseException | None = None

    def check(self) -> None:
        """Raise again what a handler has raised, which an attempt may have taken for its own failure."""
        if self._raised is not None:
            raise self._raised

    @contextmanager
    def heard(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        handlers = {number: signal.getsignal(number) for number in signal.valid_signals() if is_main}
        try:
            with ExitStack() as stack:
                for number, handler in handlers.items():
                    is_fatal = number == signal.SIGTERM and handler == signal.SIG_DFL
                    if callable(handler) or is_fatal:
                        stack.callback(signal.signal, number, handler)
                        signal.signal(number, self._aloud(handler if callable(handler) else _terminate))
                yield
        finally:
            if isinstance(self._raised, _Terminated):  # The unfinished file is gone by now.
                signal.raise_signal(signal.SIGTERM)
            self.check()

    def _aloud(self, handler: Callable[..., Any]) -> Callable[..., Any]:
        def aloud(number: int, frame: FrameType | None) -> None:
            try:
                with redirect_stdout(self._stdout), redirect_stderr(self._stderr), _logging_disabled(self._level):
                    handler(number, frame)
            except BaseException as error:
                self._raised = error
                raise

        return aloud


@contextmanager
def _logging_disabled(level: int) -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(level)
    try:
        yield
    finally:
        logging.disable(before)


@contextmanager
def undisturbed() -> Iterator[Signals]:
    """Shut out the caller's autocast and inference mode, keep its random state, and hush the attempts that fail."""
    signals = Signals()
    with (
        signals.heard(),
        _logging_disabled(logging.CRITICAL),
        warnings.catch_warnings(),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        ExitStack() as afterwards,
    ):
        afterwards.callback(random.setstate, random.getstate())
        afterwards.callback(np.random.set_state, np.random.get_state())
        warnings.simplefilter("ignore")
        yield signals
