"""An ONNX file with 8-bit weights, made from a verified one."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from lightning_finetune.errors import ExportError
from lightning_finetune.export.model.reference import TOLERANCE, difference
from lightning_finetune.export.routes.runtime import onnx_forward
from lightning_finetune.extras import import_onnxruntime

# All that ONNX Runtime has in 8 bits but Conv: ConvInteger is slow, and its version 1.23 lacks it for signed weights.
_IN_8_BITS = ["MatMul", "Attention", "LSTM", "Gather", "Transpose", "EmbedLayerNormalization"]
_DOMAIN = "com.microsoft"


def write_int8(source: Path, target: Path, checks: Sequence[Sequence[np.ndarray]]) -> str:
    """Returns the route. The attention is fused first, if that changes no output for the inputs in `checks`."""
    import_onnxruntime("Exporting to ONNX")
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model, route = onnx.load(source), "dynamic quantization"
    if (fused := _with_fused_attention(model)) is not None and _agree(fused, model, checks):
        model, route = fused, f"{route}, with fused attention"
    # The quantizer transposes some weights, and would then stumble over their recorded shapes.
    del model.graph.value_info[:]
    _take_one_row(model.graph)
    try:
        # The quantizer logs advice on the root logger, which would then set up a handler for the whole program.
        with mock.patch.object(logging.root, "handlers", [logging.NullHandler()]):
            # Without reduce_range, sums can overflow on processors that lack VNNI.
            options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            quantize_dynamic(model, target, _IN_8_BITS, per_channel=True, reduce_range=True, extra_options=options)
    except OSError:
        raise
    except Exception as error:
        raise ExportError(f"ONNX Runtime cannot quantize {source}: {error}") from error
    return route


def _take_one_row(graph: Any) -> None:
    """Each layer's values are scaled by the largest in the call, so the rows of a batch would sway each other."""
    for value in (*graph.input, *graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param == "batch":
                dim.dim_value = 1


def _agree(fused: Any, original: Any, checks: Sequence[Sequence[np.ndarray]]) -> bool:
    def outputs(model: Any) -> list[torch.Tensor]:
        forward = onnx_forward(model.SerializeToString())
        return [forward(*map(torch.from_numpy, inputs))[0] for inputs in checks]

    expected = outputs(original)
    with suppress(Exception):  # ONNX Runtime has error classes of its own.
        return difference(outputs(fused), expected)[0] <= TOLERANCE
    return False


class _NoMatchError(Exception):
    pass


class _Projection(NamedTuple):
    source: Any
    weight: np.ndarray
    bias: np.ndarray


def _with_fused_attention(proto: Any) -> Any | None:
    """With ONNX Runtime's own operator for attention, which is faster. None if the model has no such layer.

    The match is loose: it takes the second input for the mask, and looks at no scale or bias of positions.
    """
    import onnx_ir as ir
    from onnx_ir.passes.common import RemoveUnusedNodesPass

    model = ir.from_proto(proto)
    graph, layers = model.graph, 0
    if len(graph.inputs) < 2:
        return None
    mask = ir.node("Cast", [graph.inputs[1]], {"to": int(ir.DataType.INT32)})
    mask.outputs[0].name = "fused_attention_mask"
    graph.insert_before(graph[0], mask)
    for softmax in [node for node in graph if node.op_type == "Softmax"]:
        with suppress(_NoMatchError):
            _fuse(graph, softmax, mask.outputs[0], f"fused_attention_{layers}")
            layers += 1
    if not layers:
        return None
    graph.opset_imports[_DOMAIN] = 1
    return ir.to_proto(RemoveUnusedNodesPass()(model).model)


def _fuse(graph: Any, softmax: Any, mask: Any, name: str) -> None:
    import onnx_ir as ir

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
