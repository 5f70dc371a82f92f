"""Compares the packed call with the stock model before it is trusted. Modes, gradients and seeds stay as they were."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_finetune.autograd.parameters import HALF_TYPES
from lightning_finetune.unpadding.attention import Kernel, attend_flash, attend_padded
from lightning_finetune.unpadding.first_token import can_end_on_first_token
from lightning_finetune.unpadding.packed_call import call_packed, shortest_reach
from lightning_finetune.unpadding.packing import Packing


class Mismatch(Exception):
    pass


def find_fault(encoder: Any, kernel: Kernel, device: torch.device, dtype: torch.dtype) -> str | None:
    """What is wrong with packed calls through `kernel`, or None. `dtype` is the one that the encoder computes in."""
    try:
        with evaluating(encoder), torch.no_grad():
            for real in _probe_masks(encoder):
                _compare_outputs(encoder, kernel, Packing.of(real.to(device), real), dtype)
        if kernel is attend_flash:
            for real in _probe_masks(encoder)[:2]:
                _compare_flash_gradients(encoder, real, device, dtype)
    except Mismatch as mismatch:
        return str(mismatch)
    except Exception as error:  # Whatever another release of torch or transformers raises, the stock path still works.
        return f"a trial call raised {type(error).__name__}: {error}"
    return None


def _probe_masks(encoder: Any) -> tuple[Tensor, Tensor, Tensor]:
    """A right-padded batch, one with no padding and so no filler, and one with left padding and a hole.

    All are longer than local attention reaches.
    """
    length = min((shortest_reach(encoder) or 0) + 10, encoder.config.max_position_embeddings - 2)
    columns = torch.arange(length, device="cpu")
    return (
        torch.stack([columns >= 0, columns < 3]),
        torch.stack([columns >= 0] * 2),
        torch.stack([columns >= 1, columns != 2]),
    )


def _compare_outputs(encoder: Any, kernel: Kernel, packing: Packing, dtype: torch.dtype) -> None:
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(encoder.config.vocab_size, packing.real.shape, generator=generator, device="cpu")
    inputs = {
        "input_ids": ids.to(packing.device),
        "attention_mask": packing.real.long(),
        "return_dict": True,
        "output_attentions": False,
        "output_hidden_states": False,
    }
    expected = type(encoder).forward(encoder, **inputs).last_hidden_state
    actual = call_packed(encoder, inputs, packing, kernel).last_hidden_state
    require_close(actual, packing.unpack(packing.pack(expected)), dtype, "its output differs from the stock model's")
    if packing.is_right_padded and can_end_on_first_token(encoder):
        actual = call_packed(encoder, inputs, packing, kernel, first_only=True).last_hidden_state
        require_close(actual[:, 0], expected[:, 0], dtype, "its first token differs from the stock model's")


def _compare_flash_gradients(encoder: Any, real: Tensor, device: torch.device, dtype: torch.dtype) -> None:
    """On the kernel alone: a backward pass through the model would set off the hooks of DDP and FSDP."""
    with torch.inference_mode(False), torch.enable_grad():
        packing = Packing.of(real.to(device), real)
        heads = encoder.config.num_attention_heads
        size = encoder.config.hidden_size // heads
        generator = torch.Generator().manual_seed(0)
        drawn = torch.randn(4, len(packing.places), heads, size, generator=generator, device="cpu").to(device, dtype)
        upstream = drawn[0].masked_fill(packing.is_filler[:, None, None], 0)
        query, key, value = (tensor.clone().requires_grad_() for tensor in drawn[1:])
        for reach in {None, shortest_reach(encoder)}:
            outputs = [
                each(query, key, value, packing, size**-0.5, 0.0, reach) for each in (attend_flash, attend_padded)
            ]
            actual, expected = (
                torch.stack(torch.autograd.grad(each, (query, key, value), upstream)) for each in outputs
            )
            require_close(actual, expected, dtype, "its gradients differ from those of torch's attention")


def require_close(actual: Tensor, expected: Tensor, dtype: torch.dtype, complaint: str) -> None:
    if dtype in HALF_TYPES:
        tolerance = 5e-2
    elif actual.is_cpu:
        tolerance = 1e-4
    else:
        tolerance = 5e-3  # A GPU may multiply fp32 as TF32.
    difference = (actual.float() - expected.float()).norm().item()
    size = expected.float().norm().item()
    if not difference <= tolerance * size:
        raise Mismatch(f"{complaint} by {difference:.2g}, at a norm of {size:.2g}")


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, training in modes.items():
            module.training = training
