"""Finds a file that is proven to compute what the model does: at all sizes if a route gives one, else at fewer."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import nn

from lightning_finetune.errors import ExportError
from lightning_finetune.export.failures import Failures, RouteError, explained, failure_from, lines_at_fault, quoted
from lightning_finetune.export.model.calls import Arguments, forward_line
from lightning_finetune.export.model.copying import ModelCopies
from lightning_finetune.export.model.reference import Probe, Reference
from lightning_finetune.export.probes.probe_set import NO_BOUND, Probes, given_probe
from lightning_finetune.export.probes.sizes import BUDGET, Axis, allowed_dimensions
from lightning_finetune.export.routes import to_onnx, to_pt2, to_torchscript
from lightning_finetune.export.routes.workbench import NotApplicableError, Route, Workbench
from lightning_finetune.export.tracing.dependence import SIZES, VALUES
from lightning_finetune.export.tracing.reads import Read, values_by_site, without_trace_aware
from lightning_finetune.export.verify import evidence
from lightning_finetune.export.verify.comparison import Comparison
from lightning_finetune.own_files import STAGING_PREFIX, atomic_path, stamp

FORMAT_OF_SUFFIX = {".pt": to_torchscript.FORMAT, ".onnx": to_onnx.FORMAT, ".pt2": to_pt2.FORMAT}
_TRIAL_SHARE = 0.05
_FILL_IN_FIRST = (
    "The model looks for NaN or infinity, and some operator before that treats them otherwise in the file. "
    "Fill them in at the start of forward."
)
_SMALLEST_IMAGE = 16
_SHORTEST_WITH_A_FLOOR = 20


class Request(NamedTuple):
    path: Path
    checks: Sequence[Arguments]
    dynamic_axes: Mapping[str, Mapping[int, str | None]] | None


class KeptFile(NamedTuple):
    bench: Workbench
    route: str
    difference: float
    pinned: Sequence[str] = ()
    """The sizes to which it had to be held."""
    why_narrow: str = ""


@dataclass(frozen=True)
class Search:
    """The search of one export. A trial probes cheaply, and keeps no file."""

    request: Request
    comparison: Comparison
    check_signals: Callable[[], None]
    is_trial: bool = False

    def run(self, model: nn.Module, example: Arguments) -> KeptFile:
        """Try the routes at all sizes, then within bounds, and then all again with some axes pinned."""
        reference, dynamic_axes = Reference(ModelCopies(model), example), self.request.dynamic_axes
        allowed = None if dynamic_axes is None else allowed_dimensions(dynamic_axes, reference)
        checks = enumerate(self.request.checks)
        given = [given_probe(reference, f"check_inputs[{at}]", call, allowed) for at, call in checks]
        pinned: list[str] = []
        why_narrow = ""
        while True:
            probes = Probes(reference, given, allowed, BUDGET.times(_TRIAL_SHARE if self.is_trial else 1))
            evidence.require_steady(reference, probes.typical, probes.with_other_values())
            bench = Workbench(reference, probes, FORMAT_OF_SUFFIX[self.request.path.suffix])
            _require_one_number_of_outputs(bench, self.request.path)
            found = self._first_route(bench)
            if isinstance(found, KeptFile):
                return found._replace(pinned=pinned, why_narrow=why_narrow)
            read = _read_to_blame(bench, found)
            why_narrow = why_narrow or "\n".join([_best_reason(found), *(quoted(read) if read else [])])
            if written := self._within_bounds(bench, found, read):
                return written._replace(pinned=pinned, why_narrow=why_narrow)
            if read is not None and read.depends_on == VALUES:
                raise self._no_route(bench, found, read)
            if any(probe.has_missing_values for probe in _probes_of(found)):
                raise self._no_route(bench, found, None, _FILL_IN_FIRST)
            if dynamic_axes is not None or not (axes := _axes_to_pin(bench, found, read)):
                changed = [] if pinned else _lengths_first(probes.axes_changed_in(*_probes_of(found)))
                raise self._no_route(bench, found, read, *_serve_one_size(bench, changed))
            held = [dimension for axis in axes for dimension in axis.dimensions]
            allowed = {dimension: None for dimension in probes.allowed if dimension not in held}
            pinned += [f"{reference.example.size(each)} in {probes.name_of(each)}" for each in held]

    def _no_route(self, bench: Workbench, failures: Failures, read: Read | None, *hints: str) -> ExportError:
        lines = [*explained(failures, read, bench.format.advice), *hints]
        return _refusal(bench, self.request.path, "no route gives a file that computes what it does", lines)

    def _within_bounds(self, bench: Workbench, failures: Failures, read: Read | None) -> KeptFile | None:
        """The file of a route that fails only far from the user's sizes, as beyond a table of positions.

        The file rejects those sizes. Where the user's own code is the cause, it is better mended than cut off.
        """
        is_beyond_mending = bench.runs_installed_code if read is None else not read.line.is_editable
        for route, failure in failures.items():
            while _tighten_a_bound(bench, failure, is_beyond_mending=is_beyond_mending):
                found = self._first_route(bench, only=route)
                if isinstance(found, KeptFile):
                    return found
                failure = found[route]
            bench.probes.bounds.clear()
        return None

    def _first_route(self, bench: Workbench, only: str | None = None) -> KeptFile | Failures:
        """Write the file by the first route that holds, or say how each one failed."""
        failures: Failures = {}
        for route in bench.format.routes:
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
                raise ExportError(f"{self.request.path} cannot be written: {error}") from error
            self.check_signals()
        return failures

    def _follow(self, route: Route, bench: Workbench) -> KeptFile:
        captured_on, failures = [bench.probes.typical], list[RouteError]()
        while True:
            try:
                with (_discarded_path if self.is_trial else atomic_path)(self.request.path) as scratch:
                    written = self._attempt(route, bench, captured_on, scratch)
                    self.check_signals()
                return written
            except RouteError as failure:
                if failure.is_rejection and bench.ease_guards(failure.probe):
                    continue
                failures.append(failure)
                if len(failures) == route.attempts or failure.probe is None or failure.probe in captured_on:
                    raise failures[0] from None
                captured_on.append(failure.probe)

    def _attempt(self, route: Route, bench: Workbench, captured_on: list[Probe], scratch: Path) -> KeptFile:
        bench.start_file()
        try:
            baked = route.write(bench, captured_on[-1], scratch)
        except (RouteError, NotApplicableError, ExportError):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno is not None:
                raise
            raise failure_from(error) from error
        evidence.require_no_values_in_python(baked)
        stamp(scratch)
        # What failed before is the likeliest to fail again, so it goes first.
        probes = list(dict.fromkeys([*captured_on, *bench.probes.all]))
        gap = self.comparison.verify(scratch, probes, bench)
        if any(read.depends_on == SIZES for read in without_trace_aware(baked)):
            bench.probes.sizes.stretch()
            if further := [probe for probe in bench.probes.all if probe not in probes]:
                gap = max(gap, self.comparison.verify(scratch, further, bench))
        evidence.require_tested(bench, baked)
        evidence.require_limits_met(bench, baked, captured_on[-1])
        if not self.is_trial:  # Training will change the outputs.
            evidence.require_telling_outputs(bench, baked)
        return KeptFile(bench, route.name, gap)


@contextmanager
def _discarded_path(path: Path) -> Iterator[Path]:
    """A scratch path on the disk that the file will go to, which shows whether it can be written there."""
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=nearest) as folder:
        yield Path(folder, path.name)


def _refusal(bench: Workbench, path: Path, reason: str, lines: Sequence[str]) -> ExportError:
    first = f"{type(bench.copies.untouched).__name__} cannot be exported to {path.name}: {reason}."
    return ExportError("\n".join([first, *lines, "Nothing was written, and the model is unchanged."]))


def _require_one_number_of_outputs(bench: Workbench, path: Path) -> None:
    typical, describe = bench.probes.typical, bench.signature.describe
    others = [probe for probe in bench.probes.all if len(probe.expected) != len(typical.expected)]
    if not others:
        return
    # A derived probe differs from the typical one in one respect.
    other = next((probe for probe in others if probe.derived), others[0])
    axes = _lengths_first(bench.probes.axes_changed_in(other))
    followed = bench.probes.describe(axes[0]) if axes else "values of its inputs"
    line = forward_line(bench.copies.untouched)
    lines = [
        f"  It returns {len(typical.expected)} tensors for {describe(typical.inputs)}, "
        f"and {len(other.expected)} for {describe(other.inputs)}.",
        *([line.quoted()] if line else []),
        "Join them into one tensor each, with torch.cat and a tensor that says which item a row belongs to.",
        *_serve_one_size(bench, axes),
    ]
    reason = f"the number of its outputs follows the {followed}, and a file has a fixed number"
    raise _refusal(bench, path, reason, lines)


def _best_reason(failures: Failures) -> str:
    on_probes = (failure for failure in failures.values() if failure.probe is not None)
    return str(next(on_probes, list(failures.values())[-1]))


def _probes_of(failures: Failures) -> list[Probe]:
    return [failure.probe for failure in failures.values() if failure.probe is not None]


def _lengths(axes: Sequence[Axis]) -> list[Axis]:
    return [axis for axis in axes if not axis.is_batch]


def _lengths_first(axes: list[Axis]) -> list[Axis]:
    return _lengths(axes) or axes


def _serve_one_size(bench: Workbench, axes: Sequence[Axis]) -> list[str]:
    """The hint to hold these axes, if there are any."""
    others: dict[str, list[int]] = {}
    for axis in bench.probes.axes:
        for position, dim in () if axis in axes else axis.dimensions:
            others.setdefault(bench.signature.names[position], []).append(dim)
    held = " and ".join(axis.name.replace("_", " ") for axis in axes)
    return [f"If you will only serve the example's {held}, pass dynamic_axes={others}."] if axes else []


def _read_to_blame(bench: Workbench, failures: Failures) -> Read | None:
    """The read that a route has named, or else one that changes where the routes fail."""
    # Where one route names `top = x.item()`, another names the `if top > 9` that is the true cause.
    branches = [failure.read for failure in failures.values() if failure.read is not None and failure.read.is_branch]
    for failure in failures.values():
        if failure.read is not None:
            return next(iter(branches), failure.read)
        if failure.probe is not None and (read := _changed_on(bench, failure.probe)):
            return read
    if _probes_of(failures):
        return None
    of_values = [read for read in bench.reads if read.depends_on == VALUES]
    at_the_error = [read for read in bench.reads if read.line in lines_at_fault(failures)]
    return next(iter(at_the_error or without_trace_aware(of_values)), None)


def _changed_on(bench: Workbench, probe: Probe) -> Read | None:
    usual, there = bench.typical, bench.scout(probe)
    own = _first_changed(without_trace_aware(usual.reads), without_trace_aware(there.reads))
    return own or _first_changed(usual.reads, there.reads) or _first_changed(usual.pieces, there.pieces)


def _first_changed(traced: Sequence[Read], failed: Sequence[Read]) -> Read | None:
    """The first read that gives another value on the input that failed."""
    ours, theirs = values_by_site(traced), values_by_site(failed)
    # A line that the other input never reached is a consequence, or the trace ended before it.
    changed = [read for read in traced if ours[read.site][: len(theirs[read.site])] != theirs[read.site]]
    missed = [read for read in traced if not theirs[read.site]]
    return next(iter(changed or missed), None)


def _tighten_a_bound(bench: Workbench, failure: RouteError, *, is_beyond_mending: bool) -> bool:
    """Move a bound to the nearest size that was tried on this side of the failure."""
    for axis in _lengths(bench.probes.axes) if failure.probe is not None else ():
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
    example, probes = bench.reference.example, _probes_of(failures)
    free = [axis for axis in _lengths(bench.probes.axes) if len(set(bench.probes.sizes_given(axis))) == 1]
    at_fault = [axis for axis in free if axis in bench.probes.axes_changed_in(*probes)]
    candidates = sorted(at_fault or free, key=lambda axis: -axis.size_in(example))
    for axis in candidates:
        if image := _image_of(bench, axis, free):
            return image
    if read is not None:
        return [] if read.line.is_editable else candidates[:1]
    # A file that fails only far from the example, as beyond a slice, is too nearly right to be cut down to one size.
    is_nearly_right = any(_is_far(bench, axis, probe) for axis in at_fault for probe in probes)
    return [] if is_nearly_right and not bench.runs_installed_code else candidates[:1]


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
