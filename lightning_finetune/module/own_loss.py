"""Training on the loss that a model computes itself, weighted over a step's batches as transformers' Trainer does."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_finetune.autograd.graphs import graph_ends, leaves
from lightning_finetune.autograd.norms import scale_gradients
from lightning_finetune.autograd.parameters import optimized_parameters
from lightning_finetune.callbacks.distributed import sum_over_ranks
from lightning_finetune.errors import ConfigError
from lightning_finetune.introspect.batches import IGNORED_LABEL, TARGET_KEY, own_loss
from lightning_finetune.introspect.signatures import argument_names, takes_any_keyword, transformers_model

COUNT_KEY = "num_items_in_batch"


def require_loss(model: nn.Module, batch: Any, output: Any) -> Tensor:
    loss = own_loss(output)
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


def count_of_labels(model: nn.Module, batch: Any) -> Tensor | None:
    """How many labels the loss is a mean of, if the model can be told such a count."""
    if not isinstance(batch, Mapping) or not isinstance(batch.get(TARGET_KEY), Tensor) or COUNT_KEY in batch:
        return None
    inner = transformers_model(model)
    if COUNT_KEY not in argument_names(model) and not (takes_any_keyword(model) and _takes_a_count(inner)):
        return None
    labels = batch.get("shift_labels")
    if labels is None:
        labels = batch[TARGET_KEY][..., 1:] if _shifts_labels(inner) else batch[TARGET_KEY]
    return (labels != IGNORED_LABEL).sum().float()


def depends_on(loss: Tensor, leaf: Tensor) -> bool:
    return any(other is leaf for other in leaves(graph_ends([loss]), set()))


def _takes_a_count(model: Any) -> bool:
    return model is not None and getattr(model, "accepts_loss_kwargs", takes_any_keyword(model))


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
