"""Finds a file that is proven to compute what the model does: at all sizes if a route gives one, else at fewer."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from lightning_finetune.errors import ExportError
from lightning_finetune.export.failures import (
    NOTHING_WRITTEN,
    RouteError,
    export_error,
    first_changed_read,
    line_of,
    quoted,
    summarize,
)
from lightning_finetune.export.isolation import Signals
from lightning_finetune.export.model.calls import Arguments, FileSignature, Inputs, forward_line, in_forward_order
from lightning_finetune.export.model.copying import ModelCopies
from lightning_finetune.export.model.reference import Probe, Reference
from lightning_finetune.export.probes.axes import Allowed, Axis, allowed_dimensions
from lightning_finetune.export.probes.probe_set import NO_BOUND, Probes
from lightning_finetune.export.probes.sizes import BUDGET
from lightning_finetune.export.routes import to_onnx, to_pt2, to_torchscript
from lightning_finetune.export.routes.workbench import NotApplicableError, Route, Workbench, without_trace_aware
from lightning_finetune.export.tracing.dependence import SIZES, VALUES
from lightning_finetune.export.tracing.reads import Read
from lightning_finetune.export.verify import evidence
from lightning_finetune.export.verify.comparison import Comparison
from lightning_finetune.export.verify.determinism import require_steady
from lightning_finetune.own_files import STAGING_PREFIX, atomic_path, stamp

ROUTES = {".pt": to_torchscript.ROUTES, ".onnx": to_onnx.ROUTES, ".pt2": to_pt2.PT2_ROUTES}
Failures = dict[str, RouteError]
_TRIAL_SHARE = 0.05
_FILL_IN_FIRST = (
    "The model looks for NaN or infinity, and some operator before that treats them otherwise in the file. "
    "Fill them in at the start of forward."
)
_SMALLEST_IMAGE = 16
_SHORTEST_WITH_A_FLOOR = 20


class Written(NamedTuple):
    route: str
    difference: float


@contextmanager
def _discarded_path(path: Path) -> Iterator[Path]:
    """A scratch path on the disk that the file will go to, which shows whether it can be written there."""
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=nearest) as folder:
        yield Path(folder, path.name)


class Search:
    def __init__(self, path: Path, comparison: Comparison, signals: Signals) -> None:
        self._path, self._comparison, self._signals = path, comparison, signals

    def run(self, bench: Workbench, only: str | None = None) -> Written | Failures:
        """Write the file by the first route that holds, or say how each one failed."""
        failures: Failures = {}
        for route in ROUTES[self._path.suffix]:
            try:
                if only in (None, route.name):
                    return self._follow(route, bench)
            except NotApplicableError:
                pass
            except RouteError as failure:
                # Its traceback holds the captured model.
                failure.__cause__ = failure.__context__ = None
                failures[route.name] = failure.with_traceback(None)
            except OSError as error:
                raise ExportError(f"{self._path} cannot be written: {error}") from error
            self._signals.check()
        return failures

    def _follow(self, route: Route, bench: Workbench) -> Written:
        captured_on, failures = [bench.probes.typical], list[RouteError]()
        while True:
            try:
                with (_discarded_path if bench.is_trial else atomic_path)(self._path) as scratch:
                    written = self._attempt(route, bench, captured_on, scratch)
                    self._signals.check()
                return written
            except RouteError as failure:
                if failure.is_rejection and bench.ease_guards(failure.probe):
                    continue
                failures.append(failure)
                if len(failures) == route.attempts or failure.probe is None or failure.probe in captured_on:
                    raise failures[0] from None
                captured_on.append(failure.probe)

    def _attempt(self, route: Route, bench: Workbench, captured_on: list[Probe], scratch: Path) -> Written:
        bench.start_file()
        try:
            baked = route.write(bench, captured_on[-1], scratch)
        except (RouteError, NotApplicableError, ExportError):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno is not None:
                raise
            raise RouteError(summarize(error), line=line_of(error)) from error
        evidence.require_no_values_in_python(baked)
        stamp(scratch)
        # What failed before is the likeliest to fail again, so it goes first.
        probes = list(dict.fromkeys([*captured_on, *bench.probes.all]))
        gap = self._comparison.verify(scratch, probes, bench)
        if any(read.depends_on == SIZES for read in without_trace_aware(baked)):
            bench.probes.sizes.stretch()
            if further := [probe for probe in bench.probes.all if probe not in probes]:
                gap = max(gap, self._comparison.verify(scratch, further, bench))
        evidence.require_tested(bench, baked)
        evidence.require_limits_met(bench, baked, captured_on[-1])
        if not bench.is_trial:  # Training will change the outputs.
            evidence.require_telling_outputs(bench, baked)
        return Written(route.name, gap)


class Request(NamedTuple):
    path: Path
    example: Arguments
    checks: Sequence[Arguments] = ()
    dynamic_axes: Mapping[str, Mapping[int, str | None]] | None = None


class FoundFile(NamedTuple):
    bench: Workbench
    written: Written
    pinned: Sequence[str] = ()
    """The sizes to which the file had to be held."""
    why_narrow: str = ""


def find_file(copies: ModelCopies, request: Request, search: Search, *, is_trial: bool = False) -> FoundFile:
    model = copies.untouched
    signature = FileSignature.of(model, request.example)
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
        bench = Workbench(reference, probes, is_trial=is_trial)
        _require_one_number_of_outputs(bench, request.path)
        found = search.run(bench)
        if isinstance(found, Written):
            return FoundFile(bench, found, pinned, why_narrow)
        read = _read_to_blame(bench, found)
        why_narrow = why_narrow or "\n".join([_best_reason(found), *(quoted(read) if read else [])])
        if written := _within_bounds(bench, search, found, read):
            return FoundFile(bench, written, pinned, why_narrow)
        if any(failure.probe is not None and failure.probe.has_missing_values for failure in found.values()):
            of_values = read if read is not None and read.depends_on == VALUES else None
            raise export_error(
                type(model).__name__, request.path, found, of_values, None if of_values else _FILL_IN_FIRST
            )
        axes = [] if request.dynamic_axes is not None else _axes_to_pin(bench, found, read)
        if not axes:
            is_of_values = read is not None and read.depends_on == VALUES
            hint = None if is_of_values or pinned else _hint(bench, found)
            raise export_error(type(model).__name__, request.path, found, read, hint)
        held = [dimension for axis in axes for dimension in axis.dimensions]
        allowed = {dimension: None for dimension in probes.allowed if dimension not in held}
        pinned += [f"{reference.example.size(each)} in {probes.name_of(each)}" for each in held]


def _given(reference: Reference, label: str, call: Arguments, allowed: Allowed | None) -> Probe:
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


def _inputs_of(reference: Reference, label: str, call: Arguments) -> Inputs:
    """The file's inputs in a call like the example, or in a tuple of them."""
    model, names = reference.copies.untouched, reference.signature.names
    own = FileSignature.of(model, call)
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


def _require_one_number_of_outputs(bench: Workbench, path: Path) -> None:
    typical, describe = bench.probes.typical, bench.signature.describe
    others = [probe for probe in bench.probes.all if len(probe.expected) != len(typical.expected)]
    if not others:
        return
    # A derived probe differs from the typical one in one respect.
    other = next((probe for probe in others if probe.derived), others[0])
    axes = [axis for axis in bench.probes.axes if axis.size_in(other) != axis.size_in(typical)]
    axes = [axis for axis in axes if not axis.is_batch] or axes
    model = bench.reference.copies.untouched
    line, followed = forward_line(model), bench.probes.describe(axes[0]) if axes else "values of its inputs"
    lines = [
        f"{type(model).__name__} cannot be exported to {path.name}: the number of its outputs follows "
        f"the {followed}, and a file has a fixed number.",
        f"  It returns {len(typical.expected)} tensors for {describe(typical.inputs)}, "
        f"and {len(other.expected)} for {describe(other.inputs)}.",
        *([line.quoted()] if line else []),
        "Join them into one tensor each, with torch.cat and a tensor that says which item a row belongs to.",
        *([_serve_one_size(bench, axes)] if axes else []),
    ]
    raise ExportError("\n".join([*lines, NOTHING_WRITTEN]))


def _best_reason(failures: Failures) -> str:
    on_probes = (failure for failure in failures.values() if failure.probe is not None)
    return str(next(on_probes, list(failures.values())[-1]))


def _hint(bench: Workbench, failures: Failures) -> str | None:
    typical, probes = bench.probes.typical, [each.probe for each in failures.values() if each.probe is not None]
    axes = [axis for axis in bench.probes.axes if any(axis.size_in(each) != axis.size_in(typical) for each in probes)]
    lengths = [axis for axis in axes if not axis.is_batch]
    return _serve_one_size(bench, lengths or axes) if axes else None


def _serve_one_size(bench: Workbench, axes: Sequence[Axis]) -> str:
    others: dict[str, list[int]] = {}
    for axis in bench.probes.axes:
        for position, dim in () if axis in axes else axis.dimensions:
            others.setdefault(bench.signature.names[position], []).append(dim)
    held = " and ".join(axis.name.replace("_", " ") for axis in axes)
    return f"If you will only serve the example's {held}, pass dynamic_axes={others}."


def _read_to_blame(bench: Workbench, failures: Failures) -> Read | None:
    """The read that a route has named, or else one that changes where the routes fail."""
    # Where one route names `top = x.item()`, another names the `if top > 9` that is the true cause.
    branches = [failure.read for failure in failures.values() if failure.read is not None and failure.read.is_branch]
    for failure in failures.values():
        if failure.read is not None:
            return next(iter(branches), failure.read)
        if failure.probe is not None and (read := _changed_on(bench, failure.probe)):
            return read
    if any(failure.probe is not None for failure in failures.values()):
        return None
    of_values = [read for read in bench.reads if read.depends_on == VALUES]
    lines = [failure.line for route, failure in failures.items() if not route.startswith("script")]
    at_the_error = [read for read in bench.reads if read.line in lines]
    return next(iter(at_the_error or without_trace_aware(of_values)), None)


def _changed_on(bench: Workbench, probe: Probe) -> Read | None:
    usual, there = bench.scout(bench.probes.typical), bench.scout(probe)
    own = first_changed_read(without_trace_aware(usual.reads), without_trace_aware(there.reads))
    return own or first_changed_read(usual.reads, there.reads) or first_changed_read(usual.pieces, there.pieces)


def _lengths_of(bench: Workbench) -> list[Axis]:
    return [axis for axis in bench.probes.axes if not axis.is_batch]


def _within_bounds(bench: Workbench, search: Search, failures: Failures, read: Read | None) -> Written | None:
    """The file of a route that fails only far from the user's sizes, as beyond a table of positions.

    The file rejects those sizes. Where the user's own code is the cause, it is better mended than cut off.
    """
    is_beyond_mending = bench.runs_installed_code if read is None else not read.line.is_editable
    for route, failure in failures.items():
        while _tighten_a_bound(bench, failure, is_beyond_mending=is_beyond_mending):
            found = search.run(bench, only=route)
            if isinstance(found, Written):
                return found
            failure = found[route]
        bench.probes.bounds.clear()
    return None


def _tighten_a_bound(bench: Workbench, failure: RouteError, *, is_beyond_mending: bool) -> bool:
    """Move a bound to the nearest size that was tried on this side of the failure."""
    for axis in _lengths_of(bench) if failure.probe is not None else ():
        size, given = axis.size_in(failure.probe), [axis.size_in(bench.probes.typical), *bench.probes.sizes_given(axis)]
        tried = [axis.size_in(probe) for probe in bench.probes.all]
        lowest, highest = bench.probes.bounds.get(axis, (0, NO_BOUND))
        is_long = min(given) >= _SHORTEST_WITH_A_FLOOR
        if 4 * size <= min(given) and (is_beyond_mending or (failure.is_rejection and is_long)):
            bench.probes.bounds[axis] = min(each for each in tried if each > size), highest
            return True
        if size > 2 * max(given) + 3 and is_beyond_mending:
            bench.probes.bounds[axis] = lowest, max(each for each in tried if each < size)
            return True
    return False


def _axes_to_pin(bench: Workbench, failures: Failures, read: Read | None) -> list[Axis]:
    """The axes to hold at the example's size next, if any.

    A model of images is of use at one size. One of sequences less so, and it is pinned only where the user has no line
    to mend. The batch is never pinned, nor an axis that the user's own inputs vary.
    """
    if read is not None and read.depends_on == VALUES:
        return []
    example = bench.reference.example
    free = [axis for axis in _lengths_of(bench) if len(set(bench.probes.sizes_given(axis))) == 1]
    probes = [failure.probe for failure in failures.values() if failure.probe is not None]
    at_fault = [axis for axis in free if any(_differs(bench, axis, probe) for probe in probes)]
    candidates = sorted(at_fault or free, key=lambda axis: -axis.size_in(example))
    for axis in candidates:
        if image := _image_of(bench, axis, free):
            return image
    if read is not None:
        return [] if read.line.is_editable else candidates[:1]
    # A file that fails only far from the example, as beyond a slice, is too nearly right to be cut down to one size.
    is_nearly_right = any(_is_far(bench, axis, probe) for axis in at_fault for probe in probes)
    return [] if is_nearly_right and not bench.runs_installed_code else candidates[:1]


def _differs(bench: Workbench, axis: Axis, probe: Probe) -> bool:
    return axis.size_in(probe) != axis.size_in(bench.probes.typical)


def _is_far(bench: Workbench, axis: Axis, probe: Probe) -> bool:
    size, usual = axis.size_in(probe), axis.size_in(bench.reference.example)
    return probe.derived and (size <= 2 or size > 2 * usual + 3)


def _image_of(bench: Workbench, axis: Axis, free: list[Axis]) -> list[Axis]:
    """The axes of the picture or volume of which this is one side."""
    example, position = bench.reference.example, axis.dimensions[0][0]
    sides = [each for each in free if any(at == position for at, _ in each.dimensions)]
    dims = [dim for each in sides for at, dim in each.dimensions if at == position]
    is_image = sum(example.size((position, dim)) >= _SMALLEST_IMAGE for dim in dims) >= 2
    return sides if is_image else []
