"""From a model and its example to a file: right at all sizes if that can be had, and else at fewer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from lightning_finetune.errors import ExportError
from lightning_finetune.export import narrowing
from lightning_finetune.export.axes import Allowed, Axis, allowed_dimensions
from lightning_finetune.export.calls import Call
from lightning_finetune.export.copies import Copies
from lightning_finetune.export.diagnosis import NOTHING_WRITTEN, export_error, quoted
from lightning_finetune.export.job import Job
from lightning_finetune.export.probes import Probes
from lightning_finetune.export.reference import Probe, Reference
from lightning_finetune.export.search import Failures, Search, Written
from lightning_finetune.export.signature import Inputs, Signature, forward_line, in_forward_order
from lightning_finetune.export.sizes import BUDGET
from lightning_finetune.export.steadiness import require_steady
from lightning_finetune.torchscript.dependence import VALUES

_TRIAL_SHARE = 0.05
_FILL_IN_FIRST = (
    "The model looks for NaN or infinity, and some operator before that treats them otherwise in the file. "
    "Fill them in at the start of forward."
)


class Request(NamedTuple):
    path: Path
    example: Call
    checks: Sequence[Call] = ()
    dynamic_axes: Mapping[str, Mapping[int, str | None]] | None = None


class Outcome(NamedTuple):
    job: Job
    written: Written
    pinned: Sequence[str] = ()
    """The sizes to which the file had to be held."""
    why_narrow: str = ""


def find_file(copies: Copies, request: Request, search: Search, *, is_trial: bool = False) -> Outcome:
    model = copies.untouched
    signature = Signature.of(model, request.example)
    reference = Reference(copies, signature, signature.inputs_of(in_forward_order(model, request.example)))
    allowed = None
    if request.dynamic_axes is not None:
        allowed = allowed_dimensions(request.dynamic_axes, signature.names, reference.example.inputs)
    given = [_given(reference, f"check_inputs[{at}]", call, allowed) for at, call in enumerate(request.checks)]
    pinned: list[str] = []
    why_narrow = ""
    while True:
        probes = Probes(reference, given, allowed, BUDGET.times(_TRIAL_SHARE if is_trial else 1))
        require_steady(reference, probes.typical, probes.with_other_values())
        job = Job(reference, probes, is_trial=is_trial)
        _require_one_number_of_outputs(job, request.path)
        found = search.run(job)
        if isinstance(found, Written):
            return Outcome(job, found, pinned, why_narrow)
        read = narrowing.read_to_blame(job, found)
        why_narrow = why_narrow or "\n".join([_best_reason(found), *(quoted(read) if read else [])])
        if written := narrowing.within_bounds(job, search, found, read):
            return Outcome(job, written, pinned, why_narrow)
        if any(failure.probe is not None and failure.probe.has_missing_values for failure in found.values()):
            of_values = read if read is not None and read.depends_on == VALUES else None
            raise export_error(
                type(model).__name__, request.path, found, of_values, None if of_values else _FILL_IN_FIRST
            )
        axes = [] if request.dynamic_axes is not None else narrowing.axes_to_pin(job, found, read)
        if not axes:
            is_of_values = read is not None and read.depends_on == VALUES
            hint = None if is_of_values or pinned else _hint(job, found)
            raise export_error(type(model).__name__, request.path, found, read, hint)
        held = [dimension for axis in axes for dimension in axis.dimensions]
        allowed = {dimension: None for dimension in probes.allowed if dimension not in held}
        pinned += [f"{reference.example.size(each)} in {probes.name_of(each)}" for each in held]


def _given(reference: Reference, label: str, call: Call, allowed: Allowed | None) -> Probe:
    inputs, example = _inputs_of(reference, label, call), reference.example.inputs
    probe = reference.given(label, inputs)
    for position, (name, tensor) in enumerate(zip(reference.signature.names, inputs, strict=True)):
        if tensor.dim() != example[position].dim():
            raise ExportError(
                f"{name} has {tensor.dim()} dimensions in {label}, but {example[position].dim()} in the example. "
                "A file takes one number of them."
            )
        for dim, size in enumerate(tensor.shape):
            if allowed is not None and (position, dim) not in allowed and size != example[position].size(dim):
                raise ExportError(f"{label} has another size in dim {dim} of {name}, which dynamic_axes leaves out.")
    return probe


def _inputs_of(reference: Reference, label: str, call: Call) -> Inputs:
    """The file's inputs in a call like the example, or in a tuple of them."""
    model, names = reference.copies.untouched, reference.signature.names
    own = Signature.of(model, call)
    by_place = dict(zip(own.places, own.inputs_of(in_forward_order(model, call)), strict=True))
    if by_place.keys() == set(reference.signature.places):
        return tuple(by_place[place] for place in reference.signature.places)
    if not call.kwargs and len(call.args) == len(names) and all(isinstance(each, Tensor) for each in call.args):
        return call.args
    raise ExportError(
        f"{label} has {len(by_place)} tensors ({', '.join(by_place)}), but the example has {len(names)} "
        f"({', '.join(reference.signature.places)}).\n"
        "Give a list of inputs like the example: check_inputs=[first, second]."
    )


def _require_one_number_of_outputs(job: Job, path: Path) -> None:
    typical, describe = job.probes.typical, job.signature.describe
    others = [probe for probe in job.probes.all if len(probe.expected) != len(typical.expected)]
    if not others:
        return
    # A derived probe differs from the typical one in one respect.
    other = next((probe for probe in others if probe.derived), others[0])
    axes = [axis for axis in job.probes.axes if axis.size_in(other) != axis.size_in(typical)]
    axes = [axis for axis in axes if not axis.is_batch] or axes
    model = job.reference.copies.untouched
    line, followed = forward_line(model), job.probes.describe(axes[0]) if axes else "values of its inputs"
    lines = [
        f"{type(model).__name__} cannot be exported to {path.name}: the number of its outputs follows "
        f"the {followed}, and a file has a fixed number.",
        f"  It returns {len(typical.expected)} tensors for {describe(typical.inputs)}, "
        f"and {len(other.expected)} for {describe(other.inputs)}.",
        *([line.quoted()] if line else []),
        "Join them into one tensor each, with torch.cat and a tensor that says which item a row belongs to.",
        *([_serve_one_size(job, axes)] if axes else []),
    ]
    raise ExportError("\n".join([*lines, NOTHING_WRITTEN]))


def _best_reason(failures: Failures) -> str:
    on_probes = (failure for failure in failures.values() if failure.probe is not None)
    return str(next(on_probes, list(failures.values())[-1]))


def _hint(job: Job, failures: Failures) -> str | None:
    typical, probes = job.probes.typical, [each.probe for each in failures.values() if each.probe is not None]
    axes = [axis for axis in job.probes.axes if any(axis.size_in(each) != axis.size_in(typical) for each in probes)]
    lengths = [axis for axis in axes if not axis.is_batch]
    return _serve_one_size(job, lengths or axes) if axes else None


def _serve_one_size(job: Job, axes: Sequence[Axis]) -> str:
    others: dict[str, list[int]] = {}
    for axis in job.probes.axes:
        for position, dim in () if axis in axes else axis.dimensions:
            others.setdefault(job.signature.names[position], []).append(dim)
    held = " and ".join(axis.name.replace("_", " ") for axis in axes)
    return f"If you will only serve the example's {held}, pass dynamic_axes={others}."
