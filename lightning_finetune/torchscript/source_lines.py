"""Whose a line of Python is, and whether it can change a result."""

import ast
import functools
import linecache
import re
import sysconfig
from pathlib import Path
from typing import NamedTuple

_OURS = Path(__file__).parents[1]
_NOT_WRITTEN_BY_THE_USER = (sysconfig.get_path("stdlib"), "<frozen", "<eval_with_key", "<forward ")
_UNLESS_TRACING = re.compile(r" and not [\w.]*is_tracing\(\):")
_REPORTING_CALLS = {"print", "warn", "warning", "warning_once", "info", "debug", "error", "log", "log_dict"}


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.number}"

    def quoted(self) -> str:
        return f"{self.file}:{self.number}: {linecache.getline(self.file, self.number).strip()}"

    @property
    def is_ours(self) -> bool:
        return Path(self.file).is_relative_to(_OURS)

    @property
    def is_installed(self) -> bool:
        return not {"site-packages", "dist-packages"}.isdisjoint(Path(self.file).parts)

    @property
    def is_editable(self) -> bool:
        """Whether the line is in the user's project."""
        return not (self.is_installed or self.is_ours or self.file.startswith(_NOT_WRITTEN_BY_THE_USER))

    def only_checks(self) -> bool:
        """Whether it asserts or reports, or tests for an `if` that only raises or reports."""
        return self.number in _kinds_of_lines(_source(self.file))[0]

    def is_harmless(self) -> bool:
        """Whether it only checks, stores as in `self.last = ...`, or is a shortcut for when nothing traces."""
        is_shortcut = self.is_installed and bool(_UNLESS_TRACING.search(linecache.getline(self.file, self.number)))
        return is_shortcut or any(self.number in lines for lines in _kinds_of_lines(_source(self.file)))


def _source(file: str) -> str:
    return "".join(linecache.getlines(file))


@functools.lru_cache(maxsize=64)
def _kinds_of_lines(source: str) -> tuple[set[int], set[int]]:
    checking, storing = set[int](), set[int]()
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        nodes = []
    loaded = [node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)]
    for node in nodes:
        if isinstance(node, ast.Assert) or _reports(node):
            checking.update(_lines(node))
        elif isinstance(node, ast.If) and _is_check(node):
            checking.update(_lines(node.test))
        elif _stores(node, loaded):
            storing.update(_lines(node))
    return checking, storing


def _lines(node: ast.AST) -> range:
    return range(node.lineno, node.end_lineno + 1)  # type: ignore[attr-defined]


def _called(node: ast.AST) -> str:
    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    return ast.unparse(node.value.func) if is_call else ""  # type: ignore[attr-defined]


def _reports(node: ast.AST) -> bool:
    return _called(node).rpartition(".")[2] in _REPORTING_CALLS


def _is_check(node: ast.If) -> bool:
    return isinstance(node.body[-1], ast.Raise) or (not node.orelse and all(map(_reports, node.body)))


def _stores(node: ast.AST, loaded: list[str]) -> bool:
    if isinstance(node, ast.Assign):
        return all(isinstance(target, ast.Attribute) and target.attr not in loaded for target in node.targets)
    called = _called(node)
    return called.startswith("self.") and called.endswith((".append", ".extend"))
