"""How FineTuneModule calls its model on a batch, and what it has learned about the model by doing so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from lightning_finetune.autograd.widening import HALF_TYPES, widen_batch
from lightning_finetune.introspect.batches import TARGET_KEY, primary_output, split_batch, without_loss
from lightning_finetune.module.labels_as_input import needs_labels
from lightning_finetune.module.own_loss import COUNT_KEY, count_of_labels, depends_on, require_loss
from lightning_finetune.module.prediction_inputs import ends_in_target, layout_of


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
            self.layout = layout_of(batch)
        return primary_output(self._output(model, args, kwargs, target)), target

    def whole(self, model: nn.Module, batch: Any, **more: Any) -> Any:
        """The model's answer to a batch with its targets."""
        batch = self._prepared(model, batch)
        if isinstance(batch, Mapping):
            return model(**batch, **more)
        if not _is_sequence(batch):
            return model(batch)
        self.layout = layout_of(batch)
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
        items = tuple(batch) if _is_sequence(batch) else (batch,)
        if ends_in_target(model, items, self.layout):
            return self._output(model, items[:-1], {}, items[-1])
        return self._output(model, items, {}, None)

    def _output(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any) -> Any:
        call = (model.training, len(args), *kwargs, isinstance(target, Tensor))
        if call not in self._needs_labels:
            self._needs_labels[call] = needs_labels(model, args, kwargs, target)
        if self._needs_labels[call]:
            return without_loss(model(*args, **kwargs, **{TARGET_KEY: target}))
        return model(*args, **kwargs)

    def _prepared(self, model: nn.Module, batch: Any) -> Any:
        return widen_batch(batch) if self.widens_for(model) else batch


def _is_sequence(batch: Any) -> bool:
    return isinstance(batch, Sequence) and not isinstance(batch, str | bytes)
