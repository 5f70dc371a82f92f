"""Replaces the attention layers of an ONNX file by ONNX Runtime's own operator, which is faster.

The match is loose: it does not look at the mask, the scale or any bias of positions. So compare the result with the
original before using it.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

_DOMAIN = "com.microsoft"


class _NoMatchError(Exception):
    pass


class _Projection(NamedTuple):
    source: Any
    weight: np.ndarray
    bias: np.ndarray


def with_fused_attention(proto: Any) -> Any | None:
    """None if the model has no such layer. Its second input is taken for the attention mask."""
    model = ir.from_proto(proto)
    graph, layers = model.graph, 0
    if len(graph.inputs) < 2:
        return None
    mask = ir.node("Cast", [graph.inputs[1]], {"to": int(ir.DataType.INT32)})
    mask.outputs[0].name = "fused_attention_mask"
    graph.insert_before(graph[0], mask)
    for softmax in [node for node in graph if node.op_type == "Softmax"]:
        try:
            _fuse(graph, softmax, mask.outputs[0], f"fused_attention_{layers}")
        except _NoMatchError:
            continue
        layers += 1
    if not layers:
        return None
    graph.opset_imports[_DOMAIN] = 1
    return ir.to_proto(RemoveUnusedNodesPass()(model).model)


def _fuse(graph: Any, softmax: Any, mask: Any, name: str) -> None:
    scores = _before(softmax.inputs[0], {"MatMul"}, through={"Add", "Mul", "Div"})
    mixed = _after(softmax, "MatMul", through={"Where"})
    merged = _after(mixed, "Reshape", through={"Transpose"})
    parts = [_projection(value) for value in (*scores.inputs, mixed.inputs[1])]
    shape = softmax.outputs[0].shape
    heads = shape[1] if shape is not None and len(shape) == 4 else None
    if not isinstance(heads, int) or len({(id(part.source), part.weight.shape) for part in parts}) > 1:
        raise _NoMatchError
    arrays = {"weight": np.hstack([part.weight for part in parts]), "bias": np.hstack([part.bias for part in parts])}
    constants = [ir.Value(name=f"{name}_{kind}", const_value=ir.tensor(array)) for kind, array in arrays.items()]
    for constant in constants:
        graph.register_initializer(constant)
    fused = ir.node("Attention", [parts[0].source, *constants, mask], {"num_heads": heads}, domain=_DOMAIN, name=name)
    output = fused.outputs[0]
    output.name, output.type, output.shape = f"{name}_output", merged.outputs[0].type, merged.outputs[0].shape
    graph.insert_after(merged, fused)
    ir.convenience.replace_all_uses_with(merged.outputs[0], output)


def _projection(value: Any) -> _Projection:
    """The linear layer whose result, cut into heads, `value` is."""
    last = _before(value, {"Add", "MatMul"}, through={"Mul", "Div", "Transpose", "Reshape"})
    product = _before(last.outputs[0], {"MatMul"}, through={"Add"})
    weight = _constant(product.inputs[1])
    bias = np.zeros(weight.shape[-1], weight.dtype) if last is product else _constant(last.inputs[1])
    return _Projection(product.inputs[0], weight, bias)


def _constant(value: Any) -> np.ndarray:
    if value.const_value is None:
        raise _NoMatchError
    return value.const_value.numpy()


def _before(value: Any, wanted: Collection[str], *, through: Collection[str]) -> Any:
    node = value.producer()
    if node is None or node.op_type not in (*wanted, *through):
        raise _NoMatchError
    return node if node.op_type in wanted else _before(node.inputs[0], wanted, through=through)


def _after(node: Any, wanted: str, *, through: Collection[str]) -> Any:
    for user in node.outputs[0].consumers():
        if user.op_type == wanted:
            return user
        if user.op_type in through:
            return _after(user, wanted, through=through)
    raise _NoMatchError
