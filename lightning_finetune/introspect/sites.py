"""Where in a project's code something happened."""

import ast
import inspect
import linecache
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

FRAMEWORKS = frozenset(
    {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "lightning_finetune"}
)
_STEADY_PACKAGES = frozenset({"transformers", "peft", "torchmetrics"})
_TRAINING_LOOPS = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")
_INSTALLED = ("site-packages", "dist-packages")
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")


class Line(NamedTuple):
    code: CodeType
    number: int
    package: str

    @property
    def is_installed(self) -> bool:
        return any(folder in self.code.co_filename for folder in _INSTALLED)

    def __str__(self) -> str:
        name = Path(self.code.co_filename).name
        return f"{name}:{self.number} in {self.package}" if self.is_installed else f"{name}:{self.number}"


class Site(NamedTuple):
    """Where a torch function was called: the innermost module, and the line to look at."""

    module: str
    line: str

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
    """The lines that belong neither to Python, nor to torch, nor to Lightning, nor to this package."""
    lines = (Line(frame.f_code, number, module_of(frame).partition(".")[0]) for frame, number in stack)
    return [
        line
        for line in lines
        if line.package not in FRAMEWORKS
        and (line.is_installed or not line.code.co_filename.startswith(_STANDARD_LIBRARY))
    ]


def line_to_cite(lines: list[Line]) -> str:
    """The innermost line of the user's own code, or else that of an installed package."""
    own = [line for line in lines if not line.is_installed]
    return str((own or lines)[0]) if lines else ""


def definition(code: CodeType) -> ast.AST | None:
    """The syntax tree of a function or a lambda, if its source can be found."""
    return _definitions("".join(linecache.getlines(code.co_filename))).get((code.co_name, code.co_firstlineno))


def words_in(node: ast.AST) -> set[str]:
    """The names of the variables and attributes in a piece of code."""
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    return names | {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute)}


def is_steady(code: CodeType) -> bool:
    """Whether it belongs to a package that branches on its arguments only, and leaves training to its callers."""
    return any(
        folder in _INSTALLED and package in _STEADY_PACKAGES
        for folder, package in pairwise(Path(code.co_filename).parts)
    )


def methods_of(kind: type) -> list[CodeType]:
    """The code of a class's methods, but for those that it inherits from torch or Lightning."""
    own_classes = [base for base in kind.__mro__ if str(base.__module__).partition(".")[0] not in FRAMEWORKS]
    functions = [member for base in own_classes for member in vars(base).values() if inspect.isfunction(member)]
    return [inspect.unwrap(function).__code__ for function in functions if inspect.isfunction(inspect.unwrap(function))]


@lru_cache(maxsize=16)
def _definitions(source: str) -> dict[tuple[str, int], ast.AST]:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # a notebook's cell, or a file that has changed since it was imported
        return {}
    found: dict[tuple[str, int], ast.AST] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            found["<lambda>", node.lineno] = node
        elif isinstance(node, ast.FunctionDef):
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            found[node.name, first_line] = node
    return found
