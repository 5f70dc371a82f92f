"""Private copies of a model to export: plain, whole, on the CPU, in eval mode and in at least single precision.

`copy.deepcopy` will not do. It refuses cached results of a forward pass, sharded modules and open files, and it leaves
a lambda pointing at the original.
"""

import copy
import functools
import inspect
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, nullcontext, suppress
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_finetune.autograd.norms import is_sharded
from lightning_finetune.errors import ExportError
from lightning_finetune.export.tracing.capture import reloaded
from lightning_finetune.introspect.nested import tensors_in
from lightning_finetune.introspect.signatures import is_scripted
from lightning_finetune.unpadding import remove_unpadding

# Hooks and state from these packages serve training, and are no part of what the model computes.
_TRAINING_PACKAGES = (
    "torch.distributed.",
    *(f"lightning_finetune.{name}." for name in ("audit", "autograd", "callbacks", "module")),
)
_IMMUTABLE = {type(None), bool, int, float, str, torch.dtype}
Shares = Callable[[Any], bool]
Returned = TypeVar("Returned")
_FEWEST_ELEMENTS_TO_SHARE = 2**16


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def plain_tensor(tensor: Tensor) -> Tensor:
    """A copy on the CPU with no history, and with half precision widened."""
    return tensor.detach().to("cpu", widened(tensor.dtype), copy=True)


def copy_model(
    model: nn.Module, shares: Shares = lambda _: False, whole_tensors: Mapping[int, Tensor] | None = None
) -> nn.Module:
    """Copy a model with its modes. The copy has the very memory of each tensor and TorchScript module that `shares`.

    `whole_tensors` gives the gathered value of each sharded tensor, by its id.
    """
    with torch.inference_mode(False):
        return _Copier(model, whole_tensors or {}, shares).copy(model)


def _unwrapped(module: nn.Module) -> nn.Module:
    """The module inside the wrappers of `torch.compile` and of data parallelism."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    inner = module._modules.get("_orig_mod") if isinstance(module._modules, dict) else None
    return module if inner is None else _unwrapped(inner)


def _serves_training(value: Any) -> bool:
    if isinstance(value, functools.partial):
        return _serves_training(value.func)
    owner = type(value.__self__) if isinstance(value, types.MethodType) else value
    return str(getattr(owner, "__module__", "")).startswith(_TRAINING_PACKAGES)


def _is_mutable(value: Any) -> bool:
    return isinstance(value, list | dict | set) or (hasattr(value, "__dict__") and not inspect.isroutine(value))


def _contents(value: Any) -> Iterable[Any]:
    """What a container or a function holds."""
    if isinstance(value, list | tuple | dict):
        return value.values() if isinstance(value, dict) else value
    if isinstance(value, types.FunctionType):
        return value.__closure__, value.__defaults__, value.__kwdefaults__
    if isinstance(value, types.MethodType):
        return (value.__self__,)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.CellType):
        with suppress(ValueError):  # An empty cell.
            return (value.cell_contents,)
    return ()


class _Copier:
    def __init__(self, model: nn.Module, whole_tensors: Mapping[int, Tensor], shares: Shares) -> None:
        self._model, self._whole_tensors, self._shares = model, whole_tensors, shares
        self._memo: dict[int, Any] = {}
        self._originals: list[Any] = []  # Kept alive, so that no other object takes an id that the memo knows.

    @functools.cached_property
    def _state(self) -> set[int]:
        attributes = (value for part in self._model.modules() for value in vars(part).values())
        return {id(value) for value in chain(filter(_is_mutable, attributes), self._model.buffers())}

    def copy(self, value: Any) -> Any:
        if type(value) in _IMMUTABLE:
            return value
        if id(value) not in self._memo:
            self._memo[id(value)] = self._new(value)
            self._originals.append(value)
        return self._memo[id(value)]

    def _new(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if type(value) in (dict, OrderedDict, set) and not value:
            return type(value)()
        if type(value) in (list, tuple):
            return type(value)(map(self.copy, value))
        if type(value) in (dict, OrderedDict):
            return type(value)((key, self.copy(item)) for key, item in value.items())
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.CellType):
            cell = self._memo[id(value)] = types.CellType()  # Known first, as a function may hold itself.
            cell.cell_contents = self.copy(value.cell_contents)
            return cell
        if type(value) is functools.partial:
            return functools.partial(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        memo = dict(self._memo)
        try:
            duplicate = copy.deepcopy(value, memo)
        except Exception:  # Such as a lock or an open file, which the copy can share.
            return value
        self._originals += memo.pop(id(memo), [])  # deepcopy's own such list, under an id that will be free again.
        self._memo = memo
        return duplicate

    def _tensor(self, tensor: Tensor) -> Tensor:
        whole = self._whole_tensors.get(id(tensor), tensor)
        if nn.parameter.is_lazy(whole):
            raise ExportError("The model has lazy parameters with no shape yet. Call it once before you export it.")
        if whole.is_meta:
            raise ExportError("The model has tensors on the meta device, which hold no values. Load its weights first.")
        if is_sharded(whole):
            raise ExportError(
                "The model is sharded, so this process holds only a part of its weights.\n"
                "Use the Export callback, which gathers them from all ranks."
            )
        values = whole.data if self._shares(whole) else plain_tensor(whole)
        return nn.Parameter(values, requires_grad=tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values

    def _leads_to_model(self, value: Any, seen: set[int]) -> bool:
        if isinstance(value, nn.Module | nn.Parameter) or id(value) in self._state:
            return True
        if id(value) in seen:
            return False
        seen.add(id(value))
        return any(self._leads_to_model(item, seen) for item in _contents(value))

    def _function(self, function: types.FunctionType) -> Any:
        """The function, or a twin whose closure and defaults hold the copy's modules, weights and attributes."""
        if hasattr(function, "_torchdynamo_orig_callable"):
            return self.copy(function._torchdynamo_orig_callable)
        if not self._leads_to_model(function, set()):
            return function

        def moved(value: Any) -> Any:
            return self.copy(value) if self._leads_to_model(value, set()) else value

        defaults, cells = (tuple(map(moved, held or ())) for held in (function.__defaults__, function.__closure__))
        twin = types.FunctionType(function.__code__, function.__globals__, None, defaults, cells)
        twin.__kwdefaults__ = {name: moved(value) for name, value in (function.__kwdefaults__ or {}).items()}
        return functools.update_wrapper(twin, function)

    def _module(self, module: nn.Module) -> nn.Module:
        if (inner := _unwrapped(module)) is not module:
            return self.copy(inner)
        if is_scripted(module):
            return module if self._shares(module) else self._scripted(module)
        # Sharding swaps in a subclass of the model's class.
        kind = next(base for base in type(module).__mro__ if not _is_sharding_class(base))
        if vars(module).get("_trainer") is not None:
            # With no Trainer these would read 0, and a schedule in forward would be back at its start.
            progress = {name: getattr(module, name) for name in ("current_epoch", "global_step") if hasattr(kind, name)}
            kind = type(kind.__name__, (kind,), {**progress, "__module__": kind.__module__})
        duplicate: nn.Module = object.__new__(kind)
        self._memo[id(module)] = duplicate
        state = vars(duplicate)
        # Weights and children come first, so that other attributes that hold them find their copies.
        for name in dict.fromkeys(["_parameters", "_buffers", "_modules", *vars(module)]):
            value = vars(module)[name]
            if name in ("_trainer", "_fabric", "_compiled_call_impl"):
                state[name] = None
            elif name == "_dtype" and isinstance(value, torch.dtype):  # A LightningModule's `dtype`.
                state[name] = widened(value)
            elif name in ("_backward_hooks", "_backward_pre_hooks"):
                state[name] = OrderedDict()
            elif name.endswith("_hooks") and isinstance(value, dict):
                hooks = (key for key in value if not _serves_training(value[key]))
                state[name] = OrderedDict((key, self.copy(value[key])) for key in hooks)
            elif not (name.startswith("__composable_api") or _serves_training(value)):
                state[name] = self.copy(value)
        if hasattr(kind, "_jit_is_scripting"):  # Else a LightningModule's `trainer` raises when TorchScript looks.
            state["_jit_is_scripting"] = True
        _use_torch_kernels(duplicate)
        return duplicate

    def _scripted(self, module: nn.Module) -> nn.Module:
        # Saving a compiled module with sharded weights would crash the process, so the whole ones stand in.
        with ExitStack() as afterwards:
            for part in module.modules():
                for name, weight in list(part.named_parameters(recurse=False, remove_duplicate=False)):
                    if is_sharded(weight):
                        afterwards.callback(setattr, part, name, weight)
                        setattr(part, name, self.copy(weight))
            duplicate = self._memo[id(module)] = reloaded(module)
        for name in ("_forward_hooks", "_forward_pre_hooks"):
            for key, hook in getattr(module, name).items():
                if not (isinstance(hook, torch.jit.ScriptFunction) or _serves_training(hook)):
                    getattr(duplicate, name)[key] = self.copy(hook)
        for listing in (nn.Module.named_parameters, nn.Module.named_buffers):
            copies = dict(listing(duplicate, remove_duplicate=False))
            for name, tensor in listing(module, remove_duplicate=False):
                if (dtype := widened(copies[name].dtype)) != copies[name].dtype:
                    copies[name].data = copies[name].data.to(dtype)
                self._memo.setdefault(id(tensor), copies[name])
        return duplicate


def _is_sharding_class(kind: type) -> bool:
    return any(base.__name__ == "FSDPModule" for base in kind.__mro__)


def _use_torch_kernels(module: nn.Module) -> None:
    """Take out transformers' accelerator kernels, which no file can hold. Its own calls for this may fetch code."""
    state = vars(module)
    if state.pop("_kernel_repo", None) is not None:
        state.pop("forward", None)
    if state.get("_use_kernels"):  # Else `eval` would swap them in again.
        state.update(_use_kernels=False, _kernels_mode=None)
    attention = str(getattr(state.get("config"), "_attn_implementation", None))
    needs_accelerator = any(mark in attention for mark in ("flash", "flex_attention", "/"))  # "/" names a hub's kernel.
    if hasattr(type(module), "_supports_sdpa") and needs_accelerator:
        state["config"]._attn_implementation = "sdpa" if module._supports_sdpa else "eager"


class _SharedWeightWritten(BaseException):
    """No Exception, so that a model's `except` cannot hide it."""


class OperatorWatch(TorchDispatchMode):
    """Shows each operator to `look` before it runs, without the seconds that torch's modes spend on imports."""

    def __init__(self, look: Callable[[Any, Any, dict[str, Any]], None]) -> None:
        super().__init__()
        self._look = look

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._look(func._schema, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def _address(tensor: Tensor) -> int:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return tensor.untyped_storage().data_ptr() if is_dense else 0


def _in_eval_mode(model: nn.Module) -> nn.Module:
    model.eval()  # An override of `train` may return nothing.
    return model


class ModelCopies:
    """As many fresh copies as an export needs, for the memory of none: they share its large weights.

    A model that writes into its weights gets copies that own theirs.
    """

    def __init__(self, model: nn.Module) -> None:
        self._may_share = True
        self._shared: set[int] = set()
        self.untouched = self._guarded(_in_eval_mode, lambda: remove_unpadding(copy_model(model, self._shares)))
        """A copy that is never run."""

    def fresh(self) -> nn.Module:
        """A copy that no call has changed. Call it only on inputs that `run` has shown to leave the weights alone."""
        return copy_model(self.untouched, self._shares)

    def run(self, action: Callable[[nn.Module], Returned]) -> Returned:
        """Use a fresh copy."""

        def shares(value: Any) -> bool:
            # Copying a TorchScript module takes long, and only a capture changes one.
            return isinstance(value, nn.Module) or self._shares(value)

        return self._guarded(action, lambda: copy_model(self.untouched, shares))

    def _guarded(self, action: Callable[[nn.Module], Returned], new_copy: Callable[[], nn.Module]) -> Returned:
        model = new_copy()
        with suppress(_SharedWeightWritten), OperatorWatch(self._stop_a_write) if self._shared else nullcontext():
            return action(model)
        self._may_share, self._shared = False, set()
        return action(new_copy())

    def _stop_a_write(self, schema: Any, args: Any, kwargs: dict[str, Any]) -> None:
        for position, argument in enumerate(schema.arguments) if schema.is_mutable else ():
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            if is_written and not self._shared.isdisjoint(map(_address, tensors_in(value))):
                raise _SharedWeightWritten

    def _shares(self, tensor: Any) -> bool:
        # Batch norm and the like write into buffers without declaring it, so only parameters are shared.
        is_candidate = self._may_share and type(tensor) is nn.Parameter and tensor.numel() >= _FEWEST_ELEMENTS_TO_SHARE
        if not is_candidate or not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_inference():
            return False
        # A file would get the whole storage of which the tensor is a part.
        if tensor.dtype != widened(tensor.dtype) or tensor.untyped_storage().nbytes() != tensor.nbytes:
            return False
        self._shared.add(_address(tensor))
        return True
