"""Whether the last item of a sequence to predict on is a target or an input."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lightning_finetune.errors import DataError
from lightning_finetune.introspect.signatures import positional_range


def layout_of(batch: Sequence[Any]) -> list[str]:
    """The kind of each item, which stays the same from batch to batch."""
    return [_kind(item) for item in batch]


def ends_in_target(model: nn.Module, batch: Sequence[Any], known_layout: list[str] | None) -> bool:
    """`known_layout` is that of the batches with a target that the model has seen."""
    fewest, most = positional_range(model)
    if len(batch) <= max(fewest, 1) or len(batch) > most:
        return len(batch) > max(most, 1)
    if known_layout:
        *inputs, target = known_layout
        last = _kind(batch[-1])
        if len(batch) <= len(inputs) and last == inputs[len(batch) - 1]:
            return False
        if last == target:
            return True
    raise DataError(
        f"The last of the {len(batch)} items in a batch to predict on may be a target or an optional input of the "
        "model, and no training batch has shown which.\n"
        "Make each batch a mapping from the names of the model's arguments."
    )


def _kind(item: Any) -> str:
    if not isinstance(item, Tensor):
        return "other"
    return f"{'float' if item.is_floating_point() else 'whole'} with {item.dim()} axes"
