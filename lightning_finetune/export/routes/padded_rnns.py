"""Packed sequences for `torch.export`, which cannot follow packing: the rows stay padded, beside their lengths."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import rnn

from lightning_finetune.export.tracing.patches import names_replaced, namespaces_of


class _Rows(NamedTuple):
    """Stands in for a PackedSequence. It has none of its fields, so code that reads them fails instead of erring."""

    steps: Tensor  # [time, batch, ...]
    lengths: Tensor

    def real(self) -> Tensor:
        real = torch.arange(self.steps.size(0))[:, None] < self.lengths
        return real[(..., *[None] * (self.steps.dim() - 2))]

    def reversed(self) -> "_Rows":
        """Each row backwards, with its padding still at the end."""
        time = torch.arange(self.steps.size(0))[:, None]
        index = torch.where(time < self.lengths, self.lengths - 1 - time, time)
        return _Rows(self.steps.gather(0, index[..., None].expand_as(self.steps)), self.lengths)

    def last(self) -> Tensor:
        return self.steps.gather(0, (self.lengths - 1)[None, :, None].expand_as(self.steps[:1]))


def _pack(input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> _Rows:
    return _Rows(input.transpose(0, 1) if batch_first else input, torch.as_tensor(lengths).long())


def _pad(
    sequence: _Rows, batch_first: bool = False, padding_value: float = 0.0, total_length: Any = None
) -> tuple[Tensor, Tensor]:
    length: Any = sequence.lengths.max().item() if total_length is None else total_length
    torch._check(length >= 1)
    # Cuts or extends with no branch on the length. What it repeats is padding.
    time = torch.arange(length).clamp(max=sequence.steps.size(0) - 1)
    rows = _Rows(sequence.steps.index_select(0, time), sequence.lengths)
    padded = rows.steps.masked_fill(~rows.real(), padding_value)
    return padded.transpose(0, 1) if batch_first else padded, sequence.lengths


def _last_cell(rows: _Rows, outputs: Tensor, hidden: Tensor, cell: Tensor, weights: list[Tensor]) -> Tensor:
    """An LSTM's cell at each row's end. The outputs give all gates, and the cell sums what they let in."""
    biases: list[Any] = weights[2:] or [None, None]
    before = torch.cat([hidden, outputs]).index_select(0, torch.arange(outputs.size(0)))
    gates = functional.linear(rows.steps, weights[0], biases[0]) + functional.linear(before, weights[1], biases[1])
    admit, forget, candidate, _ = gates.chunk(4, dim=-1)
    added = (admit.sigmoid() * candidate.tanh()).masked_fill(~rows.real(), 0)
    decay = -functional.softplus(-forget).masked_fill(~rows.real(), 0)
    from_here_on = decay.flip(0).cumsum(0).flip(0)
    return (added * (from_here_on - decay).exp()).sum(0, keepdim=True) + cell * from_here_on[:1].exp()


def _one_direction(layer: Any, rows: _Rows, start: list[Tensor], weights: list[Tensor]) -> tuple[_Rows, list[Tensor]]:
    settings = (weights, layer.bias, 1, 0.0, False, False, False)
    if isinstance(layer, nn.GRU):
        outputs = _Rows(torch.gru(rows.steps, start[0], *settings)[0], rows.lengths)
        return outputs, [outputs.last()]
    outputs = _Rows(torch.lstm(rows.steps, start, *settings)[0], rows.lengths)
    return outputs, [outputs.last(), _last_cell(rows, outputs.steps, start[0], start[1], weights)]


def _recurrent_forward(layer: Any, input: Any, hx: Any = None) -> Any:
    if not isinstance(input, _Rows):
        return type(layer).forward(layer, input, hx)
    is_lstm, directions = isinstance(layer, nn.LSTM), 2 if layer.bidirectional else 1
    starts = hx if is_lstm or hx is None else [hx]
    rows, ends = input, []
    for depth in range(layer.num_layers):
        sides = []
        for backwards in range(directions):
            index = depth * directions + backwards
            zeros = [rows.steps.new_zeros(1, rows.steps.size(1), layer.hidden_size) for _ in range(1 + is_lstm)]
            start = zeros if starts is None else [state[index : index + 1] for state in starts]
            outputs, end = _one_direction(
                layer, rows.reversed() if backwards else rows, start, layer.all_weights[index]
            )
            sides.append(outputs.reversed().steps if backwards else outputs.steps)
            ends.append(end)
        rows = _Rows(torch.cat(sides, dim=-1), rows.lengths)
    states = tuple(torch.cat(each) for each in zip(*ends, strict=True))
    return rows, states if is_lstm else states[0]


@contextmanager
def packing_replaced(model: nn.Module) -> Iterator[None]:
    """Make the model, which is changed for good, compute its packed LSTMs and GRUs on padded rows."""
    for module in model.modules():
        if type(module) in (nn.LSTM, nn.GRU):
            vars(module)["forward"] = partial(_recurrent_forward, module)
    stand_ins = {id(rnn.pack_padded_sequence): _pack, id(rnn.pad_packed_sequence): _pad}
    replacements = [
        (namespace, {name: stand_ins[id(value)] for name, value in namespace.items() if id(value) in stand_ins})
        for namespace in [vars(rnn), *namespaces_of(model)]
    ]
    with names_replaced(replacements):
        yield
