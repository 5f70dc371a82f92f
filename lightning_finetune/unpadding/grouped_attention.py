"""The products of attention on a CPU, forward and backward, for autograd and for torch.compile alike."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_finetune.unpadding.dropped_elements import draw_dropped, generator_of, keep_scale
from lightning_finetune.unpadding.row_groups import Group, RowGroups, group_rows


@dataclass(frozen=True)
class GroupedAttention:
    """One call's settings. Its methods take tensors in grouped order. They work in place, so autocast has no say."""

    rows: RowGroups
    scale: float
    dropout: float

    @classmethod
    def of(cls, query: Tensor, real: Tensor, scale: float, dropout: float, reach: int | None) -> "GroupedAttention":
        return cls(group_rows(real, query.size(0), query.size(1), reach), scale, dropout)

    def draw_dropped(self, seed: Tensor | None) -> list[Tensor]:
        """For each group, the indices of its dropped scores."""
        if seed is None:
            return [torch.empty(0, dtype=torch.int64, device="cpu")] * len(self.rows.groups)
        generator = generator_of(seed)
        return [draw_dropped(self.rows.scores_in(group), self.dropout, generator) for group in self.rows.groups]

    def forward(self, inputs: Sequence[Tensor], dropped: Sequence[Tensor]) -> Tensor:
        attended, memory = torch.empty_like(inputs[2]), self._memory(inputs[0])
        parts = self.rows.split(*inputs, attended)
        for (group, (queries, keys, values, output)), indices in zip(parts, dropped, strict=True):
            weights = _zeroed(self._weights(group, queries, keys, memory), indices)
            output.baddbmm_(weights, values, beta=0, alpha=keep_scale(self.dropout))
        return attended

    def backward(self, gradient: Tensor, inputs: Sequence[Tensor], dropped: Sequence[Tensor]) -> list[Tensor]:
        """`gradient` is in packed order."""
        gradients = [torch.empty_like(tensor) for tensor in inputs]
        memory, more_memory, kept = self._memory(inputs[0]), self._memory(inputs[0]), keep_scale(self.dropout)
        parts = self.rows.split(self.rows.gather(gradient, zero_padding=True), *inputs, *gradients)
        for (group, tensors), indices in zip(parts, dropped, strict=True):
            of_output, queries, keys, values, of_queries, of_keys, of_values = tensors
            weights = self._weights(group, queries, keys, memory)
            of_weights = more_memory[: weights.numel()].view_as(weights)
            of_weights.baddbmm_(of_output, values.mT, beta=0, alpha=kept)
            of_scores = _softmax_backward_in_place(_zeroed(of_weights, indices), weights)
            of_queries.baddbmm_(of_scores, keys, beta=0, alpha=self.scale)
            of_keys.baddbmm_(of_scores.mT, queries, beta=0, alpha=self.scale)
            of_values.baddbmm_(_zeroed(weights, indices).mT, of_output, beta=0, alpha=kept)
        return gradients

    def _memory(self, like: Tensor) -> Tensor:
        """All groups share it. Tensors of their own, each of another size, would leave gaps in the heap."""
        return like.new_empty(max(map(self.rows.scores_in, self.rows.groups)))

    def _weights(self, group: Group, queries: Tensor, keys: Tensor, memory: Tensor) -> Tensor:
        scores = memory[: self.rows.scores_in(group)].view(-1, group.length, group.length)
        scores.baddbmm_(queries, keys.mT, beta=0, alpha=self.scale)
        by_row = scores.unflatten(0, (group.rows, -1))
        if group.bias is not None:
            by_row[..., -group.bias.size(-1) :].add_(group.bias)
        torch.softmax(scores, -1, out=scores)
        if group.blind_rows is not None:
            by_row[:, :, 0].index_fill_(0, group.blind_rows, 0)  # as from torch's own attention
        return scores


def _zeroed(scores: Tensor, indices: Tensor) -> Tensor:
    scores.view(-1).index_fill_(0, indices, 0)
    return scores


def _softmax_backward_in_place(gradient: Tensor, weights: Tensor) -> Tensor:
    """The operator that autograd itself calls. Public ones would take three passes over the scores."""
    return torch.ops.aten._softmax_backward_data.out(gradient, weights, -1, weights.dtype, grad_input=gradient)
