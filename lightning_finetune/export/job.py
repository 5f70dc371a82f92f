"""What the routes of one export share."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from torch import nn

from lightning_finetune.export.copying import copy_model
from lightning_finetune.export.diagnosis import RouteError
from lightning_finetune.export.probes import Probes
from lightning_finetune.export.reference import Probe, Reference
from lightning_finetune.export.signature import Inputs, Signature, with_signature
from lightning_finetune.torchscript.capture import is_compiled, trace_mended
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
        scout = self.scout(self.probes.typical)
        self.users_reads = scout.suspects()
        self.packs = scout.packs
        self.holds_torchscript = any(map(is_compiled, model.modules()))
        self.probes.cross(scout.limits)

    def fresh_model(self) -> nn.Module:
        """A copy whose caches no earlier attempt has filled."""
        return copy_model(self._model)

    def scout(self, probe: Probe) -> ReadRecorder:
        """Trace the model only to see what it reads from its tensors, as far as the trace gets."""
        model = self.fresh_model()
        recorder = ReadRecorder(model)
        with suppress(Exception):
            trace_mended(with_signature(model, self.signature), probe.inputs, recorder)
        return recorder

    @cached_property
    def _changing_sites(self) -> set[tuple[str, int, str]]:
        """The reads that give another value on some probe than on another."""
        seen: dict[tuple[str, int, str], list[frozenset[object]]] = {}
        for probe in self.probes.all:
            with ReadRecorder(self._model) as recorder, suppress(Exception):
                self.reference.output(probe.inputs)
            for site in {read.site for read in recorder.reads}:
                seen.setdefault(site, []).append(frozenset(r.value for r in recorder.reads if r.site == site))
        return {site for site, values in seen.items() if len(set(values)) > 1}

    def require_tested(self, constants: Sequence[Read]) -> None:
        """Refuse a trace that has fixed a value of the inputs that no probe changed: agreeing proves nothing there."""
        for read in constants:
            if read.depends_on == VALUES and read.site not in self._changing_sites:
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
