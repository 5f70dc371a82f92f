"""The ways to an ONNX file."""

import io
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from lightning_finetune.errors import ExportError
from lightning_finetune.export.failures import RouteError, failure_from
from lightning_finetune.export.model.copying import widened
from lightning_finetune.export.model.reference import Probe
from lightning_finetune.export.routes import to_torchscript
from lightning_finetune.export.routes.to_pt2 import recurrent_lengths_left_open, routes_through_torch_export
from lightning_finetune.export.routes.workbench import FileFormat, NotApplicableError, Route, Workbench
from lightning_finetune.export.tracing.reads import Read
from lightning_finetune.extras import import_extra, import_onnxruntime
from lightning_finetune.introspect.sites import line_to_show, lines_in

_LARGEST_BYTES = 2**31
_TORCHSCRIPT_OPSET = 18


def require_onnx_size(model: nn.Module) -> None:
    """Refuse a model whose weights are too large for one ONNX file. They may be sharded, or not loaded yet."""
    tensors = chain(model.parameters(), model.buffers())
    _require_size(tensor for tensor in tensors if not nn.parameter.is_lazy(tensor))


def _require_size(tensors: Iterable[Tensor]) -> None:
    size = sum(tensor.numel() * widened(tensor.dtype).itemsize for tensor in tensors)
    if size >= _LARGEST_BYTES:
        raise ExportError(
            f"The model's weights take {size / 2**30:.2f} GiB in fp32, and an ONNX file must stay below 2 GiB.\n"
            "Export to TorchScript (.pt) or .pt2, which have no such limit, or take a smaller model."
        )


def _used_weights(program: Any) -> Iterable[Tensor]:
    used = {node.name for node in program.graph.nodes if node.op == "placeholder" and node.users}
    stored = {**program.state_dict, **program.constants}
    tensors = [stored.get(spec.target) for spec in program.graph_signature.input_specs if spec.arg.name in used]
    return {tensor.data_ptr(): tensor for tensor in tensors if isinstance(tensor, Tensor)}.values()


def _output_names(bench: Workbench) -> list[str]:
    count = len(bench.reference.example.expected)
    return ["output"] if count == 1 else [f"output_{index}" for index in range(count)]


def _converted(bench: Workbench, program: Any) -> Any:
    names = {"input_names": bench.signature.names, "output_names": _output_names(bench)}
    try:
        with recurrent_lengths_left_open():
            return torch.onnx.export(program, **names, dynamo=True, verbose=False)  # type: ignore[arg-type]
    except Exception as error:
        # The error names the node that it could not convert, and the node knows the model's line.
        operator = re.search(r"target=torch\.ops\.(\w+\.\w+)", str(error.__cause__))
        nodes = [node for node in program.graph.nodes if operator and str(node.target).startswith(operator[1])]
        if not nodes:
            raise
        line = line_to_show(lines_in(nodes[0].meta.get("stack_trace") or ""))
        raise RouteError(f"ONNX cannot hold {nodes[0].target}: {failure_from(error)}", line=line) from error


def _save(bench: Workbench, program: Any, path: Path) -> None:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass

    from lightning_finetune.export.routes.onnx_edits import shorten_attention

    _require_size(_used_weights(program))
    converted = _converted(bench, program)
    if shorten_attention(converted.model.graph):
        RemoveUnusedNodesPass()(converted.model)
    symbols = {}
    for value, names in zip(converted.model.graph.inputs, bench.probes.axis_names, strict=True):
        symbols.update({str(value.shape[dim]): name for dim, name in names.items()})
    converted.rename_axes({symbol: name for symbol, name in symbols.items() if symbol.isidentifier()})
    ClearMetadataAndDocStringPass()(converted.model)  # These notes hold the paths and the code of this machine.
    _finish(bench, converted.model_proto, path)


def _finish(bench: Workbench, model: Any, path: Path) -> None:
    from lightning_finetune.export.routes import onnx_edits

    rules = {}
    for (position, dim), (lowest, highest) in bench.probes.bounds_of_dimensions.items():
        name = bench.signature.names[position]
        rule = f"L[{name!r}].size()[{dim}] >= {lowest} and L[{name!r}].size()[{dim}] <= {highest}"
        rules[rule] = f"This file takes only sizes from {lowest} to {highest} in dim {dim} of {name}"
    for rule in bench.untried_assumptions:
        rules[rule] = "This file takes only sizes at which " + re.sub(r"L\['(\w+)'\]\.size\(\)", r"\1.shape", rule)
    onnx_edits.require_sizes(model.graph, rules)
    if any(probe.has_missing_values for probe in bench.probes.all):
        onnx_edits.keep_nans(model.graph)
    path.write_bytes(model.SerializeToString())


def _write_from_torchscript(capture: Callable[..., Any], bench: Workbench, probe: Probe, path: Path) -> Sequence[Read]:
    """By torch's older exporter, which knows some operators that the newer one does not."""
    import onnx

    bench.guards.start(can_raise=False)
    module, reads = capture(bench, bench.copies.fresh(), probe)
    buffer: Any = io.BytesIO()  # Given a path, the exporter would put large weights into files beside it.
    # On an error it prints its whole graph from C++, and it switches that log on by itself.
    with mock.patch.object(torch._C, "_jit_onnx_log"):
        torch.onnx.export(
            module.eval(),
            tuple(tensor.clone() for tensor in probe.inputs),
            buffer,
            input_names=list(bench.signature.names),
            output_names=_output_names(bench),
            dynamic_axes=dict(zip(bench.signature.names, bench.probes.axis_names, strict=True)),
            opset_version=_TORCHSCRIPT_OPSET,
            dynamo=False,
        )
    _finish(bench, onnx.load_from_string(buffer.getvalue()), path)
    return reads


def _scripted_archive(bench: Workbench, model: nn.Module, probe: Probe) -> to_torchscript.Captured:
    if not bench.holds_torchscript:
        raise NotApplicableError
    return to_torchscript.scripted(bench, model, probe)


def _require_packages() -> None:
    import_onnxruntime("Exporting to ONNX")
    for module in ("onnx", "onnxscript"):
        import_extra(module, "onnx", "Exporting to ONNX")


_ROUTES = (
    *routes_through_torch_export(_save),
    Route("script", partial(_write_from_torchscript, _scripted_archive)),
    Route("trace", partial(_write_from_torchscript, to_torchscript.traced)),
)
FORMAT = FileFormat("ONNX", _ROUTES, require_packages=_require_packages)
