"""A run of the releases 004faee and c256e4d resumes on the rows that it began with, as those releases read them.

What a setting can say is filled in where its record is read, in run/checkpoints/resume.py. Where no setting can, and
today's rule would give such a run other rows, labels or tokens, or would stop it, the rule asks `old_run()`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

TASK_OF_FIRST_RELEASE = "classification"
_IS_OLD = ContextVar("old_run", default=False)


def old_run() -> bool:
    """Whether the data and the model of an old run are being loaded."""
    return _IS_OLD.get()


@contextmanager
def loading(is_old: bool) -> Iterator[None]:
    token = _IS_OLD.set(is_old)
    try:
        yield
    finally:
        _IS_OLD.reset(token)
