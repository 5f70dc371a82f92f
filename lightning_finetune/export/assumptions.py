"""torch.export records what it has assumed of the sizes. An ONNX file checks none of it, so each is tried."""

import math
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from lightning_finetune.export.axes import Axis
from lightning_finetune.export.diagnosis import RouteError
from lightning_finetune.export.job import Job
from lightning_finetune.export.reference import Probe

Shapes = list[list[int]]
Assumption = Callable[[Shapes], bool]
_NEARBY, _FARTHEST = 700, 2**26
_ENOUGH_EXCEPTIONS = 3


def probe_beyond_assumptions(job: Job, program: Any, captured_on: Probe) -> None:
    """Add a probe for each assumption that few break. Refuse a program that has made an axis a constant."""
    _require_open_axes(job, program, captured_on)
    for holds in _assumptions(program, job.signature.names):
        for axis in job.probes.sizes.axes:
            tried = {axis.size_in(probe) for probe in job.probes.all}
            broken = [size for size in tried if not holds(_shapes(job.probes.typical, axis, size))]
            if len(broken) < _ENOUGH_EXCEPTIONS and (size := _nearest_exception(holds, job.probes.typical, axis)):
                job.probes.reach(axis, size)


def _require_open_axes(job: Job, program: Any, captured_on: Probe) -> None:
    """Converting and loading such a program would only show the same."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    inputs = [values[name] for name in program.graph_signature.user_inputs]
    for axis in job.probes.axes:
        sizes = [inputs[position].shape[dim] for position, dim in axis.dimensions]
        other = next((probe for probe in job.probes.all if _differs_only_in(axis, probe, captured_on, job)), None)
        if other is not None and any(isinstance(size, int) or size.node.expr.is_number for size in sizes):
            reason = f"the file takes no {job.probes.describe(axis)} but {axis.size_in(captured_on)}"
            raise RouteError(reason, other)


def _differs_only_in(axis: Axis, probe: Probe, usual: Probe, job: Job) -> bool:
    changed = [each for each in job.probes.axes if each.size_in(probe) != each.size_in(usual)]
    return axis in changed and all(each == axis or each.is_batch for each in changed)


def _assumptions(program: Any, names: Sequence[str]) -> Iterator[Assumption]:
    for source in dict.fromkeys(getattr(program, "_guards_code", ())):
        code = compile(source, "<guard>", "eval")

        def holds(shapes: Shapes, code: Any = code) -> bool:
            tensors = {name: SimpleNamespace(size=shape.copy) for name, shape in zip(names, shapes, strict=True)}
            try:
                return bool(eval(code, {"L": tensors, "math": math, "torch": torch}))
            except Exception:  # A division by zero, or something other than sizes.
                return True

        yield holds


def _shapes(usual: Probe, axis: Axis, size: int) -> Shapes:
    shapes = [list(tensor.shape) for tensor in usual.inputs]
    for position, dim in axis.dimensions:
        shapes[position][dim] = size
    return shapes


def _nearest_exception(holds: Assumption, usual: Probe, axis: Axis) -> int | None:
    """A size above the usual one at which the assumption fails. Those below have probes enough."""
    start = axis.size_in(usual)
    step, last = 1, start
    while (size := last + step) < _FARTHEST:
        if not holds(_shapes(usual, axis, size)):
            return _first_exception(holds, usual, axis, last, size)
        # Each size nearby, and then by steps that still meet each frame of a long input.
        last, step = size, 1 if size < start + _NEARBY else max(1, size // 200)
    return None


def _first_exception(holds: Assumption, usual: Probe, axis: Axis, good: int, bad: int) -> int:
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(_shapes(usual, axis, middle)) else (good, middle)
    return bad
