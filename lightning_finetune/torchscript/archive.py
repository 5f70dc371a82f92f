"""A TorchScript module with what torch leaves out of it: real parameters, freezing, copies, pickles and hooks.

It stays a ScriptModule, so a model that holds one is traced or scripted with the archive's own code and names.
"""

import copy
import inspect
import io
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.jit import RecursiveScriptModule

from lightning_finetune.autograd.norms import is_sharded
from lightning_finetune.introspect.signatures import argument_names, script_parameters
from lightning_finetune.torchscript import access
from lightning_finetune.torchscript.archive_modes import rate_attributes
from lightning_finetune.torchscript.graphs import attribute_types, compiled_module, own_methods

_TENSOR_TYPES = {"Tensor", "Optional[Tensor]", "List[Tensor]"}
_MADE_BY_LOADING = {"_c", "_concrete_type", "_initializing", "_modules", "_parameters", "_buffers"}


class _EagerMethod:
    """A compiled method that runs op by op, as Python would run it.

    Left alone, TorchScript swaps in a fused graph after some calls. That graph rounds differently and draws other
    dropout masks, so a resumed run would part from an unbroken one.
    """

    def __init__(self, method: Any) -> None:
        self._method = method
        self.__name__ = method.name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.jit.optimized_execution(False):
            return self._method(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_method"), name)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.Signature(script_parameters(self._method))


class ArchivePart(RecursiveScriptModule):
    """A submodule of an archive. Its parent calls it from compiled code, where Python hooks cannot run."""

    # With these two unset, copies go through __reduce_ex__, which keeps parameters leaves and ties tied.
    __copy__ = None  # type: ignore[assignment]
    __deepcopy__ = None  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        code = io.BytesIO()
        access.save(torch.jit._recursive.wrap_cpp_module(_without_tensors(self)), code)
        parts = self.named_modules(remove_duplicate=False)
        return _from_code, (code.getvalue(),), {path: _state_of(part) for path, part in parts}

    def __setstate__(self, states: dict[str, dict[str, Any]]) -> None:
        for path, part in self.named_modules(remove_duplicate=False):
            for name, value in states[path].items():
                if name.endswith("_hooks"):
                    vars(part)[name].update(value)
                else:
                    setattr(part, name, value)

    @property
    def names_of_dropout_rates(self) -> set[str]:
        return rate_attributes(self)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, torch.Tensor):
            self._refresh_recurrent_weights()

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Any:
        if any(is_sharded(weight) for weight in self.parameters(recurse=False)):
            self._apply_to_shards(fn, recurse)
        else:
            super()._apply(fn, recurse)
        self._refresh_recurrent_weights()
        return self

    @torch.no_grad()
    def _apply_to_shards(self, fn: Callable[..., Any], recurse: bool) -> None:
        """torch moves a sharded parameter by swapping it in place, which fails while compiled code holds it too."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        for name, weight in list(self.named_parameters(recurse=False)):
            if (moved := fn(weight)) is not weight:
                setattr(self, name, nn.Parameter(moved, weight.requires_grad))
        for name, buffer in list(self.named_buffers(recurse=False)):
            setattr(self, name, fn(buffer))

    def _refresh_recurrent_weights(self) -> None:
        # A scripted RNN computes with a list of its parameters, which must follow when one is replaced.
        compiled = compiled_module(self)
        if compiled.hasattr("_flat_weights") and compiled.hasattr("_flat_weights_names"):
            compiled.setattr("_flat_weights", [getattr(self, name) for name in compiled.getattr("_flat_weights_names")])


class ArchiveModule(ArchivePart):
    """What `load_torchscript` returns."""

    @property
    def input_names(self) -> list[str]:
        """The names of `forward`'s arguments, in order."""
        return argument_names(self)


def _restore_module_methods() -> None:
    """Give back the methods of nn.Module that ScriptModule replaces by an error."""
    for name, method in vars(nn.Module).items():
        if getattr(vars(RecursiveScriptModule).get(name), "__name__", None) == "fail":
            runs_in_call = name.startswith(("register_forward", "register_backward", "register_full_backward"))
            setattr(ArchiveModule if runs_in_call else ArchivePart, name, method)


_restore_module_methods()


def as_archive_module(loaded: Any) -> ArchiveModule:
    """Turn a freshly loaded ScriptModule into an ArchiveModule, in place."""
    tied: dict[tuple[Any, ...], torch.Tensor] = {}
    for part in loaded.modules():
        object.__setattr__(part, "__class__", ArchiveModule if part is loaded else ArchivePart)
        vars(part).update({name: _EagerMethod(method) for name, method in own_methods(part).items()})
        for name, tensor in list(part.named_parameters(recurse=False, remove_duplicate=False)):
            # Changing the class, rather than making a new Parameter, keeps other attributes that hold this tensor.
            tensor.__class__ = nn.Parameter
            setattr(part, name, tied.setdefault(_memory_of(tensor), tensor))
    return loaded


def _memory_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.layout != torch.strided or not tensor.data_ptr():
        return (id(tensor),)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _tensor_attributes(part: Any) -> dict[str, Any]:
    return {name: getattr(part, name) for name, kind in attribute_types(part).items() if kind in _TENSOR_TYPES}


def _without_tensors(part: Any) -> Any:
    """A copy of the compiled module that is small to save: its code and settings, with empty tensors."""
    skeleton = copy.copy(compiled_module(part))
    if not skeleton._has_method("__setstate__"):  # That method may compute with the tensors.
        for name, value in _tensor_attributes(part).items():
            skeleton.setattr(name, [] if isinstance(value, list) else torch.empty(0))
    for name, child in part.named_children():
        skeleton.setattr(name, _without_tensors(child))
    return skeleton


def _state_of(part: Any) -> dict[str, Any]:
    """What the saved code lacks: the tensors, and the hooks and attributes that Python added."""
    state = {
        name: value
        for name, value in vars(part).items()
        if name not in _MADE_BY_LOADING and not isinstance(value, _EagerMethod | torch.ScriptMethod)
    }
    for name in ("_forward_hooks", "_forward_pre_hooks"):
        state[name] = {key: hook for key, hook in state[name].items() if not isinstance(hook, torch.jit.ScriptFunction)}
    return state | _tensor_attributes(part)


def _from_code(code: bytes) -> ArchiveModule:
    # Pickles name this function.
    with torch.inference_mode(False):
        return as_archive_module(access.load(io.BytesIO(code)))
