"""Makes a trace reject the sizes at which the model's Python could take a course that no probe has taken.

The condition itself goes into the trace, so it holds for any size that the model derives, and for several at once.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_finetune.export.probes import Probes
from lightning_finetune.export.sizes import FARTHEST_STRETCH
from lightning_finetune.torchscript import access
from lightning_finetune.torchscript.dependence import SIZES
from lightning_finetune.torchscript.python_reads import Limit, Read

_OF_ONE_NUMBER = {"__bool__", "is_nonzero", "item", "__len__", "__int__", "__index__", "__float__"}


def _require_tried_sizes(holds: Tensor) -> Tensor:
    if not bool(holds):
        raise ValueError(
            "This file does not take inputs of these sizes: the model may take another course at them, which its "
            "export did not try. Export it again, with such an input in check_inputs."
        )
    return holds


class SizeGuards:
    """Guards each read of a size. Where that rejects a probe, the guard is eased, and the probe judges the file."""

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
        if read.line.is_harmless() or (read.is_trace_aware and not self._probes.untried):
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
        if isinstance(output, tuple):
            return (_gate(output[0], violations), *output[1:])
        return _gate(output, violations)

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
        before, values = self._standing(), defaultdict(list)
        for read in reads_of_probe:
            values[read.site].append(read.value)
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


def _gate(tensor: Tensor, violations: Sequence[Tensor]) -> Tensor:
    return tensor.unsqueeze(0).index_select(0, torch.stack(list(violations)).sum(0, keepdim=True))[0]
