"""What the routes of one export share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from lightning_finetune.export.copying import copy_model
from lightning_finetune.export.diagnosis import RouteError
from lightning_finetune.export.probes import Probes
from lightning_finetune.export.reference import Probe, Reference
from lightning_finetune.export.signature import Inputs, Signature, with_signature
from lightning_finetune.torchscript.capture import is_compiled, trace_mended
from lightning_finetune.torchscript.mends import builtins_following_tensors
from lightning_finetune.torchscript.reads import VALUES, Read, ReadRecorder


class NotApplicableError(Exception):
    """A route has nothing to add for this model."""


class Job:
    """A model that is never run itself, its signature, and the probes with their right answers."""

    def __init__(self, model: nn.Module, signature: Signature, example: Inputs, checks: Sequence[Inputs]) -> None:
        self._model = model
        self.signature = signature
        self.reference = Reference(model, signature, example)
        given = [self.reference.given(f"check_inputs[{index}]", inputs) for index, inputs in enumerate(checks)]
        self.probes = Probes(self.reference)
        self.reference.require_repeatable(self.probes.typical)
        self.probes.all += given
        self._reads: dict[Probe, list[Read]] = {}
        scout = self.scout(self.probes.typical)
        self.users_reads = scout.suspects()
        self.packs = scout.packs
        self.holds_torchscript = any(map(is_compiled, model.modules()))
        self.probes.cross(scout.limits)

    def fresh_model(self) -> nn.Module:
        """A copy whose caches no earlier attempt has filled."""
        return copy_model(self._model)

    def trace(self, model: nn.Module, probe: Probe, recorder: ReadRecorder, *, keep_numbers: bool) -> Any:
        """Trace a copy. With `keep_numbers`, `len`, `int`, `float`, `min`, `max` and `item` give tensors."""
        with builtins_following_tensors([read.namespace for read in self.users_reads] if keep_numbers else []):
            return trace_mended(
                with_signature(model, self.signature), probe.inputs, recorder, keep_numbers=keep_numbers
            )

    def scout(self, probe: Probe, *, keep_numbers: bool = False) -> ReadRecorder:
        """Trace the model only to see what it reads from its tensors, as far as the trace gets."""
        model = self.fresh_model()
        recorder = ReadRecorder(model)
        with suppress(Exception):
            self.trace(model, probe, recorder, keep_numbers=keep_numbers)
        return recorder

    def _reads_on(self, probe: Probe) -> list[Read]:
        if probe not in self._reads:
            self._reads[probe] = self.scout(probe, keep_numbers=True).suspects()
        return self._reads[probe]

    def _changes(self, read: Read) -> bool:
        """Whether a read gives other values on some probe than on another."""
        seen = set()
        for probe in self.probes.all:
            if values := frozenset(other.value for other in self._reads_on(probe) if other.site == read.site):
                seen.add(values)
            if len(seen) > 1:
                return True
        return False

    def _branches_left_out(self, constants: Sequence[Read]) -> Iterator[Read]:
        """The branches that some probe meets on the side of a fixed branch that the file does not hold."""
        if all(read.conversion == "__float__" for read in constants):  # No branch, as in sqrt(x.size(-1)).
            return
        compiled = {read.place for read in self.users_reads} - {read.place for read in constants}
        for probe in self.probes.all:
            yield from (r for r in self._reads_on(probe) if r.conversion == "__bool__" and r.place not in compiled)

    def require_tested(self, constants: Sequence[Read]) -> None:
        """Refuse a trace that has fixed a value of the inputs that no probe changed: agreeing proves nothing there."""
        for read in chain(constants, self._branches_left_out(constants)):
            if read.depends_on == VALUES and not self._changes(read):
                raise RouteError(
                    f"line {read.line} of {Path(read.file).name} depends on the input's values, and gave the same "
                    "on every input tried. If the result is right either way, show it with check_inputs",
                    read=read,
                )


class Route(NamedTuple):
    """One way to write a file. `write` captures the model on a probe, and returns the reads that became constants."""

    name: str
    write: Callable[[Job, Probe, Path], Sequence[Read]]
    attempts: int = 1
    """Each attempt after the first captures the model on the probe that the last file got wrong."""
