"""The signals that ask a run to stop."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

# A closed terminal, and the two that SLURM is told to send ahead of a time limit. Windows has none of them.
_NOTICES = [getattr(signal, name) for name in ("SIGHUP", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


@contextmanager
def handling_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    # nohup works by ignoring SIGHUP, so an ignored notice stays ignored.
    notices = [number for number in _NOTICES if signal.getsignal(number) != signal.SIG_IGN]
    with ExitStack() as afterwards:
        for number in (signal.SIGINT, signal.SIGTERM, *notices):
            afterwards.callback(signal.signal, number, signal.signal(number, handler))
        yield
