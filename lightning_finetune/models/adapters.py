"""LoRA adapters, through peft."""

from typing import Any

from torch import nn

from lightning_finetune.extras import import_extra


def with_adapters(encoder: nn.Module, rank: int) -> Any:
    """The encoder frozen, with a trainable adapter on every linear layer."""
    peft = import_extra("peft", "lora", "LoRA")
    return peft.get_peft_model(encoder, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))


def has_adapters(model: nn.Module) -> bool:
    return any(hasattr(child, "merge_and_unload") for child in model.children())


def merge_adapters(model: nn.Module) -> nn.Module:
    """Add the adapters into the weights, in place, which leaves the plain encoder, all of it trainable."""
    child: Any
    for name, child in list(model.named_children()):
        if hasattr(child, "merge_and_unload"):
            setattr(model, name, child.merge_and_unload().requires_grad_())
    return model
