"""How FineTuneModule calls its model on a batch, and what it has learned about the model by doing so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_finetune.autograd.parameters import HALF_TYPES
from lightning_finetune.autograd.snapshots import leaving_no_trace
from lightning_finetune.errors import DataError
from lightning_finetune.introspect.batches import TARGET_KEY, is_sequence, primary_output, split_batch, without_loss
from lightning_finetune.introspect.nested import cloned, map_batch, tensors_in
from lightning_finetune.introspect.signatures import (
    argument_names,
    is_from_transformers,
    positional_range,
    takes_any_keyword,
    transformers_model,
)
from lightning_finetune.module.own_loss import COUNT_KEY, count_of_labels, depends_on, require_loss

_DECODER_INPUT = "decoder_input"  # _ids, _values and s_embeds


@dataclass
class ModelCalls:
    is_widened: bool = False
    """The model was in half precision, so its batches may be."""
    layout: list[str] | None = None
    """That of the latest sequence with a target."""
    _divides_by_count: bool | None = None
    _needs_labels: dict[tuple[Any, ...], bool] = field(default_factory=dict)

    def for_a_loss(self, model: nn.Module, batch: Any) -> tuple[Any, Any]:
        """The output and the target, for a loss of the user's."""
        args, kwargs, target = split_batch(self._prepared(model, batch))
        if args:
            self.layout = _layout_of(batch)
        return primary_output(self._output(model, args, kwargs, target)), target

    def whole(self, model: nn.Module, batch: Any, **more: Any) -> Any:
        """The model's answer to a batch with its targets."""
        batch = self._prepared(model, batch)
        if isinstance(batch, Mapping):
            return model(**batch, **more)
        if not is_sequence(batch):
            return model(batch)
        self.layout = _layout_of(batch)
        return model(*batch)

    def counted_loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor | None]:
        """The model's own loss, and how many labels it is a mean of if the model would divide by a given count."""
        count = None if self._divides_by_count is False else count_of_labels(model, batch)
        if count is None:
            return require_loss(model, batch, self.whole(model, batch)), None
        # Many models accept the count and drop it, which shows only in the graph. FSDP may round a float to bf16.
        divisor = count.clamp(min=1)
        divisor = divisor.requires_grad_() if self._divides_by_count is None else divisor.long()
        loss = require_loss(model, batch, self.whole(model, batch, **{COUNT_KEY: divisor}))
        if self._divides_by_count is None:
            self._divides_by_count = depends_on(loss, divisor)
        return loss, count if self._divides_by_count else None

    def prediction(self, model: nn.Module, batch: Any, *, has_own_loss: bool) -> Any:
        output = self._output_to_predict(model, self._prepared(model, batch))
        return primary_output(without_loss(output) if has_own_loss else output)

    def widens_for(self, model: nn.Module) -> bool:
        """The user or the Trainer may have put a widened model back into half precision."""
        return self.is_widened and not any(weight.dtype in HALF_TYPES for weight in model.parameters())

    def _output_to_predict(self, model: nn.Module, batch: Any) -> Any:
        if isinstance(batch, Mapping):
            inputs = {key: batch[key] for key in batch if key != TARGET_KEY}
            return self._output(model, (), inputs, batch.get(TARGET_KEY))
        items = tuple(batch) if is_sequence(batch) else (batch,)
        if _ends_in_target(model, items, self.layout):
            return self._output(model, items[:-1], {}, items[-1])
        return self._output(model, items, {}, None)

    def _output(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any) -> Any:
        call = (model.training, len(args), *kwargs, isinstance(target, Tensor))
        if call not in self._needs_labels:
            self._needs_labels[call] = _takes_labels_as_input(model, args, kwargs, target)
        if self._needs_labels[call]:
            return without_loss(model(*args, **kwargs, **{TARGET_KEY: target}))
        return model(*args, **kwargs)

    def _prepared(self, model: nn.Module, batch: Any) -> Any:
        if not self.widens_for(model):
            return batch
        return map_batch(batch, lambda _, tensor: tensor.float() if tensor.dtype in HALF_TYPES else tensor)


def _takes_labels_as_input(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], labels: Any) -> bool:
    """Whether the model needs them, as one does that builds its decoder's input from them.

    Any other model is better off without them, since its own loss may refuse labels that suit the user's.
    """
    names = argument_names(model)
    if TARGET_KEY in names[: len(args)] or not isinstance(labels, Tensor):
        return False
    inner = transformers_model(model)
    only_passes_on = type(model).__module__.startswith("peft.") or (
        TARGET_KEY not in names and takes_any_keyword(model)
    )
    if inner is not None and (is_from_transformers(model) or only_passes_on):
        return _lacks_decoder_input(inner, [*argument_names(inner)[: len(args)], *kwargs])
    if TARGET_KEY not in names or any(map(is_lazy, model.parameters())):
        return False
    return _labels_change_the_output(model, args, kwargs, labels)


def _lacks_decoder_input(model: Any, given: list[str]) -> bool:
    takes_one = any(name.startswith(_DECODER_INPUT) for name in argument_names(model))
    return takes_one and hasattr(model, "generate") and not any(name.startswith(_DECODER_INPUT) for name in given)


def _labels_change_the_output(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], labels: Tensor) -> bool:
    given = _try_call(model, args, kwargs | {TARGET_KEY: labels})
    if not given or not given[0].dim():  # it refuses these labels, or answers them with a loss alone
        return False
    plain = _try_call(model, args, kwargs)
    if not plain or plain[0].shape != given[0].shape:
        return True
    return not torch.allclose(plain[0], given[0].to(plain[0].dtype), rtol=1e-4, atol=1e-6, equal_nan=True)


def _try_call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors of the output, or none if the model refuses the call. The real call will raise what matters."""
    args, kwargs = cloned((args, kwargs))
    # Teacher forcing often asks Python's generator, or numpy's.
    with leaving_no_trace(model), isolate_rng(include_cuda=False), torch.no_grad():
        try:
            return tensors_in(primary_output(without_loss(model(*args, **kwargs))))
        except Exception:
            return []


def _layout_of(batch: Sequence[Any]) -> list[str]:
    """The kind of each item, which stays the same from batch to batch."""
    return [_kind(item) for item in batch]


def _ends_in_target(model: nn.Module, batch: Sequence[Any], known_layout: list[str] | None) -> bool:
    """For a batch to predict on. `known_layout` is that of the batches with a target that the model has seen."""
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
