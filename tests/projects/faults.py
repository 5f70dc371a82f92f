"""Faults to plant in the `forward` of any part of a model."""

import torch
from torch.utils._pytree import tree_map_only


def detached(forward):
    return lambda *args, **kwargs: tree_map_only(torch.Tensor, lambda x: x.detach(), forward(*args, **kwargs))


def under_no_grad(forward):
    def call(*args, **kwargs):
        with torch.no_grad():
            return forward(*args, **kwargs)

    return call


def plant(fault, part):
    part.forward = fault(part.forward)
