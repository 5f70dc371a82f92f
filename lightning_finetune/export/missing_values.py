"""Inputs with NaN or infinity, for a model that looks for them. Each runtime's operators treat them their way."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_finetune.export.reference import Probe, Reference
from lightning_finetune.export.work import OperatorWatch

VALUE_OF = {"NaN": math.nan, "infinity": math.inf, "minus infinity": -math.inf}
_LOOKED_FOR_BY = {
    **{name: ["NaN"] for name in ("isnan", "nansum", "nanmedian", "fmax", "fmin")},
    "isinf": ["infinity", "minus infinity"],
    "isposinf": ["infinity"],
    "isneginf": ["minus infinity"],
}
_SHARE_MISSING = 0.3


class _Watch(OperatorWatch):
    def __init__(self) -> None:
        super().__init__()
        self.found: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func._schema.name.rpartition("::")[2].removesuffix("_")
        self.found.update(_LOOKED_FOR_BY.get(name, ()))
        if name == "nan_to_num":
            # By default an infinity becomes the largest float, and overflows in the next layer.
            self.found.update(["NaN"], (kind for kind, to in zip(VALUE_OF, args[1:], strict=False) if to is not None))
        elif name in ("eq", "ne") and args[0] is args[1]:
            self.found.add("NaN")
        elif name in ("eq", "ne") and isinstance(args[1], float) and math.isinf(args[1]):  # As `isfinite` does.
            self.found.update(_LOOKED_FOR_BY["isinf"])
        return func(*args, **(kwargs or {}))


def looked_for(reference: Reference, probe: Probe) -> list[str]:
    """The keys of VALUE_OF that the model's operators test for.

    It is not enough that a model answers such an input. An argmax does, and means nothing by it.
    """
    with _Watch() as watch:
        reference.copies.run(lambda model: reference.call(model, probe.inputs))
    return [kind for kind in VALUE_OF if kind in watch.found]


def places_to_miss(tensor: Tensor) -> dict[str, Tensor]:
    """Masks of the tensor's shape. A model may fill in only some columns, so one has a single place in each row."""
    rows = len(tensor) if tensor.dim() else 1
    width = tensor.numel() // rows
    single = torch.arange(width) == torch.arange(rows)[:, None] % width
    many = torch.rand(rows, width, generator=torch.Generator().manual_seed(0)) < _SHARE_MISSING
    many[0] |= rows > 1
    return {"once in each row": single.view(tensor.shape), "in many places": many.view(tensor.shape)}
