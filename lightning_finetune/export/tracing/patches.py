"""Changes, in force only while a trace runs, that make it record what it would get wrong or refuse."""

import builtins
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.function import Function, FunctionCtx
from torch.overrides import TorchFunctionMode

from lightning_finetune.torchscript.access import is_tracing

Namespace = dict[str, Any]
_NOT_MODEL_CODE = {"torch", "numpy", "scipy", "sympy", *sys.stdlib_module_names} - {"__main__"}
_BOUND = {MethodType, BuiltinMethodType}  # `Function.apply` is written in C in torch 2.16.
_OUT_OF_PLACE = {
    **{f"__i{word}__": f"__{word}__" for word in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")},
    **{f"{word}_": word for word in ("add", "sub", "mul", "div", "floor_divide", "remainder", "pow")},
    "__idiv__": "__truediv__",
}
_TAKE_SCALAR_LAST = {
    *("full", "full_like", "new_full", "fill_", "masked_fill", "masked_fill_", "index_fill", "index_fill_"),
    *("eq", "ne", "__eq__", "__ne__"),
}


class ListOfTensor(list[Any]):
    """What `tolist` returns in a trace: the list, and the tensor to use if it is turned back into one."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.tolist())
        self.tensor = tensor
        self.was_opened = self.was_turned_back = False

    def turn_back(self) -> Tensor:
        self.was_turned_back = True
        return self.tensor


def _noting_use(name: str) -> Callable[..., Any]:
    def method(self: ListOfTensor, *args: Any) -> Any:
        self.was_opened = True
        return getattr(list, name)(self, *args)

    return method


for _name in ("__iter__", "__reversed__", "__getitem__", "__contains__", "__len__", "__eq__", "count", "index"):
    setattr(ListOfTensor, _name, _noting_use(_name))


class TracePatches(TorchFunctionMode):
    """Rewrites single calls. With `keep_numbers`, `item()` stays a tensor, as sizes do in every trace."""

    def __init__(self, *, keep_numbers: bool) -> None:
        super().__init__()
        self._keep_numbers = keep_numbers
        # The tensors that stand for Python numbers. Holding them keeps their ids from being used again.
        self._numbers: dict[int, Tensor] = {}
        self._arrays: dict[int, tuple[Any, Any, Tensor]] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in ("scatter", "scatter_"):
            return _scatter(func, args, kwargs)
        if name in _TAKE_SCALAR_LAST:
            args, kwargs = _without_bool_scalar(name, args, kwargs)
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()  # A trace loses sight of `.data`.
        if name == "numpy":
            array = func(*args, **kwargs)
            self._arrays[id(array)] = array, array.copy(), args[0]
            return array
        if name == "tolist" and args[0].dim() > 0:
            return ListOfTensor(args[0])
        if name in ("tensor", "as_tensor") and args and (source := self._tensor_behind(args[0])) is not None:
            return source.to(kwargs.get("dtype") or source.dtype, copy=True)
        if name == "item" and self._keep_numbers:
            return self._as_number(args[0].reshape(()))
        if name in _OUT_OF_PLACE and id(args[0]) in self._numbers:
            # `n += 1` makes a new int, but would change a traced size under all of its names.
            func = getattr(Tensor, _OUT_OF_PLACE[name])
        result = func(*args, **kwargs)
        tensors = [value for value in args if isinstance(value, Tensor)]
        if isinstance(result, torch.Size):
            for size in result:
                self._as_number(size)
        elif name in ("size", "numel") or (tensors and all(id(tensor) in self._numbers for tensor in tensors)):
            self._as_number(result)
        return result

    def _as_number(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.dim() == 0:
            self._numbers[id(value)] = value
        return value

    def _tensor_behind(self, data: Any) -> Tensor | None:
        if isinstance(data, ListOfTensor) and list.__eq__(data, data.tensor.tolist()):
            return data.turn_back()
        if id(data) in self._arrays:
            array, at_first, tensor = self._arrays[id(data)]
            return tensor if (array == at_first).all() else None
        return data if id(data) in self._numbers else None


def _without_bool_scalar(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Pass True and False as 1 and 0: TorchScript finds no operator that takes a bool for a number."""
    keyword = next((key for key in ("value", "fill_value", "other") if key in kwargs), None)
    value = args[-1] if keyword is None else kwargs[keyword]
    if not isinstance(value, bool):
        return args, kwargs
    if name == "full" and kwargs.get("dtype") is None:
        kwargs = {**kwargs, "dtype": torch.bool}
    return ((*args[:-1], int(value)), kwargs) if keyword is None else (args, {**kwargs, keyword: int(value)})


def _scatter(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Scatter a single value as a tensor of the index's shape: TorchScript mistakes or rejects the other forms."""
    given = {**dict(zip(("input", "dim", "index", "src"), args, strict=False)), **kwargs}
    value: Any = given.get("value", given.get("src"))
    if "reduce" in given or (isinstance(value, Tensor) and value.dim() > 0):
        return func(*args, **kwargs)
    target, index = given["input"], given["index"]
    if isinstance(value, Tensor):
        source = value.to(target.dtype).expand_as(index)
    else:
        source = torch.full_like(index, int(value) if isinstance(value, bool) else value, dtype=target.dtype)
    return func(target, given["dim"], index, source)


def _is_apply(value: Any) -> bool:
    owner = value.__self__ if type(value) in _BOUND else None
    return isinstance(owner, type) and issubclass(owner, Function) and value.__name__ == "apply"


def modules_with_aliases() -> list[Namespace]:
    """Those with a name like `swish = Swish.apply`. Finding them takes longer than a small trace."""
    return [
        namespace
        for namespace in _imported_namespaces()
        if not _BOUND.isdisjoint(map(type, namespace.values())) and any(map(_is_apply, namespace.values()))
    ]


@contextmanager
def autograd_functions_inlined(model: nn.Module, with_aliases: Iterable[Namespace]) -> Iterator[None]:
    """Trace the `forward` of each `autograd.Function`. The call itself would be Python, which cannot be saved."""
    original = vars(Function)["apply"]

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            return original.__get__(None, cls)(*args, **kwargs)
        if cls.setup_context is not Function.setup_context:
            return cls.forward(*args, **kwargs)
        context: Any = FunctionCtx()
        context.needs_input_grad = (False,) * len(args)
        return cls.forward(context, *args, **kwargs)

    # An alias is bound to the original.
    aliases = [
        (namespace, {name: MethodType(apply, value.__self__) for name, value in namespace.items() if _is_apply(value)})
        for namespace in (*with_aliases, *_own_namespaces(model))
    ]
    with mock.patch.object(Function, "apply", classmethod(apply)), names_replaced(aliases):
        yield


def namespaces_of(model: nn.Module) -> list[Namespace]:
    """Where the model's code may keep a name for a function: its attributes, and the modules of any other package."""
    return [*_imported_namespaces(), *_own_namespaces(model)]


def _imported_namespaces() -> list[Namespace]:
    return [
        vars(module)
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType) and name.partition(".")[0] not in _NOT_MODEL_CODE
    ]


def _own_namespaces(model: nn.Module) -> Iterator[Namespace]:
    for part in model.modules():
        yield from (vars(part), getattr(vars(type(part)).get("forward"), "__globals__", {}))


@contextmanager
def names_replaced(replacements: Iterable[tuple[dict[str, Any], Mapping[str, Any]]]) -> Iterator[None]:
    """Bind names in modules' global namespaces for the length of the block."""
    with ExitStack() as stack:
        for namespace, names in replacements:
            stack.callback(namespace.update, {name: namespace[name] for name in names if name in namespace})
            for new_name in [name for name in names if name not in namespace]:
                stack.callback(namespace.pop, new_name)
            namespace.update(names)
        yield


def _is_traced(value: Any) -> bool:
    return isinstance(value, Tensor) and is_tracing()


def _len(value: Any) -> Any:
    return value.size(0) if isinstance(value, Tensor) and value.dim() > 0 else len(value)


def _number_type(builtin: type, dtype: torch.dtype, symbolic: Callable[[Any], Any]) -> type:
    """A stand-in for `int` or `float` that keeps a captured number open, and still works in `isinstance`."""

    class Meta(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, builtin)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and _is_traced(args[0]):
                return args[0].reshape(()).to(dtype)
            if len(args) == 1 and isinstance(args[0], Tensor | torch.SymInt | torch.SymFloat):
                return symbolic(args[0].item() if isinstance(args[0], Tensor) else args[0])
            return builtin(*args, **kwargs)

    return Meta(builtin.__name__, (builtin,), {})


def _extreme(builtin: Callable[..., Any], pairwise: Callable[..., Tensor]) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], ListOfTensor) and not kwargs:
            return getattr(args[0].turn_back(), builtin.__name__)()
        if len(args) > 1 and any(map(_is_traced, args)) and not kwargs:
            return functools.reduce(pairwise, (each if _is_traced(each) else torch.tensor(each) for each in args))
        return getattr(builtins, builtin.__name__)(*args, **kwargs)  # torch.export puts its own there.

    return extreme


def builtins_following_tensors(namespaces: Iterable[dict[str, Any]]) -> AbstractContextManager[None]:
    """Give modules versions of `len`, `int`, `float`, `min` and `max` that a trace and torch.export can follow."""
    versions = {
        "len": _len,
        "int": _number_type(int, torch.int64, torch.sym_int),
        "float": _number_type(float, torch.float32, torch.sym_float),
        "min": _extreme(min, torch.minimum),
        "max": _extreme(max, torch.maximum),
    }
    return names_replaced(
        (namespace, {name: versions[name] for name in versions if name not in namespace}) for namespace in namespaces
    )
