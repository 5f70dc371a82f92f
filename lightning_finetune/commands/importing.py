"""Imports the libraries of a run in less time."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_for_good(module: str) -> Iterator[None]:
    """Around the first import of `module`, hide what it makes from the garbage collector.

    That would walk the libraries' half a million objects again and again, as they load and in the run.
    """
    if module in sys.modules or not gc.isenabled():  # In a sweep, the last job's model must not be kept for good.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Some libraries report what is still there at the exit as a leak.
