"""Watching the torch functions that a step calls, without changing what they compute."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from lightning_finetune.autograd.parameters import plain_name
from lightning_finetune.introspect.signatures import is_scripted
from lightning_finetune.introspect.sites import Site, frames, line_to_show, module_of, project_lines

# In eval mode these take a fused kernel with other rounding, but not while they are watched.
FAST_PATH_MODULES = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
RNN_FUNCTIONS = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
# Most calls of a step are these. They neither read values nor return a tensor, so no watcher needs them.
_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "is_cpu", "is_quantized", "is_nested")
_METHODS = ("size", "dim", "numel", "is_contiguous")
_QUESTIONS = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in _PROPERTIES] + [getattr(torch.Tensor, name) for name in _METHODS]
)
_PROBE = (torch.empty(0),)


class Call(NamedTuple):
    """A call of a torch function that a watcher has been asked to make."""

    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Callable[[], Site]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


class WholeCall:
    """The call of a module that a watcher sees as one function, because it cannot or must not look inside."""

    __name__ = "forward"

    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        self.module = module
        self.call = self.__wrapped__ = call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and has_torch_function(_PROBE):
            return handle_torch_function(self, _PROBE, *args, **kwargs)
        return self.call(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the module is not watched."""
        return copy.deepcopy(self.call, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        """Nor is a pickle, which loads where this package is not installed."""
        return partial, (self.call,)


class Watcher(TorchFunctionMode):
    """Sends each torch function that is called inside `watching()` through `handle`."""

    def __init__(self, model: nn.Module, prefix: str = "") -> None:
        super().__init__()
        self.model = model
        self.prefix = prefix
        self._process = os.getpid()
        self._module_names = {id(module): plain_name(name, prefix) for name, module in model.named_modules()}

    def handle(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The workers of a DataLoader are forks, which never leave the block.
        if torch.compiler.is_compiling() or func in _QUESTIONS or os.getpid() != self._process:
            return func(*args, **kwargs or {})
        return self.handle(func, args, kwargs or {})

    @contextmanager
    def watching(self, *, outermost: bool = False) -> Iterator[None]:
        """`outermost` is for a block that does not nest with those of other function modes."""
        with ExitStack() as stack:
            if not _steps_are_compiled(self.model):
                for module in _closed_modules(self.model):
                    stack.enter_context(called_whole(module))
                stack.enter_context(_below_other_modes(self) if outermost else self)
            yield

    def site(self, error: BaseException | None = None) -> Site:
        """Where the running function was called, or where `error` was raised."""
        stack = list(frames(error))
        owners = (frame.f_locals.get("self") for frame, _ in stack if frame.f_code.co_varnames[:1] == ("self",))
        module = next((self._module_names[id(owner)] for owner in owners if id(owner) in self._module_names), "")
        return Site(module, line_to_show(project_lines(stack)))


def unwatched() -> AbstractContextManager[Any]:
    """No watcher sees the calls in this block, and no subclass of Tensor does. torch has no public way to that."""
    return torch._C.DisableTorchFunction()


def is_in_custom_function() -> bool:
    """Whether a method of a `torch.autograd.Function` is running.

    From torch 2.16 no frame of Python shows that for `forward`, but forward-mode gradients are off in it.
    """
    is_in_forward = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return is_in_forward or any(module_of(frame) == "torch.autograd.function" for frame, _ in frames())


def running_modules(model: nn.Module) -> list[nn.Module]:
    """The parts of the model whose `forward` is running, from the inside out."""
    parts = {id(module): module for module in model.modules()}
    owners = (frame.f_locals.get("self") for frame, _ in frames() if frame.f_code.co_name == "forward")
    return [parts[id(owner)] for owner in owners if id(owner) in parts]


def can_be_hooked(module: nn.Module) -> bool:
    """A hook would take an encoder layer off its fused kernel, and TorchScript has none."""
    return not (is_scripted(module) or isinstance(module, nn.TransformerEncoderLayer))


def function_name(function: Any) -> str:
    """`add` for torch.add, `data` for reading the property Tensor.data, and `data=` for assigning to it."""
    name = getattr(function, "__name__", "")
    if name not in ("__get__", "__set__"):
        return name
    return getattr(function.__self__, "__name__", "") + ("=" if name == "__set__" else "")


def writes_first_argument(name: str) -> bool:
    if name.endswith("__"):
        return name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__", "__ior__")
    return name.endswith("_")


def is_compiled(module: nn.Module) -> bool:
    """Whether torch.compile has taken over the module's call. torch has no public way to ask."""
    wraps_another = "_orig_mod" in dict(module.named_children())
    return wraps_another or vars(module).get("_compiled_call_impl") is not None or _steps_are_compiled(module)


@contextmanager
def _below_other_modes(mode: TorchFunctionMode) -> Iterator[None]:
    """Leaving a mode takes whichever is on top. torch has no public way to any other place on its stack."""

    def take_all() -> list[TorchFunctionMode]:
        return [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]

    def put_back(modes: list[TorchFunctionMode]) -> None:
        # That of `set_default_device` must stay the lowest.
        for each in sorted(modes, key=lambda each: not hasattr(each, "old_device")):
            torch._C._push_on_torch_function_stack(each)

    put_back([mode, *take_all()])
    try:
        yield
    finally:
        put_back([each for each in take_all() if each is not mode])


def _steps_are_compiled(module: nn.Module) -> bool:
    return vars(module).get("_compiler_ctx") is not None


def _closed_modules(module: nn.Module) -> Iterator[nn.Module]:
    takes_fast_path = isinstance(module, FAST_PATH_MODULES) and not module.training
    if takes_fast_path or is_compiled(module) or (is_scripted(module) and hasattr(module, "forward")):
        yield module
    else:
        for child in module.children():
            yield from _closed_modules(child)


@contextmanager
def called_whole(module: nn.Module) -> Iterator[None]:
    attributes = vars(module)
    name = "forward" if attributes.get("_compiled_call_impl") is None else "_compiled_call_impl"
    call = getattr(module, name)
    if isinstance(call, WholeCall):
        yield
        return
    was_own = name in attributes
    attributes[name] = whole = WholeCall(module, call)
    try:
        yield
    finally:
        if attributes.get(name) is whole:  # accelerate may have put its autocast there meanwhile
            del attributes[name]
            if was_own:
                attributes[name] = call
