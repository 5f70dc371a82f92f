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
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch


class _Terminated(BaseException):
    """SIGTERM, in a program that has no handler for it."""


@contextmanager
def _signals_heard() -> Iterator[Callable[[], None]]:
    """Lets the program's signal handlers speak, and end the export, whatever is hushed or caught around them."""
    stdout, stderr, level = sys.stdout, sys.stderr, logging.root.manager.disable
    raised: list[BaseException] = []

    def aloud(handler: Any, number: int, frame: FrameType | None) -> None:
        try:
            if handler == signal.SIG_DFL:
                raise _Terminated
            with redirect_stdout(stdout), redirect_stderr(stderr), _logging_disabled(level):
                handler(number, frame)
        except BaseException as error:
            raised.append(error)
            raise

    def check_signals() -> None:
        """Raise again what a handler has raised, which an attempt may have taken for its own failure."""
        if raised:
            raise raised[-1]

    try:
        with ExitStack() as stack:
            for number in signal.valid_signals() if threading.current_thread() is threading.main_thread() else ():
                handler = signal.getsignal(number)
                if callable(handler) or (number == signal.SIGTERM and handler == signal.SIG_DFL):
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, partial(aloud, handler))
            yield check_signals
    finally:
        if raised and isinstance(raised[-1], _Terminated):  # The unfinished file is gone by now.
            signal.raise_signal(signal.SIGTERM)
        check_signals()


@contextmanager
def _logging_disabled(level: int) -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(level)
    try:
        yield
    finally:
        logging.disable(before)


@contextmanager
def undisturbed() -> Iterator[Callable[[], None]]:
    """Shut out the caller's autocast and inference mode, keep its random state, and hush the attempts that fail."""
    with (
        _signals_heard() as check_signals,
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
        yield check_signals
