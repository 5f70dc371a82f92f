"""Batches that come in the order of their classes, because the data is not shuffled."""

from collections import Counter, deque
from math import lgamma, log
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_finetune.audit.checks.check import Check, are_plain
from lightning_finetune.audit.checks.tokens import class_labels, ignored_label
from lightning_finetune.autograd.graphs import nodes_behind
from lightning_finetune.autograd.watching import Call
from lightning_finetune.introspect.sites import Site

_LEAST_BATCHES = 6
_MOST_BATCHES = 32  # after the first class
_CHANCE = 1e-6
_GROWTH = 1.25  # of the gaps between watched batches, while the first class lasts
_LOSSES_TO_KEEP = 4  # a validation may run with gradients on
_CONSTANTS = frozenset({"zeros", "ones", "full", "arange", "fill"})
_MOVES = frozenset({"to", "cuda", "long", "float", "type_as", "view", "expand", "expand_as"})


class ClassOrder(Check):
    """Watches until a class comes back after another, which in shuffled data is in the first batch.

    Labels that the step makes up, as for a discriminator or for negatives, say nothing of the data.
    """

    name = "class-order"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._rows: Counter[int] = Counter()  # by class, in the order in which they came
        self._losses: deque[tuple[Tensor, Tensor, Site]] = deque(maxlen=_LOSSES_TO_KEEP)
        self._made_up = WeakIdKeyDictionary()
        self._batches = self._seen = self._next = self._after_the_first = 0
        self._is_settled = False

    def wants_to_watch(self, stage: str) -> bool:
        return stage == "training" and bool(self._rows) and not self._is_settled and self._batches >= self._next

    def after_call(self, call: Call, result: Any) -> None:
        if self._is_settled or not isinstance(result, Tensor):
            return
        is_made = call.name.removeprefix("new_").removesuffix("_like").rstrip("_") in _CONSTANTS
        if is_made or (call.name in _MOVES and call.args and call.args[0] in self._made_up):
            self._made_up[result] = True
        elif result.requires_grad and (labels := _labels(call)) is not None:
            self._is_settled = call.argument(1, "target") in self._made_up
            self._losses.append((result, labels, call.site()))

    def before_backward(self, loss: Tensor) -> None:
        nodes = nodes_behind(loss) if self._losses and not self._is_settled else set()
        used = [(labels, site) for result, labels, site in self._losses if result.grad_fn in nodes]
        self._losses.clear()
        for label in (label for labels, _ in used for label in labels.tolist()):
            if label in self._rows and label != next(reversed(self._rows)):
                self._is_settled = True
                return
            self._rows[label] += 1
        self._seen += bool(used)
        self._after_the_first += len(self._rows) > 1
        self._is_settled |= self._after_the_first > _MOST_BATCHES
        if used and self._seen >= _LEAST_BATCHES and self._is_ordered():
            self._is_settled = True
            first, second, *_ = self._rows
            self.warn(
                f"The batches come in the order of their classes: first all of class {first}, then those of class "
                f"{second}. The model forgets each class while it learns the next.\n"
                "Shuffle the training rows, as with DataLoader(..., shuffle=True).",
                used[0][1],
            )

    def after_batch(self) -> None:
        self._losses.clear()
        self._batches += 1
        if self._batches > self._next:
            self._next = int(self._batches * _GROWTH) if len(self._rows) == 1 else self._batches

    def _is_ordered(self) -> bool:
        """A sampler that takes a few rows of a few classes for each batch also keeps classes together, in any order."""
        classes, counts = list(self._rows), self._rows.values()
        is_sorted = sorted(classes) in (classes, classes[::-1])
        outlast_batches = 2 * len(classes) <= self._seen
        chance = lgamma(len(classes) + 1) + sum(lgamma(count + 1) for count in counts) - lgamma(sum(counts) + 1)
        return (is_sorted or outlast_batches) and chance < log(_CHANCE)


def _labels(call: Call) -> Tensor | None:
    """The class of each row of a loss."""
    if (labels := class_labels(call)) is not None:
        return labels[labels != ignored_label(call)] if labels.dim() == 1 else None
    targets = call.argument(1, "target")
    if "cross_entropy" not in call.name or not are_plain(targets) or not targets.dim():
        return None
    if call.name == "cross_entropy":
        return targets.argmax(1) if targets.dim() == 2 else None
    return targets.detach().flatten().float().round().long() if targets.numel() == len(targets) else None
