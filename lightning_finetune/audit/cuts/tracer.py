"""Following values through a step, to tell a weight that is cut off from the loss from one that it does not need.

A cut is a function whose input has a gradient and whose output has none. Each tensor is marked with the cuts that its
value came through. The marks on the loss then say which weights shaped it without being able to learn.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from itertools import pairwise, takewhile
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from lightning_finetune.audit.cuts.kept import KeptTensor, view_fault
from lightning_finetune.audit.data_flow import DataFlow
from lightning_finetune.audit.findings import STALE_TENSOR, Fault
from lightning_finetune.autograd.graphs import cut_inside, graph_ends, leaves
from lightning_finetune.autograd.inference_tensors import CACHE_SOURCES
from lightning_finetune.autograd.memory import memory_of
from lightning_finetune.autograd.parameters import plain_name
from lightning_finetune.autograd.watching import (
    Call,
    Watcher,
    WholeCall,
    function_name,
    is_in_custom_function,
    writes_first_argument,
)
from lightning_finetune.introspect.nested import tensors_in
from lightning_finetune.introspect.signatures import is_scripted
from lightning_finetune.introspect.sites import FRAMEWORKS, Line, Site, frames, module_of, project_lines

NO_GRAD, INFERENCE_MODE, CHECKPOINT, CACHE = "torch.no_grad()", "torch.inference_mode()", "checkpoint", "cache"
SCRIPT = "TorchScript"

_DECORATORS = "torch.utils._contextlib"
_COMPILED_GRAPHS = "torch._functorch._aot_autograd.runtime_wrappers"

# Their results leave torch, so no mark can follow them.
_ESCAPES = frozenset({"item", "tolist", "numpy", "__float__", "__int__", "__array__"})
# Their results do not depend on the value of the first argument; nor do those of `new_*` and `*_like`.
_VALUE_FREE = frozenset({"grad", "_grad", "_base", "new"})


@dataclass(eq=False)
class Cut:
    kind: str
    """One of the constants above, or the name of the function."""
    site: Site
    sources: list[Tensor | Node]
    names: tuple[str, ...] = ()
    """Weights that are known by name alone, because an earlier call used them."""
    switch: Line | None = None
    """Where gradients were switched off, if that was seen."""
    is_in_function: bool = False
    """In a custom autograd function, whose backward pass may reach weights that the graph does not show."""


class CutTracer(Watcher):
    """Records the cuts of one step, and which of the `kept` tensors it reads.

    `run` makes each call, and `report` gets a fault that cannot wait for the loss.

    Attributes:
        carried: The cuts behind tensors that an earlier tracer saw made.
        is_idle: It lets calls pass until one takes a trainable tensor, since what comes before is the loading of data.
    """

    def __init__(
        self,
        model: nn.Module,
        prefix: str,
        kept: dict[int, KeptTensor],
        batch: Any,
        run: Callable[[Call], Any],
        report: Callable[[Fault], None],
    ) -> None:
        super().__init__(model, prefix)
        self.kept, self._run, self._report = kept, run, report
        self.carried = WeakIdKeyDictionary()
        self.is_idle = False
        self._switch: Line | None = None
        self.data = DataFlow(batch, kept)
        self._writes: list[tuple[str, int, list[Tensor | Node]]] = []  # a parameter, and a value's mark and graph
        self._names_by_memory: dict[int | None, str] = {}
        self._events: list[Cut | KeptTensor] = []
        self._marks = WeakIdKeyDictionary()  # tensor -> one bit for each of the events
        self._bits: dict[Any, int] = {}
        self._escaped = 0
        self._escaped_before = WeakIdKeyDictionary()  # tensor -> what had left torch when it was computed
        self._overwritten = WeakIdKeyDictionary()  # storage -> the mark of what was copied over it
        self._by_memory = WeakIdKeyDictionary()  # storage -> the mark and the graph of what was put there
        self._parameters: dict[int, tuple[str | None, Tensor]] = {}
        self._learn_names()

    def name_of(self, tensor: Tensor) -> str | None:
        """The name of one of the model's parameters, or None."""
        return self._parameters.get(id(tensor), (None,))[0]

    def events_behind(self, loss: Tensor) -> list[Cut | KeptTensor]:
        """The cuts and kept tensors that the value of the loss came through, or may have."""
        if loss not in self._marks:
            return self._decode(self._mark_of_newcomer(loss) | self._escaped)
        return self._decode(self._marks[loss] | self._escaped_before.get(loss, 0))

    def events_in_weights(self) -> list[Cut | KeptTensor]:
        """Those behind the values that the step has copied over tensors such as a teacher's weights."""
        return self._decode(reduce(or_, self._overwritten.values(), 0))

    def names_behind(self, cut: Cut, seen: set[Node]) -> list[str]:
        """The parameters that the cut takes off the graph, but for those behind nodes in `seen`."""
        names = (self.name_of(leaf) for leaf in leaves(cut.sources, seen))
        return [*cut.names, *filter(None, names)]

    def weights_cut_from(self, tensor: Tensor) -> set[str]:
        """The parameters that shaped its value through a cut."""
        seen: set[Node] = set()
        cuts = (event for event in self.events_behind(tensor) if isinstance(event, Cut))
        return {name for cut in cuts for name in self.names_behind(cut, seen)}

    def followers(self) -> set[str]:
        """The parameters into which the step wrote a value that comes from other parameters, such as their average."""
        found = set()
        for name, mark, ends in self._writes:
            if name not in found:
                cuts = [event for event in self._decode(mark) if isinstance(event, Cut)]
                sources = leaves([*ends, *(end for cut in cuts for end in cut.sources)], set())
                if any(self.name_of(source) not in (None, name) for source in sources):
                    found.add(name)
        return found

    def note_caches(self) -> None:
        """After a call without gradients, remember which weights the tensors that outlive it came from."""
        for tensor, mark in [item for item in self._marks.items() if item[1]]:
            cuts = [event for event in self._decode(mark) if isinstance(event, Cut)]
            if names := {name for cut in cuts for name in self.names_behind(cut, set())}:
                CACHE_SOURCES[tensor] = tuple(sorted(names))

    def carry_over(self) -> None:
        """Add the cuts behind the tensors that live on to `carried`, with names in place of their graphs."""

        @cache
        def by_name(cut: Cut) -> Cut:
            return replace(cut, sources=[], names=tuple(sorted(set(self.names_behind(cut, set())))))

        for tensor, mark in [item for item in self._marks.items() if item[1]]:
            cuts = (by_name(event) for event in self._decode(mark) if isinstance(event, Cut))
            self.carried[tensor] = {(cut.kind, cut.site, cut.names): cut for cut in cuts}

    def handle(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = function_name(function)
        inputs = _value_inputs(function, name, args, kwargs)
        if name == "_set_grad_enabled" and args[0] != torch.is_grad_enabled():
            self._switch = None if args[0] else _running_switch()
        if self.is_idle:
            if not isinstance(function, WholeCall) and not any(t.requires_grad or t in self.carried for t in inputs):
                return function(*args, **kwargs)
            self.is_idle = False
        mark = 0
        for tensor in inputs:
            mark |= self._mark_of(tensor)
        attached = [tensor for tensor in inputs if tensor.requires_grad]
        sources = graph_ends(attached) if name == "detach_" else None
        if (name == "data=" or writes_first_argument(name)) and args:
            self._note_write(tensors_in(args[0]), tensors_in((args[1:], kwargs)))
        result = self._run(Call(function, name, args, kwargs, self.site))

        if name in ("copy_", "data=") and len(args) > 1 and isinstance(args[1], Tensor):
            self._note_overwrite(name, args[0], args[1])
        outputs = tensors_in(result)
        if writes_first_argument(name) and args:
            written = tensors_in(args[0])
            for tensor in written:
                CACHE_SOURCES.pop(tensor, None)
            outputs += written + [tensor._base for tensor in written if tensor._base is not None]
        outputs = [tensor for tensor in outputs if self.name_of(tensor) is None]
        escapes = name in _ESCAPES and any(tensor.is_floating_point() for tensor in inputs)
        if not outputs and not escapes:
            return result
        self.data.follow(name, inputs, outputs)
        if attached and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in outputs)):
            mark |= self._cut(name, sources or graph_ends(attached))
        is_script = isinstance(function, WholeCall) and is_scripted(function.module) and torch.is_grad_enabled()
        if is_script and (outside := cut_inside(function, args, kwargs, result)):  # type: ignore[arg-type]
            mark |= self._cut(SCRIPT, graph_ends(outside))
        if escapes:
            self._escaped |= mark
        for tensor in outputs:
            self._marks[tensor] = self._marks.get(tensor, 0) | mark
            if self._escaped:
                self._escaped_before[tensor] = self._escaped
            if memory_of(tensor) and (mark or tensor.requires_grad):
                self._by_memory[tensor.untyped_storage()] = (mark, graph_ends([tensor] if tensor.requires_grad else []))
        return result

    def _mark_of(self, tensor: Tensor) -> int:
        if isinstance(tensor, nn.Parameter) and id(tensor) not in self._parameters:
            self._learn_names()  # FSDP puts other objects in place for the time of a call
            self._parameters.setdefault(id(tensor), (None, tensor))
        if self.name_of(tensor) is not None:
            return self._overwritten.get(tensor.untyped_storage(), 0) if memory_of(tensor) else 0
        mark = self._marks[tensor] if tensor in self._marks else self._mark_of_newcomer(tensor)
        if kept := self.kept.get(id(tensor)):
            if torch.is_grad_enabled() and (fault := view_fault(tensor)):
                message = (
                    f"'{kept.path}' keeps a view of a trainable weight: {fault}.\n"
                    "Keep the parameter itself, and take the view inside forward."
                )
                self._report(Fault(STALE_TENSOR, message))
            mark |= self._bit(id(tensor), lambda: kept)
        if names := CACHE_SOURCES.get(tensor):
            mark |= self._bit((CACHE, names), lambda: Cut(CACHE, self.site(), [], names))
        return mark

    def _mark_of_newcomer(self, tensor: Tensor) -> int:
        """For a tensor that no function of this step has returned."""
        if cuts := self.carried.get(tensor):
            return reduce(or_, (self._bit(key, partial(replace, cut)) for key, cut in cuts.items()))
        # Constructors such as nn.Parameter(x) cannot be watched, but their result shares the memory of x.
        if memory_of(tensor) and (origin := self._by_memory.get(tensor.untyped_storage())):
            mark, ends = origin
            return mark | (self._cut(type(tensor).__name__, ends) if ends and tensor.is_leaf else 0)
        is_old = tensor.is_inference() and not torch.is_inference_mode_enabled() and tensor.is_floating_point()
        if is_old and id(tensor) not in self.kept and (holder := self.site().module):
            # No attribute shows it, so it is a cache in a closure or a global.
            return self._bit(id(tensor), lambda: KeptTensor(holder, "", tensor))
        return 0

    def _note_write(self, targets: list[Tensor], values: list[Tensor]) -> None:
        for target in targets:
            if name := self.name_of(target) or self._names_by_memory.get(memory_of(target)):
                mark = reduce(or_, (self._marks.get(value, 0) for value in values), 0)
                self._writes.append((name, mark, graph_ends(value for value in values if value.requires_grad)))

    def _note_overwrite(self, name: str, target: Tensor, value: Tensor) -> None:
        """The only way for a parameter to carry a mark is `weight.data = value` or `weight.copy_(value)`."""
        if not is_lazy(value) and memory_of(target):
            is_cut = value.requires_grad and (name == "data=" or not torch.is_grad_enabled())
            cut = self._cut(name, graph_ends([value])) if is_cut else 0
            self._overwritten[target.untyped_storage()] = self._mark_of(value) | cut

    def _cut(self, name: str, sources: list[Tensor | Node]) -> int:
        is_in_function = not self._switch and is_in_custom_function()
        if is_in_function and _is_inside(_COMPILED_GRAPHS):
            return 0  # all of it runs without gradients, and it has its own backward pass
        if torch.is_grad_enabled():
            kind = name
        elif torch.is_inference_mode_enabled():
            kind = INFERENCE_MODE
        else:
            kind = CHECKPOINT if is_in_function and _is_inside("torch.utils.checkpoint") else NO_GRAD

        def make() -> Cut:
            switch = (self._switch or _running_decorator()) if kind in (NO_GRAD, INFERENCE_MODE) else None
            return Cut(kind, self.site(), sources, (), switch, is_in_function)

        return self._bit((kind, *map(id, sources)), make)

    def _bit(self, key: Any, make: Callable[[], Cut | KeptTensor]) -> int:
        if key not in self._bits:
            self._bits[key] = 1 << len(self._events)
            self._events.append(make())
        return self._bits[key]

    def _decode(self, mark: int) -> list[Cut | KeptTensor]:
        return [event for index, event in enumerate(self._events) if mark >> index & 1]

    def _learn_names(self) -> None:
        for name, parameter in self.model.named_parameters():
            self._parameters[id(parameter)] = (plain_name(name, self.prefix), parameter)
            if memory := memory_of(parameter):
                self._names_by_memory[memory] = plain_name(name, self.prefix)


def _running_switch() -> Line | None:
    """The line that is calling `no_grad` or `set_grad_enabled` now. None for a decorator, whose function runs later."""
    inside = takewhile(lambda place: module_of(place[0]).partition(".")[0] in FRAMEWORKS, frames())
    if any(module_of(frame) == _DECORATORS for frame, _ in inside):
        return None
    return next(iter(project_lines(frames())), None)


def _running_decorator() -> Line | None:
    """The first line of the innermost function that runs under `@torch.no_grad()` or its like."""
    decorated = (frame for (frame, _), (caller, _) in pairwise(frames()) if module_of(caller) == _DECORATORS)
    return next(iter(project_lines((frame, frame.f_code.co_firstlineno) for frame in decorated)), None)


def _is_inside(module: str) -> bool:
    return any(module_of(frame) == module for frame, _ in frames())


def _value_inputs(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments whose values matter, as opposed to those that only lend their shape, type or device."""
    if name in _VALUE_FREE or name.startswith("new_") or name.endswith("_like"):
        args, kwargs = args[1:], {key: value for key, value in kwargs.items() if key != "input"}
    inputs = tensors_in(args[:1] if name == "to" or name.endswith("_as") else (args, kwargs))
    if isinstance(function, WholeCall) and not torch.is_grad_enabled():
        inputs += function.module.parameters()
    return [tensor for tensor in inputs if not is_lazy(tensor)]
