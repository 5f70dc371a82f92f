"""A `forward` for one module, which leaves its class, its parameters and its config as they are."""

import inspect
from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules import module as all_modules

from lightning_finetune.torchscript.access import is_tracing

Model = TypeVar("Model", bound=nn.Module)

# Where a module holds its override, once another tool has made a method of it.
_BEHIND_METHOD = "_lightning_finetune_forward"
# Their hooks shard, prune or count, and do not look at where a token lies.
_HARMLESS_HOOKS = (
    *("torch.distributed.", "torch.nn.utils.", "torch.utils.", "transformers.", "accelerate."),
    *("lightning.", "pytorch_lightning.", "lightning_finetune."),
)
_KINDS_OF_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

# Shows a function to a `TorchFunctionMode` as one operation, like the one that it stands for. The modes that watch a
# run's first steps then see its inputs, and do not follow the thousands of small operations inside.
one_operation = torch.overrides.wrap_torch_function(lambda *inputs: inputs)


class Override:
    """Set as a module's `forward`. Copies and pickles of the module get one of their own; deleting it undoes it.

    Hooks could not do this job: peft calls `model.forward`, which runs none.
    Users' pickles name each subclass and its module, and hold the attributes in `stored`. All else may change.
    """

    __name__ = "forward"
    stored: tuple[str, ...] = ("module", "removed")
    removed = False
    # While training is compiled, this stands for the function that `run` calls.
    compiled: Any = None

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, state["module"])
        vars(self).update({name: state[name] for name in self.stored if name in state})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Our paths depend on the values of the mask, which a recorded graph would keep for ever.
        if self.removed or torch.compiler.is_compiling() or is_tracing():
            return self.stock(*args, **kwargs)
        return self.run(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return (self.compiled or self.stock)(*args, **kwargs)

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments of a call, less those that are None."""
        if args:
            bound = self.__signature__.bind(*args, **kwargs).arguments
            kwargs = {**bound.pop("kwargs", {}), **bound}
        return {name: value for name, value in kwargs.items() if value is not None}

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

    @property
    def __func__(self) -> Any:
        """accelerate wraps this and binds it to the module. A copy shares it, and must reach its own override."""

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return vars(module)[_BEHIND_METHOD](*args, **kwargs)

        vars(self.module)[_BEHIND_METHOD] = self
        forward.__signature__ = inspect.signature(type(self.module).forward)  # type: ignore[attr-defined]
        return forward

    @classmethod
    def install(cls, module: nn.Module) -> None:
        if "forward" not in vars(module):
            module.forward = cls(module)


def override_of(module: nn.Module) -> Override | None:
    """Also where another tool has wrapped it since, as accelerate does for autocast."""
    forward = vars(module).get("forward")
    if forward is None or isinstance(forward, Override):
        return forward
    inner = vars(module).get(_BEHIND_METHOD) or inspect.unwrap(forward, stop=lambda each: isinstance(each, Override))
    # A copy of the module may share the wrapper, and with it the original's override.
    return inner if isinstance(inner, Override) and inner.module is module and not inner.removed else None


def remove_override(module: nn.Module) -> None:
    override = override_of(module)
    if override is None:
        return
    if module.forward is override:
        del module.forward
        vars(module).pop(_BEHIND_METHOD, None)
    else:
        override.removed = True  # The other tool's wrapper stays, and reaches the stock `forward` from now on.


def remove_unpadding(model: Model) -> Model:
    """Make `model` the stock model again. Works in place, and returns `model`."""
    for module in model.modules():
        remove_override(module)
    return model


def owner_of_forward(module: nn.Module) -> type:
    return next(cls for cls in type(module).__mro__ if "forward" in vars(cls))


def has_foreign_hook(modules: Iterable[nn.Module]) -> bool:
    """Whether a hook on one of them may look at where a token lies. torch has no public list of hooks."""
    hooks = [hook for kind in _KINDS_OF_HOOKS for hook in getattr(all_modules, f"_global{kind}").values()]
    hooks += (hook for module in modules for kind in _KINDS_OF_HOOKS for hook in vars(module)[kind].values())
    functions = (hook.func if isinstance(hook, partial) else hook for hook in hooks)
    return not all(str(getattr(each, "__module__", "")).startswith(_HARMLESS_HOOKS) for each in functions)


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work. Our kernels have no rules for either."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_plain_cpu_tensor(tensor: torch.Tensor) -> bool:
    """False for other devices, and for sharded, quantized, sparse or transformed tensors, which need other kernels."""
    return (
        type(tensor) in (torch.Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not is_transforming()
    )
