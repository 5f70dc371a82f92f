"""Whether agreeing on the probes proves anything: the model must be steady, and what a capture bakes in tested."""

import inspect
import random
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_finetune.errors import ExportError
from lightning_finetune.export.failures import RouteError
from lightning_finetune.export.model.calls import Inputs
from lightning_finetune.export.model.reference import TOLERANCE, Probe, Reference, difference
from lightning_finetune.export.routes.workbench import Workbench
from lightning_finetune.export.tracing.dependence import VALUES
from lightning_finetune.export.tracing.reads import Read, running_lines, values_by_site, without_trace_aware
from lightning_finetune.introspect.nested import kept_parts, tensors_in
from lightning_finetune.introspect.sites import Line, line_to_show

_FEWEST_TELLING_LABELS = 8


def require_steady(reference: Reference, probe: Probe, other_values: Inputs) -> None:
    """Refuse a model whose answer to an input is not always the same, and find out why.

    One copy is called twice on the probe, then on other values of the same sizes, and on the probe again.
    """

    def gaps(model: nn.Module) -> list[tuple[float, str]]:
        answers = [reference.tensors(model, probe.inputs) for _ in range(2)]
        with suppress(Exception):
            reference.tensors(model, other_values)
            answers.append(reference.tensors(model, probe.inputs))
        return [difference(answer, probe.expected) for answer in answers]

    try:
        found = reference.copies.run(gaps)
    except Exception:
        found = [(0.0, ""), (float("inf"), "fails")]
    if not (words := next((words for gap, words in found if gap > TOLERANCE), None)):
        return
    is_random = found[0][0] > TOLERANCE
    cause, line, fix = _randomness(reference, probe) if is_random else _state(reference, probe)
    first = f"Called twice on the same input in eval mode, the model {words}. {cause}"
    raise ExportError("\n".join(filter(None, [first, line.quoted() if line else "", fix])))


class _DrawWatch(TorchFunctionMode):
    lines: list[Line] | None = None
    """Those that led to the first draw."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        if self.lines is None and not torch.equal(before, torch.get_rng_state()):
            self.lines = running_lines()
        return result


def _other_streams() -> str:
    return repr((random.getstate(), np.random.get_state()))


def _randomness(reference: Reference, probe: Probe) -> tuple[str, Line | None, str]:
    model, before = reference.copies.fresh(), _other_streams()
    with _DrawWatch() as watch:
        reference.call(model, probe.inputs)
    if watch.lines is None and before == _other_streams():
        return "It draws random numbers or keeps state outside its modules, and a file can do neither.", None, ""
    fix = "Draw them only while training: pass training=self.training to F.dropout, and return a sample's mean."
    return "It draws random numbers, so no file can be verified.", line_to_show(watch.lines or []), fix


def _is_same(before: Any, after: Any) -> bool:
    tensors = tensors_in(before), tensors_in(after)
    if tensors[0] or tensors[1]:
        return difference(tensors[0], tensors[1])[0] == 0
    return before == after if isinstance(before, int | float | str | list | None) else True


def _lines_that_write(module: nn.Module, name: str) -> Iterator[Line]:
    writing = re.compile(rf"self\.{name}\b(\[.*\]|\.data)?\s*([-+*/]?=(?!=)|,.*[^=]=(?!=)|\.(append|update|\w+_)\()")
    for kind in type(module).__mro__:
        for function in vars(kind).values():
            if inspect.isfunction(function) and not re.match("_*(init|reset)", function.__name__):
                with suppress(OSError):
                    source, first = inspect.getsourcelines(function)
                    file = inspect.unwrap(function).__code__.co_filename
                    yield from (Line(file, first + at) for at, text in enumerate(source) if writing.search(text))


def _state(reference: Reference, probe: Probe) -> tuple[str, Line | None, str]:
    model, untouched = reference.copies.fresh(), dict(reference.copies.untouched.named_modules())
    reference.call(model, probe.inputs)
    changed = [
        (f"{path}.{name}".lstrip("."), module, name)
        for path, module in model.named_modules()
        for name, value in kept_parts(module).items()
        if path in untouched and not _is_same(kept_parts(untouched[path]).get(name), value)
    ]
    where = f" in {', '.join(path for path, _, _ in changed[:3])}" if changed else ""
    line = line_to_show([line for _, module, name in changed for line in _lines_that_write(module, name)])
    fix = "Take the state as an argument of forward and return the new one, or update it only while training."
    return f"It keeps state between calls{where}, and a file keeps none.", line, fix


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
            if values := values_by_site(bench.scout(probe, keep_numbers=keep_numbers).reads)[read.site]:
                seen.add(frozenset(values))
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
