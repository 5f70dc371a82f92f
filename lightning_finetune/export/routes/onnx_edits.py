"""What we change in a converted ONNX graph: checks of sizes, maxima that keep a NaN, and attention with no detours."""

import ast
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import TensorProto, helper, numpy_helper

from lightning_finetune.export.failures import RouteError

_OPERATORS: dict[type, str] = {
    **{ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Div: "Div", ast.Pow: "Pow", ast.USub: "Neg"},
    **{ast.Lt: "Less", ast.LtE: "LessOrEqual", ast.Gt: "Greater", ast.GtE: "GreaterOrEqual", ast.Eq: "Equal"},
    **{ast.And: "And", ast.Or: "Or", ast.Not: "Not"},
}
_FUNCTIONS = {
    **{"max": "Max", "min": "Min", "abs": "Abs", "math.floor": "Floor", "math.ceil": "Ceil", "round": "Round"},
    **{"float": "Identity", "torch.sym_float": "Identity", "math.sqrt": "Sqrt", "torch._sym_sqrt": "Sqrt"},
}
_OVER_THE_SAME_WINDOW = {"ReduceMax": "ReduceMax", "ReduceMin": "ReduceMax", "MaxPool": "MaxPool"}


class _Nodes:
    def __init__(self, prefix: str) -> None:
        self.nodes: list[Any] = []
        self._names = (f"{prefix}_{number}" for number in itertools.count())

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [next(self._names)], **attributes))
        return str(self.nodes[-1].output[0])

    def constant(self, value: float, kind: Any = np.float64) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, kind)))

    def formula(self, node: ast.expr) -> str:
        """Python on the inputs' sizes, computed in double precision."""
        match node:
            case ast.Constant(int() | float() as number):
                return self.constant(number)
            case ast.Subscript(ast.Call(ast.Attribute(ast.Subscript(_, ast.Constant(str(name))), "size")), dim):
                size = self.add("Gather", self.add("Shape", name), self.constant(ast.literal_eval(dim), np.int64))
                return self.add("Cast", size, to=TensorProto.DOUBLE)
            case ast.BinOp(left, ast.FloorDiv(), right):
                return self.add("Floor", self.formula(ast.BinOp(left, ast.Div(), right)))
            case ast.BinOp(left, ast.Mod(), right):
                whole = ast.BinOp(ast.BinOp(left, ast.FloorDiv(), right), ast.Mult(), right)
                return self.formula(ast.BinOp(left, ast.Sub(), whole))
            case ast.Compare(left, [ast.NotEq()], [right]):
                return self.add("Not", self.add("Equal", self.formula(left), self.formula(right)))
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in _OPERATORS:
                return self.add(_OPERATORS[type(sign)], self.formula(left), self.formula(right))
            case ast.UnaryOp(prefix, operand) if type(prefix) in _OPERATORS:
                return self.add(_OPERATORS[type(prefix)], self.formula(operand))
            case ast.BoolOp(word, parts):
                return functools.reduce(functools.partial(self.add, _OPERATORS[type(word)]), map(self.formula, parts))
            case ast.Call(function, [number]) if ast.unparse(function) in ("int", "math.trunc"):
                whole_number = self.add("Cast", self.formula(number), to=TensorProto.INT64)
                return self.add("Cast", whole_number, to=TensorProto.DOUBLE)
            case ast.Call(function, parts) if ast.unparse(function) in _FUNCTIONS:
                return self.add(_FUNCTIONS[ast.unparse(function)], *map(self.formula, parts))
        raise RouteError(f"the file would have to check {ast.unparse(node)}, which ONNX cannot")


def require_sizes(graph: Any, rules: Mapping[str, str]) -> None:
    """Make the graph fail unless each rule, such as `L['x'].size()[1] <= 512`, holds. Its words are in the error.

    ONNX has no assertion. So an input is reshaped to its own shape, plus one if the rule is broken.
    """
    checks, checked = _Nodes("size_check"), dict[str, str]()
    for rule, words in rules.items():
        is_broken = checks.add("Not", checks.formula(ast.parse(rule, mode="eval").body))
        source = next(each for each in graph.input if f"L[{each.name!r}]" in rule)
        shape = checks.add("Add", checks.add("Shape", source.name), checks.add("Cast", is_broken, to=TensorProto.INT64))
        before = checked.get(source.name, source.name)
        checked[source.name] = checks.add("Reshape", before, shape, name=words, allowzero=1)
        graph.value_info.append(helper.make_value_info(checked[source.name], source.type))
    for node in graph.node:
        node.input[:] = [checked.get(each, each) for each in node.input]
    for node in reversed(checks.nodes):
        graph.node.insert(0, node)


def keep_nans(graph: Any) -> None:
    """ONNX Runtime's maximum mostly skips a NaN. Put it back, where the model goes on to look for it."""
    watched: set[str] = set()
    for position, node in reversed(list(enumerate(graph.node))):
        is_test = node.op_type == "IsNaN" or (node.op_type == "Equal" and len(set(node.input)) == 1)
        if not is_test and watched.isdisjoint(node.output):
            continue
        watched.update(node.input)
        if node.op_type not in _OVER_THE_SAME_WINDOW:
            continue
        result, more = node.output[0], _Nodes(f"{node.output[0]}_nan")
        node.output[0] = skipping = f"{result}_skipping_nan"
        is_nan = more.add("IsNaN", more.add("Cast", node.input[0], to=TensorProto.FLOAT))
        flags = more.add("Cast", is_nan, to=TensorProto.FLOAT)
        found = more.add(_OVER_THE_SAME_WINDOW[node.op_type], flags, *node.input[1:])
        more.nodes[-1].attribute.extend(node.attribute)
        nan = more.add("CastLike", more.constant(math.nan), skipping)
        more.add("Where", more.add("Greater", found, more.constant(0, np.float32)), nan, skipping)
        more.nodes[-1].output[0] = result
        for each in reversed(more.nodes):
            graph.node.insert(position + 1, each)


def shorten_attention(graph: Any) -> bool:
    """Bypass two detours in the converter's masked attention. `graph` is of onnx_ir. Returns whether it had any.

    The guard against NaN passes twice over all scores, though a finite mask gives none, even for mere padding.
    And the keys are turned between two reshapes, which ONNX Runtime cannot fold into the product.
    """
    guards = list(filter(_is_idle_guard, graph))
    for guard in guards:
        weights = guard.inputs[2]
        ir.convenience.replace_all_uses_with(guard.outputs[0], weights)
        product = _sources(weights, "Softmax", "Add", "MatMul")[-1]
        if turning := _sources(product.inputs[1], "Mul", "Reshape", "Transpose", "Reshape"):
            scaling, keys = turning[0], turning[-1].inputs[0]
            if keys.shape is not None and len(keys.shape) == 4:
                turned = ir.node("Transpose", [keys], {"perm": [0, 1, 3, 2]})
                turned.outputs[0].name = f"{scaling.outputs[0].name}_turned"
                graph.insert_before(scaling, turned)
                scaling.replace_input_with(0, turned.outputs[0])
    return bool(guards)


def _is_idle_guard(node: Any) -> bool:
    if node.op_type != "Where" or node.outputs[0].is_graph_output():
        return False
    test, weights = _sources(node.inputs[0], "IsNaN"), _sources(node.inputs[2], "Softmax", "Add", "MatMul")
    if not (test and weights and test[0].inputs[0] is node.inputs[2]):
        return False
    mask = _sources(weights[1].inputs[1], "Where")
    return bool(mask) and all(map(_is_finite_constant, mask[0].inputs[1:]))


def _sources(value: Any, *operators: str) -> list[Any]:
    """The node that gives `value`, the one that gives its first input, and so on. Empty unless they are these."""
    nodes = []
    for operator in operators:
        if (node := value.producer()) is None or node.op_type != operator:
            return []
        nodes.append(node)
        value = node.inputs[0]
    return nodes


def _is_finite_constant(value: Any) -> bool:
    constant = ir.convenience.get_const_tensor(value)
    return constant is not None and bool(np.isfinite(constant.numpy()).all())
