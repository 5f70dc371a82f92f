"""Training on the loss that a model computes itself, weighted over a step's batches as transformers' Trainer does."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lightning_finetune.autograd.graphs import graph_ends, leaves
from lightning_finetune.errors import ConfigError
from lightning_finetune.introspect.batches import TARGET_KEY, own_loss
from lightning_finetune.introspect.signatures import argument_names, takes_any_keyword, transformers_model

COUNT_KEY = "num_items_in_batch"
_IGNORED_LABEL = -100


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
    return (labels != _IGNORED_LABEL).sum().float()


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
