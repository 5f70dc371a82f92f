"""A `forward` for one module, which leaves its class, its parameters and its config as they are."""

import inspect
from typing import Any

import torch
from torch import nn

from lightning_finetune.torchscript.access import is_tracing

# Shows a function to a `TorchFunctionMode` as one operation, like the one that it stands for. The modes that watch a
# run's first steps then see its inputs, and do not follow the thousands of small operations inside.
one_operation = torch.overrides.wrap_torch_function(lambda *inputs: inputs)


class Override:
    """Set as a module's `forward`. Copies and pickles of the module get one of their own; deleting it undoes it.

    Hooks could not do this job: peft calls `model.forward`, which runs none.
    """

    __name__ = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Our paths depend on the values of the mask, which a recorded graph would keep for ever.
        if torch.compiler.is_compiling() or is_tracing():
            return self.stock(*args, **kwargs)
        return self.run(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    @property
    def __wrapped__(self) -> Any:
        """The stock method. Trainers and exporters read the names of the inputs from it."""
        return type(self.module).forward.__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property
    def __code__(self) -> Any:
        return self.__wrapped__.__code__

    @classmethod
    def install(cls, module: nn.Module) -> None:
        if "forward" not in vars(module):
            module.forward = cls(module)


def override_of(module: nn.Module) -> Override | None:
    forward = vars(module).get("forward")
    return forward if isinstance(forward, Override) else None


def is_plain_cpu_tensor(tensor: torch.Tensor) -> bool:
    """False for other devices, and for sharded, quantized or sparse tensors, which bring their own kernels."""
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided
