"""An ONNX file with 8-bit weights, made from a verified one."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lightning_finetune.errors import ExportError
from lightning_finetune.export.reference import TOLERANCE
from lightning_finetune.extras import import_onnxruntime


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
    try:
        with _no_advice():
            # Without reduce_range, sums can overflow on processors that lack VNNI.
            options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            quantize_dynamic(model, target, per_channel=True, reduce_range=True, extra_options=options)
    except OSError:
        raise
    except Exception as error:
        raise ExportError(f"ONNX Runtime cannot quantize {source}: {error}") from error
    return route


def _agree(fused: Any, original: Any, checks: Sequence[Sequence[np.ndarray]]) -> bool:
    expected = _outputs(original, checks)
    try:
        found = _outputs(fused, checks)
    except Exception:  # ONNX Runtime has error classes of its own.
        return False
    return all(
        ours.shape == theirs.shape and np.abs(ours - theirs).max() <= TOLERANCE * max(1, np.abs(theirs).max())
        for ours, theirs in zip(found, expected, strict=True)
    )


def _outputs(model: Any, checks: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    onnxruntime = import_onnxruntime("Exporting to ONNX")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    names = [slot.name for slot in session.get_inputs()]
    return [session.run(None, dict(zip(names, inputs, strict=True)))[0] for inputs in checks]


@contextmanager
def _no_advice() -> Iterator[None]:
    """The quantizer logs advice on the root logger, which would then set up a handler for the whole program."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
