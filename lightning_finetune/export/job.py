"""What the routes of one export share."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from lightning_finetune.export.probes import Probes
from lightning_finetune.export.reference import Probe, Reference
from lightning_finetune.export.signature import forward_line, with_signature
from lightning_finetune.export.size_guards import SizeGuards
from lightning_finetune.torchscript.capture import is_compiled, trace_patched
from lightning_finetune.torchscript.dependence import SIZES, VALUES
from lightning_finetune.torchscript.python_reads import Limit, Read, ReadRecorder
from lightning_finetune.torchscript.trace_patches import builtins_following_tensors, modules_with_aliases

_PACKAGES_WITH_OPERATORS = ("torchvision", "torchaudio")


class NotApplicableError(Exception):
    """A route has nothing to add for this model."""


class Scouting(NamedTuple):
    """What a trace has shown of the model's Python."""

    reads: list[Read]
    pieces: list[Read]
    limits: set[Limit]


def without_trace_aware(reads: Iterable[Read]) -> list[Read]:
    return [read for read in reads if not read.is_trace_aware]


def is_own_branch_on_sizes(read: Read) -> bool:
    return read.is_branch and read.depends_on == SIZES and read.line.is_editable


class Job:
    """The model's signature, the probes with their right answers, and what the model reads from its tensors."""

    def __init__(self, reference: Reference, probes: Probes, *, is_trial: bool = False) -> None:
        self.reference, self.probes, self.is_trial = reference, probes, is_trial
        self.signature = reference.signature
        self.holds_torchscript = any(map(is_compiled, reference.copies.untouched.modules()))
        self.modules_with_aliases = modules_with_aliases()
        self.obstacle_to_graphs = ""
        self.guards = SizeGuards(probes)
        self.start_file()
        self.reads: list[Read] = []
        recorder = self._record(probes.typical, keep_numbers=False)
        self.reads, self.packs = recorder.reads(), recorder.packs
        self.outputs_follow_values = recorder.outputs_follow_values
        self._scoutings = {(probes.typical, False): Scouting(self.reads, recorder.pieces, recorder.limits)}
        self._reads_values: dict[Probe, bool] = {}
        probes.cross(recorder.limits)
        self.hidden_limits: dict[Limit, Probe] = {}
        """Those too large to try that lie behind another branch, each with a probe that gets there."""
        for probe in list(probes.sizes.at_limits) if any(map(is_own_branch_on_sizes, self.reads)) else ():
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

    def recorder(self, model: nn.Module) -> ReadRecorder:
        """For a trace that is to become a file."""
        return ReadRecorder(model, self.guards.guard)

    @property
    def runs_installed_code(self) -> bool:
        """Whether a part of the model comes from a package other than torch, which the user cannot mend."""
        lines = map(forward_line, self.reference.copies.untouched.modules())
        return any(line is not None and not line.is_editable for line in lines)

    def note_operators(self, graph: Callable[[], Any]) -> None:
        """Find the packages whose compiled operators a graph calls. `graph` is called only if any is loaded."""
        loaded = [package for package in _PACKAGES_WITH_OPERATORS if package in sys.modules]
        text = str(graph()) if loaded else ""
        self.needed_packages = [each for each in loaded if f"= {each}::" in text or f"torch.ops.{each}." in text]

    def fresh_model(self) -> nn.Module:
        """A copy whose caches no earlier attempt has filled."""
        return self.reference.copies.fresh()

    def trace(self, model: nn.Module, probe: Probe, recorder: ReadRecorder, *, keep_numbers: bool) -> Any:
        """Trace a copy. With `keep_numbers`, `len`, `int`, `float`, `min`, `max` and `item` give tensors."""
        entry = with_signature(model, self.signature)
        with (
            builtins_following_tensors(self.namespaces() if keep_numbers else []),
            entry.register_forward_hook(lambda _, __, output: self.guards.gated(output)),
        ):
            return trace_patched(entry, probe.inputs, recorder, self.modules_with_aliases, keep_numbers=keep_numbers)

    def namespaces(self) -> list[dict[str, Any]]:
        """The modules whose code turns tensors into numbers."""
        reads = [read for read in self.reads if not (read.is_trace_aware and read.is_branch)]
        return list({id(read.namespace): read.namespace for read in reads}.values())

    def scout(self, probe: Probe, *, keep_numbers: bool = False) -> Scouting:
        """Trace the model only to see what it reads from its tensors, as far as the trace gets."""
        if (probe, keep_numbers) not in self._scoutings:
            recorder = self._record(probe, keep_numbers=keep_numbers)
            self._scoutings[probe, keep_numbers] = Scouting(recorder.reads(), recorder.pieces, recorder.limits)
        return self._scoutings[probe, keep_numbers]

    def meets(self, probe: Probe, limit: Limit) -> bool:
        """Whether the model's code comes to a limit on this probe."""
        return any((each.line, each.number) == (limit.line, limit.number) for each in self.scout(probe).limits)

    def may_read_values(self, probe: Probe) -> bool:
        """False if a plain call, which is much quicker than a trace, turns no tensor into Python nor selects any."""
        if probe not in self._reads_values:
            model = self.fresh_model()
            with suppress(Exception), ReadRecorder(model) as recorder:
                self.reference.call(model, probe.inputs)
            reads = without_trace_aware(recorder.reads())
            self._reads_values[probe] = recorder.selects or any(read.depends_on == VALUES for read in reads)
        return self._reads_values[probe]

    def _record(self, probe: Probe, *, keep_numbers: bool) -> ReadRecorder:
        model = self.fresh_model()
        recorder = ReadRecorder(model)
        with suppress(Exception):
            self.trace(model, probe, recorder, keep_numbers=keep_numbers)
        return recorder


class Route(NamedTuple):
    """One way to write a file. `write` captures the model on a probe, and returns the reads that became constants."""

    name: str
    write: Callable[[Job, Probe, Path], Sequence[Read]]
    attempts: int = 1
    """Each attempt after the first captures the model on the probe that the last file got wrong."""
