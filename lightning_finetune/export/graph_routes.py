"""The ways to a .pt2 file and to an ONNX file."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lightning_finetune.export import torchscript_routes
from lightning_finetune.export.diagnosis import RouteError
from lightning_finetune.export.job import Job, NotApplicableError, Route
from lightning_finetune.export.reference import Probe
from lightning_finetune.export.signature import with_signature
from lightning_finetune.export.unpacked import packing_replaced
from lightning_finetune.torchscript.mends import builtins_following_tensors
from lightning_finetune.torchscript.reads import SIZES, Read

_LARGEST_ONNX_BYTES = 2**31
_TORCHSCRIPT_OPSET = 18


@contextmanager
def _recurrent_lengths_left_open() -> Iterator[None]:
    """Keep torch.export from unrolling an LSTM or a GRU, which would fix its length."""
    from torch.export import _patches

    def forget_kernels() -> None:
        # An operator remembers the decomposition of its first export, whatever is registered later.
        for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
            operator._dispatch_cache.clear()

    forget_kernels()
    try:
        with _patches.register_lstm_while_loop_decomposition(), _patches.register_gru_while_loop_decomposition():
            yield
    finally:
        forget_kernels()


def _axis_names(job: Job) -> list[dict[int, str]]:
    """For each input, the names of the dimensions that vary."""
    names: list[dict[int, str]] = [{} for _ in job.signature.names]
    for axis in job.probes.axes:
        for position, dim in axis.dimensions:
            names[position][dim] = axis.name
    return names


def _output_names(job: Job) -> list[str]:
    count = len(job.reference.example.expected)
    return ["output"] if count == 1 else [f"output_{index}" for index in range(count)]


def _program(job: Job, probe: Probe, *, rewrite: bool) -> Any:
    if job.holds_torchscript:
        raise RouteError("it cannot take TorchScript code, such as an archive from load_torchscript")
    model = job.fresh_model()
    with ExitStack() as stack:
        stack.enter_context(_recurrent_lengths_left_open())
        if rewrite:
            if not (job.users_reads or job.packs):
                raise NotApplicableError
            stack.enter_context(packing_replaced(model))
            stack.enter_context(builtins_following_tensors(read.namespace for read in job.users_reads))
        shapes = tuple(dict.fromkeys(names, torch.export.Dim.AUTO) for names in _axis_names(job))
        inputs = tuple(tensor.clone() for tensor in probe.inputs)
        program = torch.export.export(with_signature(model, job.signature), inputs, dynamic_shapes=shapes, strict=False)
    # For a slice like x[:, :512], torch.export assumes that x is shorter, and the file does not cut it.
    job.probes.cross(int(sizes.upper) + 1 for sizes in program.range_constraints.values() if sizes.upper < 2**31)
    return program


def _reads_of_sizes(job: Job) -> Sequence[Read]:
    """What torch.export may have fixed. A read of values it keeps open, or refuses."""
    return [read for read in job.users_reads if read.depends_on == SIZES]


def _write_pt2(job: Job, probe: Probe, path: Path, *, rewrite: bool) -> Sequence[Read]:
    program = _program(job, probe, rewrite=rewrite)
    with path.open("wb") as file:
        torch.export.save(program, file)
    return _reads_of_sizes(job)


def _write_onnx(job: Job, probe: Probe, path: Path, *, rewrite: bool) -> Sequence[Read]:
    if job.holds_torchscript:
        raise NotApplicableError
    program = _program(job, probe, rewrite=rewrite)
    if sum(tensor.nbytes for tensor in program.state_dict.values()) >= _LARGEST_ONNX_BYTES:
        raise RouteError("an ONNX file that holds its weights must stay below 2 GiB")
    with _recurrent_lengths_left_open():
        converted: Any = torch.onnx.export(
            program, input_names=job.signature.names, output_names=_output_names(job), dynamo=True, verbose=False
        )
    symbols = {}
    for value, names in zip(converted.model.graph.inputs, _axis_names(job), strict=True):
        symbols.update({str(value.shape[dim]): name for dim, name in names.items()})
    converted.rename_axes({symbol: name for symbol, name in symbols.items() if symbol.isidentifier()})
    converted.save(path, external_data=False)
    return _reads_of_sizes(job)


def _write_onnx_from_torchscript(capture: Callable[..., Any], job: Job, probe: Probe, path: Path) -> Sequence[Read]:
    if not job.holds_torchscript:
        raise NotApplicableError
    module, reads = capture(job, probe)
    buffer: Any = io.BytesIO()  # Given a path, the exporter would put large weights into files beside it.
    torch.onnx.export(
        module.eval(),
        tuple(tensor.clone() for tensor in probe.inputs),
        buffer,
        input_names=list(job.signature.names),
        output_names=_output_names(job),
        dynamic_axes=dict(zip(job.signature.names, _axis_names(job), strict=True)),
        opset_version=_TORCHSCRIPT_OPSET,
        dynamo=False,
    )
    path.write_bytes(buffer.getbuffer())
    return reads


def _write_from_size_one(write: Callable[..., Sequence[Read]], job: Job, probe: Probe, path: Path) -> Sequence[Read]:
    """Keep torch.export from assuming that each size is at least 2, and that no slice reaches its end."""
    from torch.fx.experimental import _config

    if job.holds_torchscript:
        raise NotApplicableError
    with _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        return write(job, probe, path, rewrite=bool(job.users_reads or job.packs))


PT2_ROUTES = (
    Route("torch.export", partial(_write_pt2, rewrite=False)),
    Route("torch.export with rewrites", partial(_write_pt2, rewrite=True)),
    Route("torch.export from size 1", partial(_write_from_size_one, _write_pt2)),
)
ONNX_ROUTES = (
    Route("torch.export", partial(_write_onnx, rewrite=False)),
    Route("torch.export with rewrites", partial(_write_onnx, rewrite=True)),
    Route("torch.export from size 1", partial(_write_from_size_one, _write_onnx)),
    Route("script", partial(_write_onnx_from_torchscript, torchscript_routes.scripted)),
    Route("trace", partial(_write_onnx_from_torchscript, torchscript_routes.traced)),
)
