"""Keeps a script from changing any file that was there before it."""

import builtins
import io
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import torch

from lightning_finetune.own_files import STAGING_PREFIX

_WEIGHTS = {".bin", ".ckpt", ".onnx", ".pt", ".pt2", ".pth", ".safetensors"}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
# Libraries renew what they keep in these, and can make it again.
_CACHES = {".cache", "__pycache__"}
_LARGEST_COPY = 2**28
_EVENTS = {"open", "os.mkdir", "os.remove", "os.rename", "os.truncate", "shutil.rmtree"}
_guards: list["FileGuard"] = []


class FileGuard:
    """A file that the script opens for writing is a copy of the old one, so that logs and settings do no harm.

    Whatever else would change an old file ends the script, and so does a save of weights once it has trained: a later
    run must not resume from those.

    Args:
        scratch: A folder for the copies.
        end: Ends the script, and is told what it was about to do.
    """

    def __init__(self, scratch: Path, end: Callable[[str], NoReturn]) -> None:
        self._scratch, self._end = scratch, end
        self._made = {scratch}
        self._project = Path.cwd().resolve()
        self._copies: dict[Path, Path] = {}
        self._folders_since_step: list[Path] = []
        self._has_trained = False
        self._free_threads: set[int] = set()

    @contextmanager
    def guarding(self) -> Iterator[None]:
        _listen()
        with ExitStack() as stack:
            for owner in (builtins, io):
                stack.enter_context(patch.object(owner, "open", self._opening_copies(owner.open)))
            for owner, name, *place in _native_savers():
                stack.enter_context(patch.object(owner, name, self._saving_copies(getattr(owner, name), *place)))
            # The script gets no chance to remove its temporary files.
            stack.enter_context(patch.object(tempfile, "tempdir", str(self._scratch)))
            _guards.append(self)
            stack.callback(_guards.remove, self)
            yield

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """For our own writes. The script's other threads stay guarded."""
        self._free_threads.add(threading.get_ident())
        try:
            yield
        finally:
            self._free_threads.discard(threading.get_ident())

    def clear(self) -> None:
        """Remove the copies and the script's temporary files, for a process that will not get to its own end."""
        shutil.rmtree(self._scratch, ignore_errors=True)

    def after_step(self) -> None:
        self._has_trained = True
        self._folders_since_step.clear()

    def before(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Python tells of each of these before it acts, however the script has come by the function."""
        match event, arguments:
            case "open", (file, _, flags) if flags & _WRITING:
                self._before_write(self._path(file))
            case "os.truncate", (file, _):
                self._before_write(self._path(file))
            case "os.rename", (source, target, *_):
                place = self._path(target, follow=False)
                # That is how a download ends, such as that of a metric's model.
                self._before_write(place, is_download=place is not None and self._is_in_a_cache(place))
                self._before_loss("move", self._path(source, follow=False))
            # With a folder's descriptor, it is a part of `rmtree`.
            case ("os.remove", (file, -1)) | ("shutil.rmtree", (file, *_)):
                self._before_loss("delete", self._path(file, follow=False))
            case "os.mkdir", (name, *_) if (folder := self._path(name)) and not folder.exists():
                self._made.add(folder)
                self._folders_since_step.append(folder)

    def _opening_copies(self, open_file: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(open_file)
        def opening(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if (path := self._path(file)) and set(mode) & set("wa+"):
                self._before_save(path, is_weights=path.suffix in _WEIGHTS)
                self._set_copy_aside(path, is_emptied="w" in mode)
            return open_file(self._copies.get(path, file) if path else file, mode, *args, **kwargs)

        return opening

    def _saving_copies(self, save: Callable[..., Any], keyword: str) -> Callable[..., Any]:
        @wraps(save)
        def saving(content: Any, *args: Any, **kwargs: Any) -> Any:
            file, *others = args or [kwargs.pop(keyword)]
            if path := self._path(file):
                self._before_save(path, is_weights=True)
                self._set_copy_aside(path, is_emptied=True)
                self._before_write(self._copies.get(path, path))
                file = str(self._copies.get(path, file))
            return save(content, file, *others, **kwargs)

        return saving

    def _set_copy_aside(self, path: Path, *, is_emptied: bool) -> None:
        if path not in self._copies and path.is_file() and self._would_be_lost(path):
            copy = Path(tempfile.mkdtemp(dir=self._scratch)) / path.name
            if is_emptied:
                self._copies[path] = copy
            elif path.stat().st_size <= _LARGEST_COPY:
                self._copies[path] = shutil.copyfile(path, copy)

    def _before_write(self, path: Path | None, *, is_download: bool = False) -> None:
        if path and not path.is_dir():  # `tempfile` opens a folder to get a file in it.
            self._before_save(path, is_weights=path.suffix in _WEIGHTS and not is_download)
            self._before_loss("change", path)
            self._made.add(path)

    def _before_save(self, path: Path, *, is_weights: bool) -> None:
        is_passing = self._scratch in path.parents or any(part.startswith(STAGING_PREFIX) for part in path.parts)
        if is_weights and self._has_trained and not is_passing:
            # A folder that was made for this checkpoint would pass for one.
            for folder in set(self._folders_since_step).intersection(path.parents):
                shutil.rmtree(folder, ignore_errors=True)
            self._end(f"save {path}")

    def _before_loss(self, action: str, path: Path | None) -> None:
        if path and self._would_be_lost(path):
            self._end(f"{action} {path}")

    def _would_be_lost(self, path: Path) -> bool:
        """Whether it is, or holds, a file with content that is not the script's own."""
        if path.is_symlink() or not self._made.isdisjoint([path, *path.parents]):
            return False
        if self._is_in_a_cache(path) and path.suffix not in _WEIGHTS:  # some scripts keep their checkpoints there
            return False
        if path.is_dir():
            return any(map(self._would_be_lost, path.iterdir()))
        return path.is_file() and path.stat().st_size > 0

    def _is_in_a_cache(self, path: Path) -> bool:
        """A project may lie in one itself, as some runners of CI have it."""
        return any(each.name in _CACHES and not self._project.is_relative_to(each) for each in (path, *path.parents))

    def _path(self, file: Any, *, follow: bool = True) -> Path | None:
        """None for what needs no guard: a descriptor, a buffer, or a file of our own thread."""
        if not isinstance(file, str | bytes | os.PathLike) or threading.get_ident() in self._free_threads:
            return None
        path = Path(os.fsdecode(file))
        return Path(os.path.realpath(path)) if follow or not path.is_symlink() else path.parent.resolve() / path.name


def _native_savers() -> Iterator[tuple[Any, str, str]]:
    """The functions that write weights without Python's `open`, each with the name of its second argument."""
    for owner in (torch, torch.serialization, torch.jit, torch.jit.RecursiveScriptModule, torch.export):
        if hasattr(owner, "save"):  # torch 2.16 has taken it out of torch.jit.
            yield owner, "save", "f"
    with suppress(ImportError):
        import safetensors.numpy
        import safetensors.torch

        yield safetensors.numpy, "serialize_file", "filename"
        yield safetensors.torch, "serialize_file", "filename"


@cache
def _listen() -> None:
    """Once, since Python cannot remove such a hook."""

    def tell_guard(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and _guards:  # Python tells of each `id()` too.
            _guards[-1].before(event, arguments)

    sys.addaudithook(tell_guard)
