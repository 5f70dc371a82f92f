"""An ONNX file with 8-bit weights, made from a verified one."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_finetune.errors import ExportError
from lightning_finetune.export.reference import TOLERANCE, difference
from lightning_finetune.extras import import_onnxruntime

# All that ONNX Runtime has in 8 bits but Conv: ConvInteger is slow, and its version 1.23 lacks it for signed weights.
_IN_8_BITS = ["MatMul", "Attention", "LSTM", "Gather", "Transpose", "EmbedLayerNormalization"]


def write_int8(source: Path, target: Path, checks: Sequence[Sequence[np.ndarray]]) -> str:
    """Returns the route. The attention is fused first, if that changes no output for the inputs in `checks`."""
    import_onnxruntime("Exporting to ONNX")
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    from lightning_finetune.export.fused_attention import with_fused_attention

    model, route = onnx.load(source), "dynamic quantization"
    if (fused := with_fused_attention(model)) is not None and _agree(fused, model, checks):
        model, route = fused, f"{route}, with fused attention"
    # The quantizer transposes some weights, and would then stumble over their recorded shapes.
    del model.graph.value_info[:]
    _take_one_row(model.graph)
    try:
        with _no_advice():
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
    expected = _outputs(original, checks)
    try:
        found = _outputs(fused, checks)
    except Exception:  # ONNX Runtime has error classes of its own.
        return False
    return difference(found, expected)[0] <= TOLERANCE


def _outputs(model: Any, checks: Sequence[Sequence[np.ndarray]]) -> list[torch.Tensor]:
    onnxruntime = import_onnxruntime("Exporting to ONNX")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    names = [slot.name for slot in session.get_inputs()]
    return [torch.from_numpy(session.run(None, dict(zip(names, inputs, strict=True)))[0]) for inputs in checks]


@contextmanager
def _no_advice() -> Iterator[None]:
    """The quantizer logs advice on the root logger, which would then set up a handler for the whole program."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
