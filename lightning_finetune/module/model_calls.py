"""How FineTuneModule calls its model on a batch, and what it has learned about the model by doing so.

A loss that the model computes itself is weighted over a step's batches as transformers' Trainer does.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_finetune.autograd.graphs import graph_ends, leaves
from lightning_finetune.autograd.norms import scale_gradients
from lightning_finetune.autograd.parameters import HALF_TYPES, optimized_parameters
from lightning_finetune.autograd.snapshots import leaving_no_trace
from lightning_finetune.callbacks.distributed import sum_over_ranks
from lightning_finetune.errors import ConfigError, DataError
from lightning_finetune.introspect import batches, signatures
from lightning_finetune.introspect.batches import IGNORED_LABEL, TARGET_KEY, primary_output, without_loss
from lightning_finetune.introspect.nested import cloned, map_batch, tensors_in
from lightning_finetune.introspect.signatures import argument_names, takes_any_keyword, transformers_model

_COUNT_KEY = "num_items_in_batch"
_DECODER_INPUT = "decoder_input"  # _ids, _values and s_embeds


@dataclass
class ModelCalls:
    is_widened: bool = False
    """The model was in half precision, so its batches may be."""
    layout: list[str] | None = None
    """The kind of each item of the latest sequence with a target, which stays the same from batch to batch."""
    _divides_by_count: bool | None = None
    _needs_labels: dict[tuple[Any, ...], bool] = field(default_factory=dict)

    def for_a_loss(self, model: nn.Module, batch: Any) -> tuple[Any, Any]:
        """The output and the target, for a loss of the user's."""
        args, kwargs, target = batches.split_batch(self._prepared(model, batch))
        if args:
            self.layout = [_kind(item) for item in batch]
        return primary_output(self._output(model, args, kwargs, target)), target

    def whole(self, model: nn.Module, batch: Any, **more: Any) -> Any:
        """The model's answer to a batch with its targets."""
        batch = self._prepared(model, batch)
        if isinstance(batch, Mapping):
            return model(**batch, **more)
        if not batches.is_sequence(batch):
            return model(batch)
        self.layout = [_kind(item) for item in batch]
        return model(*batch)

    def counted_loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor | None]:
        """The model's own loss, and how many labels it is a mean of if the model would divide by a given count."""
        count = None if self._divides_by_count is False else _count_of_labels(model, batch)
        if count is None:
            return require_loss(model, batch, self.whole(model, batch)), None
        # Many models accept the count and drop it, which shows only in the graph. FSDP may round a float to bf16.
        divisor = count.clamp(min=1)
        divisor = divisor.requires_grad_() if self._divides_by_count is None else divisor.long()
        loss = require_loss(model, batch, self.whole(model, batch, **{_COUNT_KEY: divisor}))
        if self._divides_by_count is None:
            self._divides_by_count = any(leaf is divisor for leaf in leaves(graph_ends([loss]), set()))
        return loss, count if self._divides_by_count else None

    def prediction(self, model: nn.Module, batch: Any, *, has_own_loss: bool) -> Any:
        batch = self._prepared(model, batch)
        if isinstance(batch, Mapping):
            inputs = {key: batch[key] for key in batch if key != TARGET_KEY}
            output = self._output(model, (), inputs, batch.get(TARGET_KEY))
        else:
            items = tuple(batch) if batches.is_sequence(batch) else (batch,)
            args, target = (items[:-1], items[-1]) if _ends_in_target(model, items, self.layout) else (items, None)
            output = self._output(model, args, {}, target)
        return primary_output(without_loss(output) if has_own_loss else output)

    def widens_for(self, model: nn.Module) -> bool:
        """The user or the Trainer may have put a widened model back into half precision."""
        return self.is_widened and not any(weight.dtype in HALF_TYPES for weight in model.parameters())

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
    is_peft = type(model).__module__.startswith("peft.")
    only_passes_on = is_peft or (TARGET_KEY not in names and takes_any_keyword(model))
    if inner is not None and (signatures.is_from_transformers(model) or only_passes_on):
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


def _ends_in_target(model: nn.Module, batch: Sequence[Any], known_layout: list[str] | None) -> bool:
    """For a batch to predict on. `known_layout` is that of the batches with a target that the model has seen."""
    fewest, most = signatures.positional_range(model)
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


def require_loss(model: nn.Module, batch: Any, output: Any) -> Tensor:
    loss = batches.own_loss(output)
    if loss is not None:
        return loss
    inner = transformers_model(model) or model
    name, fix = type(inner).__name__, "Pass a loss, as in FineTuneModule(model, torch.nn.CrossEntropyLoss())."
    targets = [each for each in argument_names(inner) if "label" in each or each.endswith("_positions")]
    targets += ["return_loss"] if "return_loss" in argument_names(inner) else []
    if not isinstance(batch, Mapping):
        given = f"a {type(batch).__name__}"
        fix = f"Make each batch a mapping that holds {targets}. Or: {fix}" if targets else fix
    else:
        given = f"a mapping with the keys {list(batch)}"
        absent = [target for target in targets if batch.get(target) is None]
        fix = f"Add {absent} to the batch. Or: {fix}" if absent else fix
    raise ConfigError(f"FineTuneModule has no loss, and {name} returned none of its own for {given}.\n{fix}")


def _count_of_labels(model: nn.Module, batch: Any) -> Tensor | None:
    """How many labels the loss is a mean of, if the model can be told such a count."""
    if not isinstance(batch, Mapping) or not isinstance(batch.get(TARGET_KEY), Tensor) or _COUNT_KEY in batch:
        return None
    inner = transformers_model(model)
    inner_takes_it = inner is not None and getattr(inner, "accepts_loss_kwargs", takes_any_keyword(inner))
    if _COUNT_KEY not in argument_names(model) and not (takes_any_keyword(model) and inner_takes_it):
        return None
    labels = batch.get("shift_labels")
    if labels is None:
        labels = batch[TARGET_KEY][..., 1:] if _shifts_labels(inner) else batch[TARGET_KEY]
    return (labels != IGNORED_LABEL).sum().float()


def _shifts_labels(model: Any) -> bool:
    """Nothing predicts the first token of a causal model's row."""
    if model is None or getattr(model.config, "is_encoder_decoder", False):
        return False
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

    return LOSS_MAPPING.get(getattr(model, "loss_type", ""), ForCausalLMLoss) is ForCausalLMLoss


class RunningMean:
    """The mean of a step's losses, where its batches count unequally and their total is not known beforehand.

    It keeps the gradient that of the mean over the batches so far, by scaling down what the earlier ones left.
    """

    def __init__(self) -> None:
        self._step: int | None = None
        self._total = torch.zeros(())

    def weigh(self, trainer: Trainer, loss: Tensor, count: Tensor | None) -> Tensor:
        """The loss to call `backward` on. It is a mean of `count` items; with None, each batch counts the same."""
        processes = trainer.world_size
        if count is None:
            count = torch.ones((), device=loss.device)
            added = count * processes
        else:
            added = sum_over_ranks(trainer, count.clone())
        is_first = self._step != trainer.global_step
        total = added if is_first else self._total + added
        if not is_first:
            # Between forward and backward, FSDP shows whole copies in the module. The gradients are on its shards.
            weights = [weight for optimizer in trainer.optimizers for weight in optimized_parameters(optimizer)]
            scale_gradients(weights, self._total / total.clamp(min=1))
        self._step, self._total = trainer.global_step, total
        # Lightning has divided the loss by the number of batches, and the gradient will be divided by the processes.
        return loss * (count * (trainer.accumulate_grad_batches * processes) / total.clamp(min=1))
