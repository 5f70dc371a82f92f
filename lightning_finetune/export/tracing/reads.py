"""The places where `forward` turns a tensor into a Python value, which a trace then keeps as a constant."""

import ast
import dis
import functools
import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_finetune.export.tracing.dependence import CONSTANT, COUNTING_OPERATORS, SIZES, VALUES, Dependence
from lightning_finetune.export.tracing.patches import ListOfTensor
from lightning_finetune.introspect.nested import tensors_in
from lightning_finetune.introspect.sites import Line, module_of
from lightning_finetune.torchscript import access

_UNLESS_TRACING = re.compile(r" and not [\w.]*is_tracing\(\):")
_REPORTING_CALLS = {"print", "warn", "warning", "warning_once", "info", "debug", "error", "log", "log_dict"}
_BRANCHES = {"__bool__", "__contains__", "equal", "allclose", "is_nonzero"}
_OF_ROWS = {"__len__", "__iter__"}
_OF_VALUE = {*_BRANCHES, "__int__", "__float__", "__index__", "__array__", "item", "tolist", "numpy"}
_INTO_PIECES = {"split", "chunk", "unbind", "tensor_split"}
_ORDERINGS = {name for word in ("lt", "le", "gt", "ge") for name in (word, f"__{word}__")}
_EQUALITIES = {"eq", "ne", "__eq__", "__ne__"}
_REMAINDERS = {"remainder", "__mod__", "fmod"}
_TORCH = Path(torch.__file__).parent
_PLUMBING = (
    *(str(Path(file).parent) for file in (__file__, access.__file__)),
    *(str(_TORCH / f"{name}.py") for name in ("overrides", "_tensor", "functional")),
)
# Their models know when they are traced, and most of their reads only choose between ways to one result.
_TRACE_AWARE = {"transformers", "peft"}
_MACHINERY = ("lightning_finetune.export", "lightning_finetune.torchscript", "contextlib")


@dataclass(frozen=True)
class Read:
    """One conversion: where it happened, what the value depends on, and what it was."""

    line: Line
    conversion: str
    depends_on: int
    value: Hashable
    is_trace_aware: bool = field(default=False, compare=False)
    caller: Line | None = field(default=None, compare=False)
    """The innermost running line of the user's project."""
    modules: tuple[str, ...] = field(default=(), compare=False)
    """The names of the modules that were running, innermost first."""
    function: FunctionType | None = field(default=None, compare=False)
    """The function that holds the line, unless it is a method."""
    namespace: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    condition: int | None = field(default=None, compare=False)
    """Tells the conditions of one line apart, as in `if a and b`."""
    numbers: tuple[float, ...] = field(default=(), compare=False)
    """For a size that becomes a number, those that its function could compare it with."""

    @property
    def site(self) -> Hashable:
        return self.line, self.conversion, self.condition

    @property
    def place(self) -> Hashable:
        """The function or else the module that holds the line. TorchScript compiles all of it or none."""
        return self.function or self.modules[:1]

    @property
    def is_branch(self) -> bool:
        return self.conversion in _BRANCHES or (self.conversion == "item" and type(self.value) is bool)

    @property
    def is_own_branch_on_sizes(self) -> bool:
        return self.is_branch and self.depends_on == SIZES and self.line.is_editable

    @property
    def is_harmless(self) -> bool:
        """Whether its line only checks, stores as in `self.last = ...`, or is a shortcut for when nothing traces."""
        is_shortcut = self.line.is_installed and bool(_UNLESS_TRACING.search(self.line.quoted()))
        return is_shortcut or bool(_idle_statements_at(self.line))


class Limit(NamedTuple):
    """A number at which the model may change course, and the size that it was held against, if that is known."""

    number: int
    size: int | None = None
    is_divisor: bool = False
    line: Line | None = None


@dataclass
class Scouting:
    """What a trace has shown of the model's Python."""

    reads: list[Read] = field(default_factory=list)
    pieces: list[Read] = field(default_factory=list)
    """How many tensors each split gave. With another number a trace fails, so these only explain failures."""
    limits: set[Limit] = field(default_factory=set)
    packs: bool = False
    selects: bool = False
    outputs_follow_values: Sequence[bool] = ()


def without_trace_aware(reads: Iterable[Read]) -> list[Read]:
    return [read for read in reads if not read.is_trace_aware]


def values_by_site(reads: Iterable[Read]) -> defaultdict[Hashable, list[Any]]:
    values = defaultdict(list)
    for read in reads:
        values[read.site].append(read.value)
    return values


def _is_model_code(frame: FrameType) -> bool:
    module = module_of(frame)
    return module.partition(".")[0] != "torch" and not module.startswith(_MACHINERY)


def _is_trace_aware(frame: FrameType) -> bool:
    return module_of(frame).partition(".")[0] in _TRACE_AWARE


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    """The running frames of the model, innermost first, as far as the export's call of it."""
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_PLUMBING):
            if module_of(frame).startswith("lightning_finetune.export"):
                return
            yield frame
        frame = frame.f_back


def running_lines() -> list[Line]:
    """The lines of the model that have led to the caller, innermost first, less those of torch."""
    frames = _frames(sys._getframe(1).f_back)
    return [Line(each.f_code.co_filename, each.f_lineno) for each in frames if _is_model_code(each)]


def _condition(frame: FrameType) -> int | None:
    """The offset of the running instruction if it tests for truth. That of a call moves as Python optimizes it."""
    operation = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return frame.f_lasti if "JUMP" in operation or operation == "TO_BOOL" else None


def _summary(conversion: str, tensor: Tensor, result: Any) -> Hashable:
    if isinstance(result, bool | int | float):
        return result
    return int(tensor.size(0)) if conversion in _OF_ROWS else hash(repr(result))


class ReadRecorder(TorchFunctionMode):
    """Collects the reads of a model while it runs or is traced, and the numbers that its sizes are compared with."""

    def __init__(self, model: nn.Module, on_read: Callable[[Read, Tensor], None] | None = None) -> None:
        super().__init__()
        self.model, self._on_read = model, on_read
        self.seen = Scouting()
        self._reads: list[tuple[Read, Any]] = []
        self._turned_back: set[int] = set()
        self._dependence = Dependence()
        self._names = {id(module): name for name, module in model.named_modules()}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in _OF_ROWS or name in _OF_VALUE:
            self._record(name, args, result)
        elif name in ("tensor", "as_tensor") and args and not isinstance(args[0], Tensor):
            self._turned_back.add(id(args[0]))
        elif name == "_pack_padded_sequence":
            self.seen.packs = True
        elif access.is_tracing():
            self._watch_traced(name, args, result)
        elif _selects(name, args):
            self.seen.selects = True
        return result

    def note_outputs(self, output: Any) -> None:
        self.seen.outputs_follow_values = [self._dependence.of_values(each) == VALUES for each in tensors_in(output)]

    def reads(self) -> list[Read]:
        """The reads that can change the model's result."""
        found = [read for read, result in self._reads if not self._stays_a_tensor(result)]
        harmless = {line for line, read in {read.line: read for read in found}.items() if read.is_harmless}
        return [read for read in found if read.line not in harmless]

    def _stays_a_tensor(self, result: Any) -> bool:
        """Whether a list or an array was only handed back to torch, where the trace's patches follow it."""
        if isinstance(result, ListOfTensor):
            return result.was_turned_back and not result.was_opened
        return id(result) in self._turned_back and hasattr(result, "__array_interface__")

    def _watch_traced(self, name: str, args: Any, result: Any) -> None:
        if name in _INTO_PIECES:
            self._note_pieces(name, args, result)
        elif name in _ORDERINGS or name in _EQUALITIES or name in _REMAINDERS:
            self._note_limit(name, args, result)
        elif name == "__setitem__" or _changes_a_view(name, args):
            self._dependence.note_write(args[0], tensors_in(args[1:]))

    def _note_pieces(self, name: str, args: Any, result: Any) -> None:
        if (read := self._read(name, SIZES, len(result))) is None:
            return
        if name == "split" and len(result) == 1 and len(args) > 1 and type(args[1]) is int:
            # With a single piece, the split is there for larger inputs.
            self.seen.limits.add(Limit(args[1], line=read.line))
            self._reads.append((read, None))
        else:
            self.seen.pieces.append(read)

    def _note_limit(self, name: str, args: Any, result: Any) -> None:
        if not isinstance(result, Tensor) or result.dim() > 0 or len(args) < 2:
            return
        frame = next(_frames(sys._getframe()), None)
        if frame is None or not _is_model_code(frame) or (name in _EQUALITIES and _is_trace_aware(frame)):
            return
        if self._dependence.of_values(result) != SIZES or not all(abs(side) < 2**31 for side in args[:2]):
            return
        if "check" in _idle_statements_at(line := Line(frame.f_code.co_filename, frame.f_lineno)):
            return
        for size, number in (args[:2], args[1::-1]):
            if isinstance(size, Tensor) and self._dependence.of_values(size) == SIZES:
                self.seen.limits.add(Limit(int(number), int(size), is_divisor=name in _REMAINDERS, line=line))

    def _record(self, conversion: str, args: Any, result: Any) -> None:
        if not access.is_tracing():
            depends_on = SIZES if conversion in _OF_ROWS else VALUES
        elif conversion in _OF_ROWS:
            depends_on = self._dependence.of_rows(args[0])
        else:
            depends_on = max(map(self._dependence.of_values, tensors_in(args)), default=CONSTANT)
        if depends_on == CONSTANT:
            return
        if (read := self._read(conversion, depends_on, _summary(conversion, args[0], result))) is not None:
            self._reads.append((read, result))
            if self._on_read is not None and not isinstance(result, Tensor):
                self._on_read(read, args[0])

    def _read(self, conversion: str, depends_on: int, value: Hashable) -> Read | None:
        frames = list(_frames(sys._getframe()))
        if not frames or not _is_model_code(frames[0]):
            return None
        frame = frames[0]
        owners = [each.f_locals.get("self") for each in frames if "self" in each.f_code.co_varnames[:1]]
        owners = [owner for owner in owners if id(owner) in self._names]
        lines, numbers = running_lines(), []
        if depends_on == SIZES and conversion not in {*_BRANCHES, *_INTO_PIECES} and not _is_trace_aware(frame):
            # Python goes on with the size where we cannot watch, as in range(0, length, self.chunk).
            size, numbers = value if type(value) is int else None, _numbers_nearby(frame, owners)
            self.seen.limits.update(Limit(number, size, line=lines[0]) for number in numbers if type(number) is int)
        function = frame.f_globals.get(frame.f_code.co_name)
        return Read(
            line=lines[0],
            conversion=conversion,
            depends_on=depends_on,
            value=value,
            is_trace_aware=_is_trace_aware(frame),
            caller=next((line for line in lines if line.is_editable), None),
            modules=tuple(dict.fromkeys(self._names[id(owner)] for owner in owners)),
            function=function if getattr(function, "__code__", None) is frame.f_code else None,
            namespace=frame.f_globals,
            condition=_condition(frame),
            numbers=tuple(numbers),
        )


def _selects(name: str, args: Any) -> bool:
    """Whether the size of a call's result may follow values."""
    if name == "__getitem__":
        return any(index.dtype == torch.bool or index.dim() == 0 for index in tensors_in(args[1]))
    return any(word in name for word in COUNTING_OPERATORS) or (name == "where" and len(args) == 1)


def _changes_a_view(name: str, args: Any) -> bool:
    is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    return is_in_place and bool(args) and isinstance(args[0], Tensor) and args[0]._base is not None


def _numbers_nearby(frame: FrameType, owners: list[Any]) -> list[float]:
    """The function's constants and variables, and what it names in its globals, its module or a config of these."""
    code, variables = frame.f_code, list(frame.f_locals.values())
    holders = [*reversed(type(owners[0]).__mro__), owners[0]] if owners else []
    attributes = {name: value for holder in holders for name, value in vars(holder).items()}
    configs = [each for each in (*variables, *attributes.values()) if not callable(each)]
    scopes = [each if isinstance(each, dict) else getattr(each, "__dict__", {}) for each in configs]
    names = [*code.co_names, *(each for each in code.co_consts if isinstance(each, str))]
    named: list[Any] = [scope.get(name) for scope in (frame.f_globals, attributes, *scopes) for name in names]
    return [each for each in (*code.co_consts, *named, *variables) if type(each) in (int, float) and each < 2**62]


def _idle_statements_at(line: Line) -> list[str]:
    """A "check" asserts or reports, or tests for an `if` that only raises or reports. The other kind is a "store"."""
    statements = _idle_statements("".join(linecache.getlines(line.file)))
    return [kind for kind, node in statements if node.lineno <= line.number <= node.end_lineno]


@functools.lru_cache(maxsize=64)
def _idle_statements(source: str) -> list[tuple[str, Any]]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return []
    loaded = [node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)]
    return [
        *(("check", node) for node in nodes if isinstance(node, ast.Assert) or _reports(node)),
        *(("check", node.test) for node in nodes if isinstance(node, ast.If) and _is_check(node)),
        *(("store", node) for node in nodes if _stores(node, loaded)),
    ]


def _called(node: ast.AST) -> str:
    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    return ast.unparse(node.value.func) if is_call else ""  # type: ignore[attr-defined]


def _reports(node: ast.AST) -> bool:
    return _called(node).rpartition(".")[2] in _REPORTING_CALLS


def _is_check(node: ast.If) -> bool:
    return isinstance(node.body[-1], ast.Raise) or (not node.orelse and all(map(_reports, node.body)))


def _stores(node: ast.AST, loaded: list[str]) -> bool:
    if isinstance(node, ast.Assign):
        return all(isinstance(target, ast.Attribute) and target.attr not in loaded for target in node.targets)
    called = _called(node)
    return called.startswith("self.") and called.endswith((".append", ".extend"))
