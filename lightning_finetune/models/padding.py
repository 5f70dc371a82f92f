"""Keeps the padding from having a say, in the architectures where it has one. A row then gets its answer alone."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_finetune.old_runs import old_run


def leaks_unless_sealed(config: Any) -> bool:
    """Whether the model reads the padding where transformers alone runs it."""
    return bool(config.model_type == "convbert")


def seal(encoder: Any) -> None:
    """Works in place. Rows with no padding give what they gave, and the weights keep their names."""
    if leaks_unless_sealed(encoder.config):
        for layer in encoder.encoder.layer:
            layer.attention.self.register_forward_pre_hook(_zero_the_padding, with_kwargs=True)
            layer.attention.self.conv_out_layer.register_forward_hook(_keep_the_zeros)
    if encoder.config.model_type == "mobilebert" and not old_run():
        # It joins each token's embedding to the next one's, which past the end of a row is all zeros.
        table = encoder.get_input_embeddings()
        nn.init.zeros_(table.weight[table.padding_idx])


def _zero_the_padding(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Past the end of a row, a convolution sees zeros."""
    hidden, *rest = args
    mask = rest[0] if rest else kwargs.get("attention_mask")
    return None if mask is None else ((hidden * (mask[:, 0, 0, :, None] == 0), *rest), kwargs)


def _keep_the_zeros(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output * (args[0].abs().sum(-1, keepdim=True) > 0)


def reads_last_column(network: Any) -> bool:
    """Whether the head is like XLNet's, which was trained on rows that are padded on the left."""
    return getattr(getattr(network, "sequence_summary", None), "summary_type", None) == "last"


def padded_on_the_left(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    mask = inputs["attention_mask"]
    columns = torch.ones_like(mask).cumsum(1) - 1
    sources = (columns + mask.sum(1, keepdim=True)) % (columns[:, -1:] + 1)
    return {name: tensor.gather(1, sources) for name, tensor in inputs.items()}
