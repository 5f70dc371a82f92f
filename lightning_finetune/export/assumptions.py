"""torch.export records what it has assumed of the sizes. Each assumption is tried, or else the file checks it."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from lightning_finetune.export.axes import Axis
from lightning_finetune.export.diagnosis import RouteError
from lightning_finetune.export.job import Job
from lightning_finetune.export.probes import NO_BOUND
from lightning_finetune.export.reference import Probe
from lightning_finetune.torchscript.python_reads import Limit

_NEARBY = 700
_ENOUGH_EXCEPTIONS = 3


class _Dense(NamedTuple):
    """Stands for a contiguous tensor in torch's guards."""

    shape: Sequence[int]

    def size(self) -> Sequence[int]:
        return self.shape

    def stride(self) -> list[int]:
        return [math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape))]

    def storage_offset(self) -> int:
        return 0


class _Assumption:
    def __init__(self, source: str, names: Sequence[str]) -> None:
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

        self._source, self._code, self._names = source, compile(source, "<guard>", "eval"), names
        self._namespace = {**SYMPY_INTERP, "inf": math.inf}

    def holds(self, shapes: Iterable[Sequence[int]]) -> bool:
        try:
            return bool(
                eval(self._code, self._namespace, {"L": dict(zip(self._names, map(_Dense, shapes), strict=True))})
            )
        except (ArithmeticError, ValueError):  # Such as a division by a size of 0.
            return False
        except Exception as error:
            raise RouteError(f"torch.export has assumed {self._source}, which cannot be checked: {error!r}") from error

    def exceptions(self, probes: Iterable[Probe]) -> list[Probe]:
        return [probe for probe in probes if not self.holds(tensor.shape for tensor in probe.inputs)]


def probe_beyond_assumptions(job: Job, program: Any, captured_on: Probe, *, file_checks_all: bool) -> None:
    """Add a probe for each assumption that few break, and leave the job those that none does.

    Refuse a program that has made an axis a constant.
    """
    _require_open_axes(job, program, captured_on)
    for source in dict.fromkeys(program._guards_code):
        assumption = _Assumption(source, job.signature.names)
        # The model's own limits show by their number, also in a test for one size, which no search would come upon.
        limits: list[Limit | None] = [each for each in job.probes.untried if re.search(rf"\b{each.number}\b", source)]
        limits += [limit for axis in job.probes.sizes.axes for limit in _cross(job, assumption, axis, file_checks_all)]
        if limits and not assumption.exceptions(job.probes.all):
            job.untried_assumptions[source] = next(filter(None, limits), None)


def _cross(job: Job, assumption: _Assumption, axis: Axis, file_checks_all: bool) -> list[Limit | None]:
    """Try the sizes at which an assumption ends along an axis. Returns its limit if they are too large to try."""

    def holds(size: int) -> bool:
        return assumption.holds(job.probes.sizes.shapes_at(axis, size))

    if sum(not holds(size) for size in {axis.size_in(probe) for probe in job.probes.all}) >= _ENOUGH_EXCEPTIONS:
        return []
    if (size := _nearest_exception(holds, axis.size_in(job.probes.typical))) is None:
        return []
    is_reached = job.probes.sizes.reach(axis, [size, size + 1])
    # Operators set single sizes apart, such as the one at which a slice is its whole tensor, and work alike at them.
    if holds(2 * size) and not file_checks_all:
        return []
    return [None if is_reached else Limit(size - 1)]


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


def _nearest_exception(holds: Callable[[int], bool], start: int) -> int | None:
    """A size above the usual one at which the assumption fails. Those below have probes enough."""
    step, last = 1, start
    while (size := last + step) < NO_BOUND:
        if not holds(size):
            return _first_exception(holds, last, size)
        # Each size nearby, and then by steps that still meet each frame of a long input.
        last, step = size, 1 if size < start + _NEARBY else max(1, size // 200)
    return None


def _first_exception(holds: Callable[[int], bool], good: int, bad: int) -> int:
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return bad
