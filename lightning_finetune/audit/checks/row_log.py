"""Remembering which rows a loop has seen, without waiting for the device."""

import re
from collections import Counter
from functools import cache, reduce
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from lightning_finetune.audit.checks.check import are_plain
from lightning_finetune.introspect.nested import map_batch

_VALUES_PER_ROW = 4096  # of a longer row, as many are sampled
_MOST_BATCHES = 50_000
_MOST_ROWS = 2**20
_MOST_INPUTS = 4
_DERIVED = re.compile("mask|label|position_ids|token_type_ids")


class RowLog:
    """A number for each row, which stays on the device until `read`."""

    def __init__(self) -> None:
        self._read: list[list[int]] = []
        self._numbers: Tensor | None = None  # one block, since many small ones would fragment the memory
        self._unread: list[tuple[int, int | None]] = []  # the size and the step of each batch
        self._batches = self._rows = self._start = 0

    def __len__(self) -> int:
        return self._batches

    @property
    def is_full(self) -> bool:
        return self._batches >= _MOST_BATCHES or self._rows >= _MOST_ROWS

    def add(self, batch: Any, step: int | None = None) -> None:
        """A batch that goes through the model twice in one `step` counts once."""
        if self.is_full or not (inputs := inputs_in(batch)):
            return
        rows = reduce(lambda sums, more: 3 * sums + more, map(_fingerprints, inputs))
        start, end = self._rows, self._rows + len(rows)
        if self._numbers is None or end > len(self._numbers):
            with torch.inference_mode(False):
                room = torch.empty(2 * end, dtype=torch.int64, device=rows.device)
                self._numbers = room if self._numbers is None else torch.cat([self._numbers.to(room), room])
        self._numbers[start:end] = rows
        self._unread.append((len(rows), step))
        self._batches, self._rows = self._batches + 1, end

    def read(self) -> list[list[int]]:
        """The numbers of each batch."""
        if self._numbers is not None and self._unread:
            numbers, seen = iter(self._numbers[self._start : self._rows].tolist()), set()
            for size, step in self._unread:
                batch = list(islice(numbers, size))
                is_again = step is not None and (step, *batch) in seen
                seen.add((step, *batch))
                self._read.append([] if is_again else batch)
            self._unread, self._start = [], self._rows
        return self._read


def counts_of(batches: list[list[int]]) -> Counter[int]:
    return Counter(row for batch in batches for row in batch)


def chance_of_a_repeat(counts: Counter[int]) -> float:
    """The share of rows that come more or less often than passes over distinct rows explain."""
    ((passes, _),) = Counter(counts.values()).most_common(1)
    slack = passes > 1  # for a pass that has only begun, and for the rows that a loader drops
    return sum(count for count in counts.values() if abs(count - passes) > slack) / counts.total()


def has_second_pass(counts: Counter[int]) -> bool:
    """Whether most rows have come again."""
    return counts.total() > 1.75 * len(counts)


def tensors_by_path(batch: Any) -> dict[str, Tensor]:
    """The tensors of a batch that have an axis."""
    found: dict[str, Tensor] = {}
    map_batch(batch, found.setdefault)
    return {path: tensor for path, tensor in found.items() if are_plain(tensor) and tensor.dim()}


def inputs_in(batch: Any) -> list[Tensor]:
    """The tensors that make up its rows. Training and evaluation may differ in the others."""
    tensors = tensors_by_path(batch)
    if len({len(tensor) for tensor in tensors.values()}) != 1:
        return []  # a graph, for one, has no rows
    inputs = []
    for path, tensor in tensors.items():
        mask = tensors.get(path.replace("input_ids", "attention_mask"))
        if mask is not None and mask is not tensor and (mask.shape, mask.device) == (tensor.shape, tensor.device):
            inputs.append(tensor * mask.to(tensor))
        elif not _DERIVED.search(path):
            inputs.append(tensor)
    inputs.sort(key=Tensor.dim, reverse=True)
    return [tensor for tensor in inputs if tensor.device == inputs[0].device][:_MOST_INPUTS]


def _fingerprints(rows: Tensor) -> Tensor:
    """Zeros at the end add nothing, so a row is the same however far it is padded."""
    values = rows.detach().reshape(len(rows), -1)
    values = values[:, :: -(-values.shape[1] // _VALUES_PER_ROW)]
    if values.is_floating_point() or values.is_complex():
        values = values.real.float().contiguous().view(torch.int32)
    return (values.long() * _multipliers(values.device)[: values.shape[1]]).sum(1)


@cache
def _multipliers(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2**62, (_VALUES_PER_ROW,), generator=generator, device="cpu").to(device)
