"""What a route and a format are, and what the routes of one export share."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_finetune.export.model.calls import Inputs, forward_line, with_signature
from lightning_finetune.export.model.reference import Probe, Reference
from lightning_finetune.export.probes.probe_set import Probes
from lightning_finetune.export.probes.sizes import FARTHEST_STRETCH
from lightning_finetune.export.tracing import patches
from lightning_finetune.export.tracing.capture import trace_patched
from lightning_finetune.export.tracing.dependence import SIZES, VALUES
from lightning_finetune.export.tracing.reads import Limit, Read, ReadRecorder, Scouting, values_by_site
from lightning_finetune.introspect.signatures import is_scripted
from lightning_finetune.torchscript import access

_OF_ONE_NUMBER = {"__bool__", "is_nonzero", "item", "__len__", "__int__", "__index__", "__float__"}
_PACKAGES_WITH_OPERATORS = ("torchvision", "torchaudio")


class NotApplicableError(Exception):
    """A route has nothing to add for this model."""


class Route(NamedTuple):
    """One way to write a file. `write` captures the model on a probe, and returns the reads that became constants."""

    name: str
    write: Callable[["Workbench", Probe, Path], Sequence[Read]]
    attempts: int = 1
    """Each attempt after the first captures the model on the probe that the last file got wrong."""


class FileFormat(NamedTuple):
    """A kind of file. `runtime.py` loads each, and `search.py` lists them."""

    name: str
    routes: Sequence[Route]
    """In the order in which they are tried."""
    advice: str = "Use other tensor operations, or export to .pt, which holds all of them, branches and loops."
    """For when every route fails, and no read is to blame."""
    require_packages: Callable[[], None] = lambda: None
    is_optimized_in_use: bool = False
    """Whether the runtime swaps in other code after some calls, which has to be right too."""


class Workbench:
    """The model's signature, the probes with their right answers, and what the model reads from its tensors."""

    def __init__(self, reference: Reference, probes: Probes, file_format: FileFormat) -> None:
        self.reference, self.probes, self.format = reference, probes, file_format
        self.signature, self.copies = reference.signature, reference.copies
        self.holds_torchscript = any(map(is_scripted, reference.copies.untouched.modules()))
        self._modules_with_aliases = patches.modules_with_aliases()
        self.obstacle_to_torch_export = ""
        self.guards = SizeGuards(probes)
        self.start_file()
        self._scoutings: dict[tuple[Probe, bool], Scouting] = {}
        self._reads_values: dict[Probe, bool] = {}
        self.typical = self.scout(probes.typical)
        self.reads = self.typical.reads
        probes.cross(self.typical.limits)
        self.hidden_limits: dict[Limit, Probe] = {}
        """Those too large to try that lie behind another branch, each with a probe that gets there."""
        for probe in list(probes.sizes.at_limits) if any(read.is_own_branch_on_sizes for read in self.reads) else ():
            behind = [limit for limit in self.scout(probe).limits if not self.meets(probes.typical, limit)]
            probes.cross(behind)
            self.hidden_limits |= dict.fromkeys(probes.untried.intersection(behind), probe)
        if any(read.depends_on == VALUES for read in self.reads):
            probes.add_rare_values()

    def start_file(self) -> None:
        self.needed_packages: list[str] = []
        """Those whose operators the file holds."""
        self.untried_assumptions: dict[str, Limit | None] = {}
        """What torch.export has assumed and the file checks, each with its limit if that was too large to try."""
        self.guards.start()

    def ease_guards(self, rejected: Probe) -> bool:
        """Whether a guard of the last file has rejected this probe. The next file will take it."""
        scoutings = (self.scout(rejected, keep_numbers=keep_numbers) for keep_numbers in (False, True))
        return bool(self.guards.guarded) and any(self.guards.ease(scouting.reads) for scouting in scoutings)

    @property
    def runs_installed_code(self) -> bool:
        """Whether a part of the model comes from a package other than torch, which the user cannot mend."""
        lines = map(forward_line, self.copies.untouched.modules())
        return any(line is not None and not line.is_editable for line in lines)

    def note_operators(self, graph: Callable[[], Any]) -> None:
        """Find the packages whose compiled operators a graph calls. `graph` is called only if any is loaded."""
        loaded = [package for package in _PACKAGES_WITH_OPERATORS if package in sys.modules]
        text = str(graph()) if loaded else ""
        self.needed_packages = [each for each in loaded if f"= {each}::" in text or f"torch.ops.{each}." in text]

    def trace(self, entry: nn.Module, inputs: Inputs, recorder: ReadRecorder, *, keep_numbers: bool = False) -> Any:
        """`entry` calls `recorder.model`. With `keep_numbers`, `len`, `int`, `item` and their kin give tensors."""
        with (
            patches.builtins_following_tensors(self.namespaces() if keep_numbers else []),
            patches.autograd_functions_inlined(recorder.model, self._modules_with_aliases),
            entry.register_forward_hook(lambda _, __, output: self.guards.gated(output)),
        ):
            return trace_patched(entry, inputs, recorder, keep_numbers=keep_numbers)

    def namespaces(self) -> list[dict[str, Any]]:
        """The modules whose code turns tensors into numbers."""
        return [read.namespace for read in self.reads if not (read.is_trace_aware and read.is_branch)]

    def scout(self, probe: Probe, *, keep_numbers: bool = False) -> Scouting:
        """Trace the model only to see what it reads from its tensors, as far as the trace gets."""
        if (probe, keep_numbers) not in self._scoutings:
            model = self.copies.fresh()
            recorder = ReadRecorder(model)
            with suppress(Exception):
                self.trace(with_signature(model, self.signature), probe.inputs, recorder, keep_numbers=keep_numbers)
            self._scoutings[probe, keep_numbers] = replace(recorder.seen, reads=recorder.reads())
        return self._scoutings[probe, keep_numbers]

    def meets(self, probe: Probe, limit: Limit) -> bool:
        """Whether the model's code comes to a limit on this probe."""
        return any((each.line, each.number) == (limit.line, limit.number) for each in self.scout(probe).limits)

    def may_read_values(self, probe: Probe) -> bool:
        """False if a plain call, which is much quicker than a trace, turns no tensor into Python nor selects any."""
        if probe not in self._reads_values:
            model = self.copies.fresh()
            with suppress(Exception), ReadRecorder(model) as recorder:
                self.reference.call(model, probe.inputs)
            reads_values = any(read.depends_on == VALUES and not read.is_trace_aware for read in recorder.reads())
            self._reads_values[probe] = reads_values or recorder.seen.selects
        return self._reads_values[probe]


def _require_tried_sizes(holds: Tensor) -> Tensor:
    if not bool(holds):
        raise ValueError(
            "This file does not take inputs of these sizes: the model may take another course at them, which its "
            "export did not try. Export it again, with such an input in check_inputs."
        )
    return holds


class SizeGuards:
    """Guards each read of a size. Where that rejects a probe, the guard is eased, and the probe judges the file.

    So a trace rejects the sizes at which the model's Python could take a course that no probe has taken. The condition
    itself goes into the trace, so it holds for any size that the model derives, and for several at once.
    """

    def __init__(self, probes: Probes) -> None:
        self._probes, self._require = probes, access.script(_require_tried_sizes)
        self._tried: dict[tuple[Hashable, int], set[Any]] = defaultdict(set)
        """The values that probes have given to the first, second or later read at a site."""
        self.start()

    def start(self, *, can_raise: bool = True) -> None:
        """Before each file. An ONNX file cannot raise an error, and needs `gated`."""
        self._reads: dict[Hashable, list[Read]] = defaultdict(list)
        self._can_raise, self._violations = can_raise, list[Tensor]()

    def guard(self, read: Read, tensor: Tensor) -> None:
        """Called while a trace runs, with the tensor that is being read."""
        if read.depends_on != SIZES or read.conversion not in _OF_ONE_NUMBER:
            return
        # Each guard that a probe trips costs a new file, and transformers has many shortcuts for small sizes.
        if read.is_harmless or (read.is_trace_aware and not self._probes.untried):
            return
        self._reads[read.site].append(read)
        if (allowed := self._allowed(read, len(self._reads[read.site]) - 1)) is None:
            return
        number: Any = tensor.size(0) if read.conversion == "__len__" else tensor.reshape(())
        holds = (number.bool() if allowed else ~number.bool()) if read.is_branch else number <= allowed
        if self._can_raise:
            self._require(holds)
        else:
            self._violations.append((~holds).long())

    def gated(self, output: Any) -> Any:
        """The output, taken from a list of one at an index that a violated guard puts out of range."""
        violations, self._violations = self._violations, []
        if not violations:
            return output
        first, *others = output if isinstance(output, tuple) else [output]
        first = first.unsqueeze(0).index_select(0, torch.stack(violations).sum(0, keepdim=True))[0]
        return (first, *others) if others else first

    @property
    def guarded(self) -> list[Read]:
        """The reads that the last file holds a guard for."""
        return [read for read, allowed in self._standing() if allowed is not None]

    @property
    def limits(self) -> list[Limit]:
        """Those of the last file's guards that were too large to try."""
        lines = {read.line for read in self.guarded}
        return [limit for limit in self._probes.untried if limit.line in lines]

    def ease(self, reads_of_probe: Iterable[Read]) -> bool:
        """Let the next file take a probe. False if no guard was in its way."""
        before, values = self._standing(), values_by_site(reads_of_probe)
        for site, reads in self._reads.items():
            for at in range(len(reads)):
                self._tried[site, at].update([values[site][at]] if len(values[site]) == len(reads) else values[site])
        return self._standing() != before

    def _standing(self) -> list[tuple[Read, Any]]:
        return [(read, self._allowed(read, at)) for reads in self._reads.values() for at, read in enumerate(reads)]

    def _allowed(self, read: Read, at: int) -> Any:
        """The one side of a branch, or the highest value of a number, that the file may take. None for any."""
        tried: set[Any] = {read.value, *self._tried[read.site, at]}
        if read.is_branch:
            return read.value if len(tried) == 1 else None
        # Python goes on with a number unseen, so any large number in reach of its code may be a limit.
        untried = {limit.number for limit in self._probes.untried}
        ahead = [each for each in read.numbers if each >= max(tried) and (each in untried or each > FARTHEST_STRETCH)]
        return max(math.ceil(min(ahead)) - 1, *tried) if ahead else None
