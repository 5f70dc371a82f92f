"""Reading the code of a loss, to learn whether a part that is cut off in this step may learn in another.

Only time can tell for sure. The code says how much of it to allow.
"""

import ast
import dis
from collections.abc import Collection, Iterable, Iterator
from enum import IntEnum
from types import CodeType

from lightning_finetune.introspect.sites import Line, definition, is_steady, methods_of, words_in

_CLOCKS = frozenset({"current_epoch", "global_step", "batch_idx", "batch_index", "batch_nb"})
_SET_UP = ("__init__", "setup", "configure_")
_WRAPPERS = frozenset({"partial", "compile", "vmap"})


class Turns(IntEnum):
    NONE = 0
    """Every step runs the same lines."""
    POSSIBLE = 1
    """The code has branches, or goes on after the optimizer's step."""
    SCHEDULED = 2
    """It branches on the step, the epoch, or an attribute that changes."""


def turns_in(functions: Iterable[CodeType], owner: type) -> Turns:
    """`owner` is the class whose `training_step` calls the functions."""
    clocks = _CLOCKS | _changing_attributes(owner)
    own = [code for code in functions if not is_steady(code)]
    return max((_turns_of(code, clocks) for code in own), default=Turns.NONE)


def count_their_turns(kinds: Iterable[type], running: Collection[CodeType]) -> bool:
    """Whether a running method of these modules, or one that it calls, branches on a counter that its module keeps.

    Most other branches of a model are on its settings, and go the same way at every step.
    """
    for kind in kinds:
        methods = [code for code in methods_of(kind) if not is_steady(code)]
        called = {name for code in methods if code in running for name in code.co_names}
        involved = [code for code in methods if code in running or code.co_name in called]
        counters = frozenset(_counters(methods) if involved else ())
        if counters and any(_turns_of(code, counters) == Turns.SCHEDULED for code in involved):
            return True
    return False


def goes_on(stack: Iterable[Line]) -> bool:
    """Whether one of the running functions has more to call after its present line."""
    for line in stack:
        function = definition(line.code)
        if function is None:
            return True
        for node in ast.walk(function):
            if isinstance(node, ast.Call) and node.lineno > line.number:
                return True
            if isinstance(node, ast.For | ast.While) and node.lineno <= line.number <= (node.end_lineno or 0):
                return True
    return False


def _turns_of(code: CodeType, clocks: frozenset[str]) -> Turns:
    function = definition(code)
    if function is None:
        return Turns.SCHEDULED if clocks & set(code.co_names) else Turns.POSSIBLE
    if code.co_name == "training_step" and code.co_argcount > 2:
        clocks |= {code.co_varnames[2]}
    nodes = list(_nodes_that_shape_values(function))
    for node in nodes:
        if isinstance(node, ast.Assign) and _is_only_of(node.value, clocks):
            clocks |= {name for target in node.targets for name in words_in(target)} - {"self"}
    choices = [choice for node in nodes for choice in _choices(node)] + _picked_functions(nodes)
    counts = [node for node in nodes if isinstance(node, ast.Compare) or _is_remainder(node)]
    if any(words_in(node) & clocks for node in choices + counts):
        return Turns.SCHEDULED
    return Turns.POSSIBLE if choices else Turns.NONE


def _nodes_that_shape_values(node: ast.AST) -> Iterator[ast.AST]:
    """All nodes in order, but for conditions that only guard a side effect, such as logging."""
    if isinstance(node, ast.If) and all(map(_is_side_effect, node.body + node.orelse)):
        return
    yield node
    for child in ast.iter_child_nodes(node):
        yield from _nodes_that_shape_values(child)


def _is_side_effect(statement: ast.stmt) -> bool:
    trains = any("backward" in word or "step" in word or "grad_" in word for word in _called(statement))
    return isinstance(statement, ast.Expr | ast.Raise | ast.Pass) and not trains


def _called(node: ast.AST) -> set[str]:
    return {word for call in ast.walk(node) if isinstance(call, ast.Call) for word in words_in(call.func)}


def _choices(node: ast.AST) -> list[ast.AST]:
    """The expressions by which this node chooses what runs, or whether it runs with gradients."""
    if isinstance(node, ast.If | ast.IfExp):
        return [node.test]
    if isinstance(node, ast.Match):
        return [node.subject]
    if isinstance(node, ast.Call) and "set_grad_enabled" in words_in(node.func):
        return [argument for argument in node.args if not isinstance(argument, ast.Constant)]
    return []


def _picked_functions(nodes: list[ast.AST]) -> list[ast.AST]:
    """The expressions that pick a function, which is called on the spot or through a variable."""
    callees = [node.func for node in nodes if isinstance(node, ast.Call)]
    variables = {callee.id for callee in callees if isinstance(callee, ast.Name)}
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            stored = [each for target in targets for each in getattr(target, "elts", [target])]
            if any(isinstance(each, ast.Name) and each.id in variables for each in stored):
                callees.append(node.value)
    return [callee.slice if isinstance(callee, ast.Subscript) else callee for callee in callees if _may_vary(callee)]


def _may_vary(callee: ast.expr) -> bool:
    if isinstance(callee, ast.Subscript):
        return not isinstance(callee.slice, ast.Constant | ast.Slice | ast.UnaryOp)
    if not isinstance(callee, ast.Call):
        return False
    maker = ast.unparse(callee.func).rpartition(".")[2]
    if maker == "getattr":
        return not any(isinstance(name, ast.Constant) for name in callee.args[1:2])
    is_a_class = maker[:1].isupper()  # as in nn.MSELoss()(output, target)
    return not is_a_class and maker not in _WRAPPERS


def _counters(methods: list[CodeType]) -> Iterator[str]:
    """The attributes that go on from their own value, as in `self.calls += 1` or `self.pauses = not self.pauses`."""
    functions = [definition(code) for code in methods if not code.co_name.startswith(_SET_UP)]
    for node in (node for function in functions if function for node in ast.walk(function)):
        match node:
            case ast.AugAssign(target=ast.Attribute(attr=name)):
                yield name
            case ast.Call(func=ast.Attribute(value=ast.Attribute(attr=name), attr="add_"), args=[ast.Constant()]):
                yield name
            case ast.Assign(targets=[ast.Attribute(attr=name)]) if _is_only_of(node.value, frozenset({name})):
                yield name


def _is_remainder(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)


def _is_only_of(value: ast.AST, clocks: frozenset[str]) -> bool:
    """Whether it restates a clock, as `self.global_step // 2` does."""
    return bool(words_in(value) & clocks) and not _called(value) - {"int", "len", "bool"}


def _changing_attributes(owner: type) -> set[str]:
    methods = [code for code in methods_of(owner) if not code.co_name.startswith(_SET_UP)]
    return {step.argval for code in methods for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}
