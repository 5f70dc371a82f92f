"""The tokens that a step looks up, their padding, and the labels that belong to them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.nn import functional

from lightning_finetune.audit.checks.check import LossCheck, are_plain
from lightning_finetune.autograd.watching import Call

_LEAST_POSITIONS = 3
_LEAST_PADDING = 3
_REPEATS_BY_CHANCE = 2
LOOKUPS_TO_KEEP = 16  # a validation may run with gradients on
_LEAST_KINDS = 4  # fewer are flags, such as token types


@dataclass
class Tokens:
    """The ids of one lookup as `[rows, positions]`."""

    ids: Tensor
    is_time_first: bool
    declared_padding: int | None

    @cached_property
    def padding(self) -> Tensor | None:
        """True where one id fills up the rows, at their ends or at their starts."""
        if (at_ends := self._filling(self.ids)) is not None:
            return at_ends
        at_starts = self._filling(self.ids.flip(1))
        return None if at_starts is None else at_starts.flip(1)

    def in_rows(self, values: Tensor) -> Tensor | None:
        """Lay out values of which there is one for each token, but perhaps for the last ones, which a shift cuts."""
        rows, positions = self.ids.shape
        width, rest = divmod(values.numel(), rows)
        if rest or not max(_LEAST_POSITIONS, positions - 2) <= width <= positions:
            return None
        return values.reshape(width, rows).T if self.is_time_first else values.reshape(rows, width)

    def _filling(self, ids: Tensor) -> Tensor | None:
        repeated = ids[ids[:, -1] == ids[:, -2], -1].tolist()
        if not repeated:
            return None
        filler = max(repeated, key=repeated.count)
        is_filler = ids == filler
        lengths = (~is_filler).flip(1).cumsum(1)
        filling = (lengths == 0).flip(1)
        elsewhere = (is_filler & ~filling)[:, 1:]  # a decoder may start with the padding's id
        if filling.sum() < max(_LEAST_PADDING, 2 * int(elsewhere.sum())) or filling.all(1).any():
            return None
        if filler == self.declared_padding:
            return filling
        repeats = ids[:, 1:] == ids[:, :-1]
        stands_out = (repeats & filling[:, 1:]).sum() > (repeats & ~filling[:, 1:]).sum() + _REPEATS_BY_CHANCE
        varies = (filling != filling[0]).any()
        return filling if stands_out and varies and len(ids.unique()) >= _LEAST_KINDS else None


def tokens_of(call: Call) -> Iterator[Tokens]:
    """What an embedding looks up, read in both ways: nothing tells whether rows or positions come first."""
    ids = call.argument(0, "input")
    if call.function is functional.embedding and are_plain(ids) and ids.dim() == 2:
        for is_time_first, rows in enumerate((ids, ids.T)):
            if rows.shape[1] >= _LEAST_POSITIONS:
                yield Tokens(rows, bool(is_time_first), call.argument(2, "padding_idx"))


def padded_tokens_of(call: Call) -> list[Tokens]:
    """The reading that explains the most padding. If the rows are sorted by length, both do."""
    padded = [(int(tokens.padding.sum()), tokens) for tokens in tokens_of(call) if tokens.padding is not None]
    return [tokens for count, tokens in padded if all(count >= other for other, _ in padded)]


def class_labels(call: Call) -> Tensor | None:
    """The labels, if it is a loss over classes."""
    labels = call.argument(1, "target") if call.name in ("cross_entropy", "nll_loss") else None
    return labels if are_plain(labels) and not labels.is_floating_point() else None  # type: ignore[union-attr]


def ignored_label(call: Call) -> int:
    return int(call.kwargs.get("ignore_index", -100))


def shift_of(tokens: Tokens, labels: Tensor, counts: Tensor) -> int | None:
    """How many places ahead of its position each label that counts stands among the tokens."""
    ids = tokens.ids
    for shift in (1, 0, 2):
        width = min(labels.shape[1], ids.shape[1] - shift)
        agrees = (labels[:, :width] == ids[:, shift : shift + width])[counts[:, :width]]
        if agrees.numel() and agrees.all():
            return shift
    return None


class TokenLossCheck(LossCheck):
    """A check of a loss that has a label for each token."""

    _looked_up: tuple[Tokens, ...] = ()

    def judge(self, call: Call, loss: Tensor, tokens: Tokens, labels: Tensor, counts: Tensor) -> None:
        """`labels` are laid out like the tokens, and `counts` is true for those that the loss does not ignore."""
        raise NotImplementedError

    def labels_of(self, call: Call) -> Tensor | None:
        return class_labels(call)

    def after_call(self, call: Call, result: Any) -> None:
        self._looked_up = (*self._looked_up, *tokens_of(call))[-LOOKUPS_TO_KEEP:]
        labels = self.labels_of(call)
        if labels is None or self.has_reported or not result.requires_grad:
            return
        for tokens in self._looked_up:
            if (in_rows := tokens.in_rows(labels.to(tokens.ids.device))) is not None:
                self.judge(call, result, tokens, in_rows, in_rows != ignored_label(call))

    def after_batch(self) -> None:
        super().after_batch()
        self._looked_up = ()
