"""Keeps a run on a CPU fast while another program wants a core.

OpenMP's threads spin while they wait for each other. That is fastest on idle cores, and several times slower on shared
ones: a thread spins away its turn while the one that it waits for has no core. GNU OpenMP reads how long to spin only
when it is loaded, but it all but stops while it has more threads than the machine has cores (see its manual, under
GOMP_SPINCOUNT). So idle threads are added while ours have to queue. Unlike fewer threads, that changes no result.
"""

import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path

import torch

from lightning_finetune.callbacks.distributed import in_background

_THREADS = Path("/proc/self/task")
_SECONDS_BETWEEN_LOOKS = 0.25
# Shares of the time for which some thread of ours was ready and had no core. Threads that sleep queue less.
_BUSY_ABOVE, _FREE_BELOW = 0.3, 0.1
_ENOUGH_FOR_SEVERAL_THREADS = 2**17


def sharing_busy_cores() -> AbstractContextManager[None]:
    """Does nothing except on Linux, with several threads, and where the environment does not say how they wait."""
    is_chosen = bool({"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & set(os.environ))
    if is_chosen or torch.get_num_threads() == 1 or not _THREADS.is_dir():
        return nullcontext()
    return in_background(_watch)


def _watch(ended: threading.Event) -> None:
    with ExitStack() as while_busy:
        is_busy = False
        for share in _queueing_shares(ended):
            if share > _BUSY_ABOVE and not is_busy:
                is_busy = True
                while_busy.enter_context(_more_threads_than_cores())
            elif share < _FREE_BELOW:
                is_busy = False
                while_busy.close()


def _queueing_shares(ended: threading.Event) -> Iterator[float]:
    queued, looked = _seconds_queued(), time.monotonic()
    while not ended.wait(_SECONDS_BETWEEN_LOOKS):
        queued_before, looked_before = queued, looked
        queued, looked = _seconds_queued(), time.monotonic()
        yield sum(seconds - queued_before.get(name, 0) for name, seconds in queued.items()) / (looked - looked_before)


def _seconds_queued() -> dict[str, float]:
    """By thread."""
    seconds = {}
    for thread in _THREADS.iterdir():
        with suppress(OSError):  # It has just ended, or this kernel does not count.
            seconds[thread.name] = int((thread / "schedstat").read_bytes().split()[1]) / 1e9
    return seconds


def _more_threads_than_cores() -> AbstractContextManager[None]:
    def hold_a_team(released: threading.Event) -> None:
        # Each thread that computes gets a team of its own, which lives as long as it does.
        torch.ones(_ENOUGH_FOR_SEVERAL_THREADS, device="cpu").neg_()
        released.wait()

    team = torch.get_num_threads()
    missing = len(os.sched_getaffinity(0)) + 1 - team
    return in_background(hold_a_team, threads=math.ceil(missing / max(team - 1, 1)))
