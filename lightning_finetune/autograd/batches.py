"""How a batch becomes a call of the model, and which part of the output goes into the loss."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_finetune.errors import DataError

TARGET_KEY = "labels"


def split_batch(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    """Return `(args, kwargs, target)` of a sequence `(*inputs, target)` or of a mapping with "labels"."""
    if isinstance(batch, Mapping):
        if TARGET_KEY in batch:
            return (), {key: batch[key] for key in batch if key != TARGET_KEY}, batch[TARGET_KEY]
        found = f"a mapping with the keys {list(batch)}"
    elif isinstance(batch, Sequence) and not isinstance(batch, str | bytes):
        if len(batch) >= 2:
            return tuple(batch[:-1]), {}, batch[-1]
        found = f"a {type(batch).__name__} of length {len(batch)}"
    else:
        found = f"a {type(batch).__name__}"
    raise DataError(
        f"The batch is {found}, so it has no target.\n"
        f'Return (*inputs, target) from the data loader, or a mapping with the target under "{TARGET_KEY}".'
    )


def primary_output(output: Any) -> Any:
    """The model's tensor, its `logits`, or the first item of its tuple."""
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if logits is not None:
        return logits
    if isinstance(output, tuple | list) and output:
        return output[0]
    return output
