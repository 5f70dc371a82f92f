"""When no file is right at all sizes: what is to blame, and whether a file for fewer sizes would serve."""

from lightning_finetune.export.axes import Axis
from lightning_finetune.export.diagnosis import RouteError, first_changed_read
from lightning_finetune.export.job import Job, without_trace_aware
from lightning_finetune.export.probes import NO_BOUND
from lightning_finetune.export.reference import Probe
from lightning_finetune.export.search import Failures, Search, Written
from lightning_finetune.torchscript.dependence import VALUES
from lightning_finetune.torchscript.python_reads import Read

_SMALLEST_IMAGE = 16
_SHORTEST_WITH_A_FLOOR = 20


def read_to_blame(job: Job, failures: Failures) -> Read | None:
    """The read that a route has named, or else one that changes where the routes fail."""
    # Where one route names `top = x.item()`, another names the `if top > 9` that is the true cause.
    branches = [failure.read for failure in failures.values() if failure.read is not None and failure.read.is_branch]
    for failure in failures.values():
        if failure.read is not None:
            return next(iter(branches), failure.read)
        if failure.probe is not None and (read := _changed_on(job, failure.probe)):
            return read
    if any(failure.probe is not None for failure in failures.values()):
        return None
    of_values = [read for read in job.reads if read.depends_on == VALUES]
    lines = [failure.line for route, failure in failures.items() if not route.startswith("script")]
    at_the_error = [read for read in job.reads if read.line in lines]
    return next(iter(at_the_error or without_trace_aware(of_values)), None)


def _changed_on(job: Job, probe: Probe) -> Read | None:
    usual, there = job.scout(job.probes.typical), job.scout(probe)
    own = first_changed_read(without_trace_aware(usual.reads), without_trace_aware(there.reads))
    return own or first_changed_read(usual.reads, there.reads) or first_changed_read(usual.pieces, there.pieces)


def lengths_of(job: Job) -> list[Axis]:
    return [axis for axis in job.probes.axes if not axis.is_batch]


def within_bounds(job: Job, search: Search, failures: Failures, read: Read | None) -> Written | None:
    """The file of a route that fails only far from the user's sizes, as beyond a table of positions.

    The file rejects those sizes. Where the user's own code is the cause, it is better mended than cut off.
    """
    is_beyond_mending = job.runs_installed_code if read is None else not read.line.is_editable
    for route, failure in failures.items():
        while _tighten_a_bound(job, failure, is_beyond_mending=is_beyond_mending):
            found = search.run(job, only=route)
            if isinstance(found, Written):
                return found
            failure = found[route]
        job.probes.bounds.clear()
    return None


def _tighten_a_bound(job: Job, failure: RouteError, *, is_beyond_mending: bool) -> bool:
    """Move a bound to the nearest size that was tried on this side of the failure."""
    for axis in lengths_of(job) if failure.probe is not None else ():
        size, given = axis.size_in(failure.probe), [axis.size_in(job.probes.typical), *job.probes.sizes_given(axis)]
        tried = [axis.size_in(probe) for probe in job.probes.all]
        lowest, highest = job.probes.bounds.get(axis, (0, NO_BOUND))
        is_long = min(given) >= _SHORTEST_WITH_A_FLOOR
        if 4 * size <= min(given) and (is_beyond_mending or (failure.is_rejection and is_long)):
            job.probes.bounds[axis] = min(each for each in tried if each > size), highest
            return True
        if size > 2 * max(given) + 3 and is_beyond_mending:
            job.probes.bounds[axis] = lowest, max(each for each in tried if each < size)
            return True
    return False


def axes_to_pin(job: Job, failures: Failures, read: Read | None) -> list[Axis]:
    """The axes to hold at the example's size next, if any.

    A model of images is of use at one size. One of sequences less so, and it is pinned only where the user has no line
    to mend. The batch is never pinned, nor an axis that the user's own inputs vary.
    """
    if read is not None and read.depends_on == VALUES:
        return []
    example = job.reference.example
    free = [axis for axis in lengths_of(job) if len(set(job.probes.sizes_given(axis))) == 1]
    probes = [failure.probe for failure in failures.values() if failure.probe is not None]
    at_fault = [axis for axis in free if any(_differs(job, axis, probe) for probe in probes)]
    candidates = sorted(at_fault or free, key=lambda axis: -axis.size_in(example))
    for axis in candidates:
        if image := _image_of(job, axis, free):
            return image
    if read is not None:
        return [] if read.line.is_editable else candidates[:1]
    # A file that fails only far from the example, as beyond a slice, is too nearly right to be cut down to one size.
    is_nearly_right = any(_is_far(job, axis, probe) for axis in at_fault for probe in probes)
    return [] if is_nearly_right and not job.runs_installed_code else candidates[:1]


def _differs(job: Job, axis: Axis, probe: Probe) -> bool:
    return axis.size_in(probe) != axis.size_in(job.probes.typical)


def _is_far(job: Job, axis: Axis, probe: Probe) -> bool:
    size, usual = axis.size_in(probe), axis.size_in(job.reference.example)
    return probe.derived and (size <= 2 or size > 2 * usual + 3)


def _image_of(job: Job, axis: Axis, free: list[Axis]) -> list[Axis]:
    """The axes of the picture or volume of which this is one side."""
    example, position = job.reference.example, axis.dimensions[0][0]
    sides = [each for each in free if any(at == position for at, _ in each.dimensions)]
    dims = [dim for each in sides for at, dim in each.dimensions if at == position]
    is_image = sum(example.size((position, dim)) >= _SMALLEST_IMAGE for dim in dims) >= 2
    return sides if is_image else []
