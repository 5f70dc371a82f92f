"""Turning weights that are stored in half precision into ones that can take small steps."""

import torch

HALF_TYPES = (torch.float16, torch.bfloat16)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
