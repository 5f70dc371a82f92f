"""Whether agreeing on the probes proves anything about what a capture has baked in."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain

from torch import Tensor

from lightning_finetune.export.failures import RouteError
from lightning_finetune.export.model.reference import Probe
from lightning_finetune.export.routes.workbench import Workbench
from lightning_finetune.export.tracing.dependence import VALUES
from lightning_finetune.export.tracing.reads import Read, without_trace_aware

_FEWEST_TELLING_LABELS = 8


def _where(read: Read) -> str:
    return "the model" if read.line.is_ours else str(read.line)


def require_tested(bench: Workbench, baked: Sequence[Read]) -> None:
    """Refuse a file that keeps one side of a branch on values, unless some probe took the other side."""
    for read in chain(baked, _branches_left_out(bench, baked)):
        if read.depends_on == VALUES and read.is_branch and not _changes(bench, read, bench.probes.all):
            raise RouteError(
                f"{_where(read)} depends on the input's values, and gave the same on every input tried. If the result "
                "is right either way, show it with check_inputs",
                read=read,
            )


def require_no_values_in_python(baked: Sequence[Read]) -> None:
    """Refuse a file that holds values of the inputs. Python may branch on them where no one can watch."""
    for read in baked:
        if read.depends_on == VALUES and not read.is_branch:
            raise RouteError(f"{_where(read)} turns a value into a constant", read=read)


def require_limits_met(bench: Workbench, baked: Sequence[Read], captured_on: Probe) -> None:
    """Refuse a file that cannot reject the sizes beyond a limit, as in `if rows > 8 and length > 600_000`."""
    for limit, probe in bench.hidden_limits.items() if any(read.is_own_branch_on_sizes for read in baked) else ():
        if not bench.meets(captured_on, limit):
            raise RouteError(f"{limit.line} has a limit of {limit.number} behind a branch, too large to try", probe)


def require_telling_outputs(bench: Workbench, baked: Sequence[Read]) -> None:
    """Refuse a file that bakes in what changes from input to input, if the outputs could not have shown a fault."""
    probes = bench.probes.all
    suspects = [read for read in baked if not (read.is_trace_aware and read.is_branch)]
    for index in _outputs_that_matter(bench) if suspects else ():
        telling = _telling(probes, index)
        if 2 * len(telling) > len(probes):
            continue
        for read in {read.site: read for read in suspects}.values():
            if _changes(bench, read, probes) and not _changes(bench, read, telling):
                raise RouteError(
                    f"{_where(read)} differs between inputs, and output {index} was empty or constant on too many to "
                    "show whether that matters. Put inputs that give real results in check_inputs",
                    read=read,
                )


def idle_outputs(bench: Workbench) -> dict[int, str]:
    """The outputs that should follow the inputs, but were "empty" or "constant" on every probe."""
    idle = {}
    for index in _outputs_that_matter(bench):
        tensors = [probe.expected[index] for probe in bench.probes.all]
        patterns = {_pattern(tensor) for tensor in tensors if tensor.numel()}
        if len(patterns) < 2 and None not in patterns:
            idle[index] = "constant" if patterns else "empty"
    return idle


def _outputs_that_matter(bench: Workbench) -> list[int]:
    """All but those that the model returns beside its results, such as a weight or a loss of 0."""
    count, follows = len(bench.probes.typical.expected), bench.typical.outputs_follow_values
    if len(follows) != count or not any(follows) or any(read.depends_on == VALUES for read in bench.reads):
        return list(range(count))
    return [index for index in range(count) if follows[index]]


def _pattern(tensor: Tensor) -> Hashable:
    """The one value or row that a tensor repeats, or None."""
    if tensor.numel() == 0:
        return ()
    values = tensor.flatten()
    if (values == values[0]).all():
        return (values[0].item(),)
    for rows in (tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None], tensor.reshape(len(tensor), -1)):
        if (rows == rows[0]).all():
            return hash(tuple(rows[0, :1000].tolist()))
    return None


def _telling(probes: Sequence[Probe], index: int) -> list[Probe]:
    """The probes on which an output would show a fault: not empty, not the usual constant, and no handful of labels."""
    patterns = {probe: _pattern(probe.expected[index]) for probe in probes}
    counts = Counter(patterns.values())

    def tells(probe: Probe) -> bool:
        tensor, pattern = probe.expected[index], patterns[probe]
        if tensor.numel() == 0 or (pattern is not None and counts[pattern] > len(probes) // 4):
            return False
        if tensor.is_floating_point() or tensor.is_complex() or not probe.derived:
            return True
        return int((tensor != tensor.flatten().mode().values).sum()) >= _FEWEST_TELLING_LABELS

    return list(filter(tells, probes))


def _changes(bench: Workbench, read: Read, probes: Sequence[Probe]) -> bool:
    """Whether a read gives other values on some probe than on another."""
    for keep_numbers in (False, True):  # A branch on `x.item()` shows only where numbers stay tensors.
        seen = set()
        for probe in probes:
            reads = bench.scout(probe, keep_numbers=keep_numbers).reads
            if values := frozenset(other.value for other in reads if other.site == read.site):
                seen.add(values)
            if len(seen) > 1:
                return True
        if seen:
            return False
    return False


def _branches_left_out(bench: Workbench, baked: Sequence[Read]) -> Iterator[Read]:
    """The branches that some probe meets on the side of a baked branch that the file does not hold."""
    # A float is no branch, as in sqrt(x.size(-1)).
    if all(read.conversion == "__float__" for read in without_trace_aware(baked)):
        return
    compiled = {read.place for read in bench.reads} - {read.place for read in baked}
    for probe in filter(bench.may_read_values, bench.probes.all):
        reads = bench.scout(probe, keep_numbers=True).reads
        yield from (read for read in reads if read.is_branch and read.place not in compiled)
