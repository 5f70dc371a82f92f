"""Hooks that only observe a module, and that nothing which is made from the module keeps."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

_PASSING: set[int] = set()  # the ids of their handles


class _Hook:
    def __init__(self, hook: Callable[..., None]) -> None:
        self._hook = hook

    def __call__(self, *args: Any) -> None:
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            self._hook(*args)


@contextmanager
def passing_hook(register: Callable[..., RemovableHandle], hook: Callable[..., None], **options: Any) -> Iterator[None]:
    """Compiled and traced code passes over it. Copies, pickles and `torch.jit.script` of the module do without it.

    torch has no public way to that, so the module's tables of hooks leave it out when they are asked for their content.
    """
    handle = register(_Hook(hook), **options)
    tables: list[Any] = [ref() for ref in (handle.hooks_dict_ref, *handle.extra_dict_ref)]
    tables = [table for table in tables if handle.id in table]
    _PASSING.add(handle.id)
    for table in tables:
        _hide_in(table)
    try:
        yield
    finally:
        handle.remove()
        _PASSING.discard(handle.id)
        for table in tables:
            if _PASSING.isdisjoint(table):
                vars(table).clear()


def _hide_in(table: dict[int, Any]) -> None:
    """A call of the module reads `items`, which stays as it is."""

    def others() -> dict[int, Any]:
        return OrderedDict((key, value) for key, value in table.items() if key not in _PASSING)

    vars(table).update(values=lambda: others().values(), __reduce_ex__=lambda level: others().__reduce_ex__(level))
