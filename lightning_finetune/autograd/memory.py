"""Where a tensor's values lie, and whether they were changed in place. torch has no public way to the second."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

_RAW = "_raw_saved_"


def memory_of(tensor: Tensor) -> int | None:
    """The address of a plain tensor's storage; None for other kinds and for empty ones."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_quantized:
        return None
    try:
        return None if tensor.is_nested else tensor.untyped_storage().data_ptr() or None
    except RuntimeError:  # inside torch.vmap and the like
        return None


def trainable_memory(model: nn.Module) -> set[int]:
    addresses = (memory_of(parameter) for parameter in model.parameters() if parameter.requires_grad)
    return set(filter(None, addresses))


def changes_of(tensor: Tensor) -> int:
    """Raises a RuntimeError for an inference tensor."""
    return tensor._version


def spoiled_tensors(nodes: Iterable[Node]) -> list[Tensor]:
    """The tensors that these nodes have saved for the backward pass, and that were changed since."""
    saved = ((node, name) for node in nodes for name in dir(node) if name.startswith(_RAW))
    return [tensor for node, name in saved for tensor in _spoiled(node, name)]


def _spoiled(node: Node, raw_name: str) -> list[Tensor]:
    try:
        raw = getattr(node, raw_name)
    except RuntimeError:  # the backward pass has been here, and has freed them
        return []
    records = raw if isinstance(raw, tuple) else (raw,)
    if any(record is None or record.unpack_hook is not None for record in records):
        return []  # unpacking would compute a checkpoint again
    name = "saved_tensors" if isinstance(node, BackwardCFunction) else raw_name.removeprefix("_raw")
    try:
        getattr(node, name)
    except RuntimeError as error:
        if "inplace operation" in str(error):
            return [record.data for record in records if isinstance(record.data, Tensor)]
    return []
