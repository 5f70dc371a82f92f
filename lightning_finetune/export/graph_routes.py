"""The ways to a .pt2 file and to an ONNX file, which both start from `torch.export`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from lightning_finetune.export.job import Job, Route
from lightning_finetune.export.reference import Probe
from lightning_finetune.export.signature import with_signature
from lightning_finetune.torchscript.reads import Read


@contextmanager
def _sizes_left_open() -> Iterator[None]:
    """Keep torch.export from fixing the length of an LSTM or a GRU, and from ruling out sizes of 1."""
    from torch.export import _patches
    from torch.fx.experimental import _config

    def forget_kernels() -> None:
        # An operator remembers the decomposition of its first export, whatever is registered later.
        for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
            operator._dispatch_cache.clear()

    forget_kernels()
    try:
        with (
            _patches.register_lstm_while_loop_decomposition(),
            _patches.register_gru_while_loop_decomposition(),
            _config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        ):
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


def _program(job: Job, probe: Probe) -> Any:
    shapes = tuple(dict.fromkeys(names, torch.export.Dim.AUTO) for names in _axis_names(job))
    inputs = tuple(tensor.clone() for tensor in probe.inputs)
    with _sizes_left_open():
        program = torch.export.export(
            with_signature(job.fresh_model(), job.signature), inputs, dynamic_shapes=shapes, strict=False
        )
    return program


def _write_pt2(job: Job, probe: Probe, path: Path) -> Sequence[Read]:
    torch.export.save(_program(job, probe), path)
    return ()


def _output_names(job: Job) -> list[str]:
    count = len(job.reference.example.expected)
    return ["output"] if count == 1 else [f"output_{index}" for index in range(count)]


def _write_onnx(job: Job, probe: Probe, path: Path) -> Sequence[Read]:
    program = _program(job, probe)
    with _sizes_left_open():
        converted: Any = torch.onnx.export(
            program, input_names=job.signature.names, output_names=_output_names(job), dynamo=True, verbose=False
        )
    for value, names in zip(converted.model.graph.inputs, _axis_names(job), strict=True):
        for dim, name in names.items():
            if not isinstance(value.shape[dim], int):
                value.shape = value.shape.copy()
                value.shape[dim] = name
    converted.save(path, external_data=False)
    return ()


PT2_ROUTES = (Route("torch.export", _write_pt2),)
ONNX_ROUTES = (Route("torch.export", _write_onnx),)
