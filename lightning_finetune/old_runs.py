"""A run of the releases 004faee and c256e4d resumes on the rows that it began with, as those releases read them.

Where today's rule would give such a run other rows, labels or tokens, or would stop it, the rule asks `old_run()`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class OldRun(NamedTuple):
    task: str
    # In the order of the model's outputs. The checkpoints of 004faee do not have them.
    labels: list[str] | None


_RESUMED = ContextVar[OldRun | None]("old_run", default=None)


def old_run() -> OldRun | None:
    """The old run whose data and model are being loaded. None at any other time, and for any other run."""
    return _RESUMED.get()


@contextmanager
def loading(run: OldRun | None) -> Iterator[None]:
    token = _RESUMED.set(run)
    try:
        yield
    finally:
        _RESUMED.reset(token)
