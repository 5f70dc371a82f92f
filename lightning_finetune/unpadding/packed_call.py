"""One call of a stock encoder on a flat row of real tokens, with padded inputs and outputs."""

from typing import Any

import torch
from torch import Tensor

from lightning_finetune.introspect.batches import IGNORED_LABEL
from lightning_finetune.transfers import on_host
from lightning_finetune.unpadding.attention import Kernel, reach_of
from lightning_finetune.unpadding.override import has_foreign_hook
from lightning_finetune.unpadding.packing import Packing, with_first_positions

_PER_TOKEN_INPUTS = {"input_ids": 2, "token_type_ids": 2, "position_ids": 2, "inputs_embeds": 3}  # name: dimensions
# Any other option may change what attends to what.
_HARMLESS_OPTIONS = {"return_dict", "use_cache", "num_items_in_batch", "tie_last_hidden_states"}


class CannotPack(Exception):
    """The stock model must serve this call. The message says why."""


def plan_packing(encoder: Any, inputs: dict[str, Any], tokens: Tensor, labels: Any) -> Packing:
    """Raises `CannotPack` unless a packed call gives what the stock one does. `inputs` holds no None."""
    for name, value in inputs.items():
        if name not in {*_PER_TOKEN_INPUTS, *_HARMLESS_OPTIONS, "attention_mask"} and value is not False:
            raise CannotPack(f"it was called with {name}")
    # Padded copies of the hidden states would not do: the loss would have no gradient with respect to them.
    for name in ("output_attentions", "output_hidden_states"):
        if inputs.get(name, getattr(encoder.config, name)):
            raise CannotPack(f"its config asks for {name}")
    if has_foreign_hook(layer for layer in encoder.modules() if layer is not encoder):
        raise CannotPack("a hook on one of its layers expects the padded batch")
    if encoder.training and hasattr(encoder.get_input_embeddings(), "neftune_noise_alpha"):
        raise CannotPack("NEFTune scales its noise by the padded length")

    for name, dimensions in _PER_TOKEN_INPUTS.items():
        if name in inputs and not _is_per_token(inputs[name], dimensions, tokens):
            raise CannotPack(f"{name} does not have one entry per token")
    if "attention_mask" not in inputs and "position_ids" in inputs:
        raise CannotPack("position_ids with no attention_mask may mark rows that are already packed")

    real, real_on_host = _real_tokens(inputs.get("attention_mask"), tokens)
    # What a token with nothing to attend to gets is up to the implementation, and we do as sdpa does.
    if encoder.config._attn_implementation != "sdpa":
        reach = shortest_reach(encoder)
        if not real_on_host[:, : None if reach is None else reach + 1].any(1).all():
            raise CannotPack("the first position of a row has no real token to attend to")
    if isinstance(labels, Tensor) and labels.numel() == real.numel():
        at_padding = on_host(labels).reshape(real.shape)[~with_first_positions(real_on_host)]
        if (at_padding != IGNORED_LABEL).any():
            raise CannotPack(f"the labels at padding are not {IGNORED_LABEL}, so they count in the loss")
    return Packing.of(real, real_on_host)


def _is_per_token(value: Any, dimensions: int, tokens: Tensor) -> bool:
    return (
        isinstance(value, Tensor)
        and value.dim() == dimensions
        and value.numel() > 0
        and value.shape[:2] in (tokens.shape[:2], (1, tokens.shape[1]))
    )


def _real_tokens(mask: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """A boolean mask where the tokens are, and on the CPU."""
    if mask is None:
        everything = torch.ones(tokens.shape[:2], dtype=torch.bool, device="cpu")
        return torch.ones_like(everything, device=tokens.device), everything
    if not isinstance(mask, Tensor) or mask.shape != tokens.shape[:2]:
        raise CannotPack("attention_mask is not of shape [batch, length]")
    host_mask = on_host(mask)
    if mask.dtype != torch.bool and not ((host_mask == 0) | (host_mask == 1)).all():
        raise CannotPack("attention_mask holds values other than 0 and 1")
    return mask.to(tokens.device, torch.bool, copy=True), host_mask.bool()


def shortest_reach(encoder: Any) -> int | None:
    """The reach of the encoder's local attention, or None if all of it is global."""
    windows = [vars(module).get("sliding_window") for module in encoder.modules()]
    return reach_of(min((window for window in windows if window is not None), default=None))


def expect_other_sizes(inputs: dict[str, Any], packing: Packing) -> None:
    """Have torch.compile write code for any batch size, length and token count at once. It has no public call."""
    for tensor in (*inputs.values(), *vars(packing).values()):
        if isinstance(tensor, Tensor):
            torch._dynamo.maybe_mark_dynamic(tensor, list(range(min(tensor.dim(), 2))))


def call_packed(
    encoder: Any, inputs: dict[str, Any], packing: Packing, kernel: Kernel, first_only: bool = False
) -> Any:
    """With `first_only`, the hidden states are zeros but for each row's first."""
    flat = {name: packing.pack(value) if name in _PER_TOKEN_INPUTS else value for name, value in inputs.items()}
    if "position_ids" not in flat:
        flat["position_ids"] = _positions(encoder.embeddings, inputs, packing)
    # transformers hands a 4-D mask on untouched, and so builds none of tokens x tokens. An empty one also makes an
    # attention module that was swapped in later fail, where it would otherwise attend across rows.
    flat["attention_mask"] = torch.empty(1, 1, 0, 0, dtype=torch.bool, device=packing.device)
    flat["return_dict"] = True
    output = type(encoder).forward(encoder, **flat, packing=packing, packed_kernel=kernel, first_only=first_only)

    output.last_hidden_state = (packing.unpack_firsts if first_only else packing.unpack)(output.last_hidden_state)
    if output.get("pooler_output") is not None:
        output.pooler_output = encoder.pooler(output.last_hidden_state)
    return output if inputs.get("return_dict", encoder.config.return_dict) else output.to_tuple()


def _positions(embeddings: Any, inputs: dict[str, Any], packing: Packing) -> Tensor:
    """The position ids that the stock model would give these tokens in the padded batch."""
    if not hasattr(embeddings, "create_position_ids_from_input_ids"):
        return packing.columns[None]
    # RoBERTa counts from its padding id, and skips the tokens that have it.
    if "input_ids" in inputs:
        padded = embeddings.create_position_ids_from_input_ids(inputs["input_ids"], embeddings.padding_idx)
    else:
        padded = embeddings.create_position_ids_from_inputs_embeds(inputs["inputs_embeds"], embeddings.padding_idx)
    return packing.pack(padded)
