"""Where a head reads each row's first token alone, the last layer needs the others only as keys and values."""

from typing import Any

from torch import nn

from lightning_finetune.unpadding.override import Override, has_foreign_hook, override_of


class LastLayer(Override):
    """The `forward` of an encoder's last layer. Its attention gets every token, and answers for the first ones."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("first_only"):
            return self.stock(*args, **kwargs)
        hidden, *others = args
        return self.stock(kwargs["packing"].firsts(hidden), *others, **kwargs, every_token=hidden)


def layers_of(encoder: nn.Module) -> list[nn.Module]:
    return [layer for stack in _stacks(encoder) for layer in stack.layer]


def can_end_on_first_token(encoder: Any) -> bool:
    """Layers may have been added or taken out since `unpad`, and a hook or a wrapper may read any token."""
    are_last = [isinstance(override_of(layer), LastLayer) for layer in layers_of(encoder)]
    return (
        are_last[-1:] == [True]
        and sum(are_last) == 1
        and isinstance(encoder.forward, Override)
        and not any("forward" in vars(stack) for stack in _stacks(encoder))
        and not has_foreign_hook([encoder])
        # A reentrant checkpoint would not detach `every_token`, which comes as a keyword.
        and not (encoder.training and encoder.is_gradient_checkpointing)
    )


def _stacks(encoder: nn.Module) -> list[Any]:
    """Not ModernBERT's, whose attention does not take a layer's input as it is."""
    return [part for part in encoder.children() if hasattr(part, "layer")]
