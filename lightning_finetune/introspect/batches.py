"""How a batch becomes a call of the model, and which part of the output goes into the loss."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from lightning_finetune.errors import DataError
from lightning_finetune.introspect.nested import tensors_in

TARGET_KEY = "labels"
IGNORED_LABEL = -100


def is_sequence(batch: Any) -> bool:
    return isinstance(batch, Sequence) and not isinstance(batch, str | bytes)


def split_batch(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    """Return `(args, kwargs, target)` of a sequence `(*inputs, target)` or of a mapping with "labels"."""
    if isinstance(batch, Mapping):
        if TARGET_KEY in batch:
            return (), {key: batch[key] for key in batch if key != TARGET_KEY}, batch[TARGET_KEY]
        found = f"a mapping with the keys {list(batch)}"
    elif is_sequence(batch):
        if len(batch) >= 2:
            return tuple(batch[:-1]), {}, batch[-1]
        found = f"a {type(batch).__name__} of length {len(batch)}"
    else:
        found = f"a {type(batch).__name__}"
    raise DataError(
        f"The batch is {found}, so it has no target.\n"
        f'Return (*inputs, target) from the data loader, or a mapping with the target under "{TARGET_KEY}". '
        "If the model computes its own loss, use FineTuneModule(model) with no loss."
    )


def target_of(batch: Any) -> Any:
    """The target that `split_batch` finds, or None."""
    if isinstance(batch, Mapping):
        return batch.get(TARGET_KEY)
    return batch[-1] if isinstance(batch, tuple | list) and len(batch) >= 2 else None


def rows_of(batch: Any) -> int | None:
    """The length of the first tensor that has one."""
    tensors = tensors_in(dict(batch) if isinstance(batch, Mapping) else batch)
    return next((len(tensor) for tensor in tensors if tensor.dim()), None)


def primary_output(output: Any) -> Any:
    """The model's tensor, its `logits`, or the first item of its tuple."""
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if logits is not None:
        return logits
    if isinstance(output, tuple | list) and output:
        return output[0]
    return output


def without_loss(output: Any) -> Any:
    """Given its labels, a model that returns a tuple puts its loss first. Without them it may put None there."""
    has_more = isinstance(output, tuple | list) and len(output) > 1
    return output[1:] if has_more and (output[0] is None or _is_one_number(output[0])) else output


def own_loss(output: Any) -> Tensor | None:
    """The output's `loss`, the first item of its tuple, or the output itself, whichever is one number."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is not None:
        return loss
    first = output[0] if isinstance(output, tuple | list) and output else output
    return first if _is_one_number(first) else None


def _is_one_number(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.dim()
