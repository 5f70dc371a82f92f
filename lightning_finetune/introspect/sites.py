"""The one finder of the user's line: whose a line of Python is, and which one a message should show."""

import inspect
import linecache
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

_OURS = "lightning_finetune"
FRAMEWORKS = frozenset({"torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", _OURS})
_PYTHON = "python"
_TRAINING_LOOPS = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")
_INSTALLED = ("site-packages", "dist-packages")
# The standard library, and code that torch.fx or an export has generated.
_WRITTEN_BY_NO_PROJECT = (sysconfig.get_path("stdlib") + os.sep, "<frozen", "<eval_with_key", "<forward ")


@dataclass(frozen=True)
class Line:
    file: str
    number: int
    code: Any = field(default=None, compare=False, repr=False)
    """That of its function, if the line was seen running."""

    @property
    def package(self) -> str:
        """The package that holds the line, or "" in the user's project."""
        return _package_of(self.file)

    @property
    def is_editable(self) -> bool:
        return not self.package

    @property
    def is_ours(self) -> bool:
        return self.package == _OURS

    @property
    def is_installed(self) -> bool:
        return self.package not in ("", _OURS, _PYTHON)

    @property
    def is_plumbing(self) -> bool:
        """Whether it belongs to Python, torch, Lightning or this package, where no user's fault lies."""
        return self.package in FRAMEWORKS or self.package == _PYTHON

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.number}" + (f" in {self.package}" if self.is_installed else "")

    def quoted(self) -> str:
        return f"{self.file}:{self.number}: {linecache.getline(self.file, self.number).strip()}"


@cache
def _package_of(file: str) -> str:
    for folder, name in pairwise(Path(file).parts):
        if folder in _INSTALLED:
            return name.removesuffix(".py")
    for name in FRAMEWORKS:  # One may run from a checkout.
        spec = find_spec(name)
        if spec and spec.origin and Path(file).is_relative_to(Path(spec.origin).parent):
            return name
    return _PYTHON if file.startswith(_WRITTEN_BY_NO_PROJECT) else ""


class Site(NamedTuple):
    """Where a torch function was called: the innermost module, and the line to look at."""

    module: str
    line: Line | None

    @property
    def part(self) -> str:
        return f"'{self.module}'" if self.module else "The model"

    @property
    def at(self) -> str:
        return f" ({self.line})" if self.line else ""


def frames(error: BaseException | None = None) -> Iterator[tuple[FrameType, int]]:
    """The call stack with its line numbers, or that of an error, from the inside out as far as Lightning's loop."""
    if error is None:
        stack = traceback.walk_stack(inspect.currentframe())
    else:
        stack = reversed([*traceback.walk_tb(error.__traceback__)])
    for frame, number in stack:
        if module_of(frame).startswith(_TRAINING_LOOPS):
            return
        yield frame, number


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def project_lines(stack: Iterable[tuple[FrameType, int]]) -> list[Line]:
    """The lines of the user, and of the packages that their model comes from."""
    lines = (Line(frame.f_code.co_filename, number, frame.f_code) for frame, number in stack)
    # A function mode or a subclass of Tensor only passes the call on.
    return [line for line in lines if not line.is_plumbing and line.code.co_name != "__torch_function__"]


def lines_in(text: str) -> list[Line]:
    """The lines that a printed traceback names, innermost first."""
    return [Line(file, int(number)) for file, number in reversed(re.findall(r'File "([^"]+)", line (\d+)', text))]


def line_to_show(innermost_first: Iterable[Line]) -> Line | None:
    """The user's own line, or else that of an installed package. Last comes one that has no source to show."""
    lines = (line for line in innermost_first if not line.is_plumbing)
    return min(lines, key=lambda line: (line.file == "<string>", line.is_installed), default=None)


def line_to_cite(innermost_first: Iterable[Line]) -> str:
    return str(line_to_show(innermost_first) or "")
