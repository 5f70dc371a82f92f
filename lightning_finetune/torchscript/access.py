"""The TorchScript functions, the same on every supported torch and with no deprecation notice.

torch 2.16 no longer offers them in `torch.jit`, so they come from the modules that define them.
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import torch
from torch.jit import _script, _serialization, _trace

PathOrBuffer = str | os.PathLike[str] | IO[bytes]


@contextmanager
def _without_deprecation_notices() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r"`torch\.jit\.\w+` is deprecated")
        yield


def _for_torch(path_or_buffer: PathOrBuffer, mode: str) -> AbstractContextManager[Any]:
    """On Windows, TorchScript's C++ opens only ASCII paths. A file object costs a copy of the file in memory."""
    if isinstance(path_or_buffer, str | os.PathLike) and not str(Path(path_or_buffer).absolute()).isascii():
        return Path(path_or_buffer).open(mode)
    return nullcontext(path_or_buffer)


trace = _without_deprecation_notices()(_trace.trace)
script = _without_deprecation_notices()(_script.script)
is_tracing = _trace.is_tracing


def load(path_or_buffer: PathOrBuffer, map_location: str | torch.device | None = None) -> Any:
    """`torch.jit.load`."""
    with _without_deprecation_notices(), _for_torch(path_or_buffer, "rb") as source:
        return _serialization.load(source, map_location=map_location)


def save(module: Any, path_or_buffer: PathOrBuffer) -> None:
    """`torch.jit.save`."""
    with _without_deprecation_notices(), _for_torch(path_or_buffer, "wb") as target:
        _serialization.save(module, target)
