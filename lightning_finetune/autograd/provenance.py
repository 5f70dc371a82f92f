"""Reading a module's source to learn which of its attributes another one is computed from.

A tensor that was made before anything watched has no other trace of where it came from.
"""

import ast
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from torch import nn

_LENDS_NO_VALUE = frozenset({"shape", "size", "dtype", "device"})
# Through these, any attribute can be read without being named.
_WHOLE_MODULE = frozenset({"self", "parameters", "named_parameters", "children", "modules", "state_dict"})


def computed_from(module: nn.Module, attribute: str) -> set[str] | None:
    """The attributes that flow into this one in the module's methods. None if the source does not tell."""
    flows = _flows(type(module))  # type: ignore[arg-type]
    if attribute not in flows:
        return None
    found: set[str] = set()
    pending = [attribute]
    while pending:
        new = flows.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return None if found & _WHOLE_MODULE else found


@cache
def _flows(kind: type) -> dict[str, set[str]]:
    """What is assigned to each name. An attribute or a method is `name`, and a local variable is `method:name`."""
    flows: dict[str, set[str]] = defaultdict(set)
    for method in _methods(kind):
        scope = method.name
        arguments = [argument.arg for argument in method.args.args + method.args.kwonlyargs]
        for argument in arguments:
            flows[f"{scope}:{argument}"].add(f"{scope}()")
        for node in ast.walk(method):
            if isinstance(node, ast.Name) and node.id in arguments[:1]:
                node.id = "self"
        for node in ast.walk(method):
            for target, value in _assignments(node, scope):
                flows[target] |= _names(value, scope)
    return dict(flows)


def _methods(kind: type) -> Iterator[ast.FunctionDef]:
    for base in kind.__mro__:
        if base is nn.Module or base.__module__.startswith(("lightning.", "pytorch_lightning.")):
            continue
        for member in vars(base).values():
            function = member.fget if isinstance(member, property) else member
            if not inspect.isfunction(function):
                continue
            try:
                tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
            except (OSError, TypeError, SyntaxError):
                continue
            if isinstance(tree, ast.FunctionDef):
                yield tree


def _assignments(node: ast.AST, scope: str) -> Iterator[tuple[str, ast.AST]]:
    if isinstance(node, ast.Return) and node.value:
        yield scope, node.value
    elif isinstance(node, ast.For):
        yield from ((name, node.iter) for name in _names(node.target, scope))
    elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.NamedExpr) and node.value:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            yield from _stores(target, node.value, scope)
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        method, values = node.func.attr, [*node.args, *(keyword.value for keyword in node.keywords)]
        if method == "register_buffer" and len(values) > 1 and isinstance(values[0], ast.Constant):
            if not _is_placeholder(values[1]):
                yield str(values[0].value), values[1]
        elif _is_self(node.func.value):
            yield from ((f"{method}()", value) for value in values)
        elif method.endswith("_") or method in ("append", "extend", "update", "setdefault"):
            yield from ((name, value) for name in _names(node.func.value, scope) for value in values)


def _stores(target: ast.AST, value: ast.AST, scope: str) -> Iterator[tuple[str, ast.AST]]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        for place, item in zip(target.elts, value.elts, strict=True):
            yield from _stores(place, item, scope)
    elif not _is_placeholder(value):
        holder = target.value if isinstance(target, ast.Subscript) else target
        yield from ((name, value) for name in _names(holder, scope))


def _names(node: ast.AST, scope: str) -> set[str]:
    if isinstance(node, ast.Attribute):
        if node.attr in _LENDS_NO_VALUE:
            return set()
        if _is_self(node.value):
            return {node.attr}
    if isinstance(node, ast.Name):
        return {"self" if _is_self(node) else f"{scope}:{node.id}"}
    return {name for child in ast.iter_child_nodes(node) for name in _names(child, scope)}


def _is_self(node: ast.AST) -> bool:
    name = node.func if isinstance(node, ast.Call) else node
    return isinstance(name, ast.Name) and name.id == ("super" if isinstance(node, ast.Call) else "self")


def _is_placeholder(node: ast.AST) -> bool:
    return ast.unparse(node) in ("None", "[]", "{}")
