"""The places where `forward` turns a tensor into a Python value, which a trace then keeps as a constant."""

import ast
import dis
import linecache
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_finetune.torchscript.access import is_tracing

CONSTANT, SIZES, VALUES = "constant", "sizes", "values"

_OF_SIZE = {"__len__", "__iter__", "split"}
_OF_VALUE = {
    *("__bool__", "__int__", "__float__", "__index__", "__contains__", "__array__"),
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
}
_ORDERINGS = {name for word in ("lt", "le", "gt", "ge") for name in (word, f"__{word}__")}
_COMPARISONS = {*_ORDERINGS, "eq", "ne", "__eq__", "__ne__"}
_TORCH = Path(torch.__file__).parent
_PLUMBING = (
    str(Path(__file__).parent),
    *(str(_TORCH / f"{name}.py") for name in ("overrides", "_tensor", "functional")),
)
_LIBRARIES = {"torch", "transformers", "peft"}
_MACHINERY = ("lightning_finetune.export", "lightning_finetune.torchscript", "contextlib")


@dataclass(frozen=True)
class Read:
    """One conversion: where it happened, what the value depends on, and what it was."""

    file: str
    line: int
    conversion: str
    depends_on: str
    value: Hashable
    by_user: bool
    modules: tuple[str, ...] = field(default=(), compare=False)
    """The names of the modules that were running, innermost first."""
    function: FunctionType | None = field(default=None, compare=False)
    """The function that holds the line, unless it is a method."""
    namespace: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    condition: int | None = field(default=None, compare=False)
    """Tells the conditions of one line apart, as in `if a and b`."""

    @property
    def site(self) -> tuple[str, int, str, int | None]:
        return self.file, self.line, self.conversion, self.condition

    @property
    def place(self) -> Hashable:
        """The function or else the module that holds the line. TorchScript compiles all of it or none."""
        return self.function or self.modules[:1]


def _checking_lines(file: str) -> set[int]:
    """The lines of a file that assert, or that test for an `if` that only raises, warns or prints."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return set()
    checks = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Assert)
        or (isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise))
        or (isinstance(node, ast.If) and not node.orelse and all(map(_only_reports, node.body)))
    ]
    return {line for node in checks for line in range(node.lineno, (node.test.end_lineno or node.lineno) + 1)}


def _only_reports(statement: ast.stmt) -> bool:
    if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)):
        return False
    called = ast.unparse(statement.value.func).rpartition(".")[2]
    return called in {"print", "warn", "warning", "warning_once", "info", "debug", "error"}


def is_users(frame: FrameType) -> bool:
    """Whether a frame runs the model's own code rather than a library's."""
    module = frame.f_globals.get("__name__", "")
    return module.partition(".")[0] not in _LIBRARIES and not module.startswith(_MACHINERY)


def dependence(tensor: Tensor) -> str:
    """Whether a tensor in the running trace follows the inputs' values, only sizes, or neither."""
    try:
        pending = [torch._C._get_value_trace(tensor)]  # type: ignore[attr-defined]
    except RuntimeError:  # A trainable tensor that the trace has never met.
        return CONSTANT
    found, seen = CONSTANT, set()
    while pending:
        value = pending.pop()
        if value.unique() in seen:
            continue
        seen.add(value.unique())
        node = value.node()
        if node.kind() in ("aten::size", "aten::numel"):
            found = SIZES
        elif node.kind() == "prim::Param" and value.type().kind() == "TensorType":
            return VALUES
        else:
            pending.extend(node.inputs())
    return found


def _is_of_sizes(value: Any) -> bool:
    return is_tracing() and isinstance(value, Tensor) and value.dim() == 0 and dependence(value) == SIZES


def _is_limit(comparison: str, frame: FrameType) -> bool:
    """Whether the model may change course at a size. A library's models do too, as to stretch their positions."""
    return is_users(frame) or (comparison in _ORDERINGS and not frame.f_code.co_filename.startswith(str(_TORCH)))


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_PLUMBING):
            yield frame
        frame = frame.f_back


def _condition(frame: FrameType) -> int | None:
    """The offset of the running instruction if it tests for truth. That of a call moves as Python optimizes it."""
    operation = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return frame.f_lasti if "JUMP" in operation or operation == "TO_BOOL" else None


def _summary(conversion: str, tensor: Tensor, result: Any) -> Hashable:
    if isinstance(result, bool | int | float):
        return result
    return int(tensor.size(0)) if conversion in _OF_SIZE else hash(repr(result))


class ReadRecorder(TorchFunctionMode):
    """Collects the reads of a model while it runs or is traced, and the numbers that its sizes are compared with."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.reads: list[Read] = []
        self.limits: set[int] = set()
        self.packs = False
        self._names = {id(module): name for name, module in model.named_modules()}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name == "split":
            # A trace fixes the number of pieces. With a single one, the split is there for larger inputs.
            if len(result) == 1 and type(size := args[1] if len(args) > 1 else None) is int:
                self.limits.add(size)
                self._record(name, args, len(result))
        elif name in _OF_SIZE or name in _OF_VALUE:
            self._record(name, args, result)
        elif name == "_pack_padded_sequence":
            self.packs = True
        elif name in _COMPARISONS and _is_of_sizes(result) and _is_limit(name, next(_frames(sys._getframe()))):
            self.limits.update(int(side) for side in args if abs(side) < 2**31)
        return result

    def suspects(self) -> list[Read]:
        """The reads in the model's own code that can change its result."""
        reads = [read for read in self.reads if read.by_user]
        checking = {file: _checking_lines(file) for file in {read.file for read in reads}}
        return [read for read in reads if read.line not in checking[read.file]]

    def _record(self, conversion: str, args: Any, result: Any) -> None:
        depends_on = SIZES if conversion in _OF_SIZE else VALUES
        if depends_on == VALUES and is_tracing():
            found = {dependence(tensor) for tensor in args if isinstance(tensor, Tensor)}
            depends_on = next(kind for kind in (VALUES, SIZES, CONSTANT) if kind in found)
        if depends_on == CONSTANT:
            return
        frames = list(_frames(sys._getframe()))
        frame = frames[0]
        owners = [each.f_locals.get("self") for each in frames if "self" in each.f_code.co_varnames[:1]]
        owners = [owner for owner in owners if id(owner) in self._names]
        function = frame.f_globals.get(frame.f_code.co_name)
        self.reads.append(
            Read(
                file=frame.f_code.co_filename,
                line=frame.f_lineno,
                conversion=conversion,
                depends_on=depends_on,
                value=_summary(conversion, args[0], result),
                by_user=is_users(frame),
                modules=tuple(dict.fromkeys(self._names[id(owner)] for owner in owners)),
                function=function if getattr(function, "__code__", None) is frame.f_code else None,
                namespace=frame.f_globals,
                condition=_condition(frame),
            )
        )
        if conversion != "__bool__" and depends_on == SIZES and is_users(frame):
            # Python goes on with the size where we cannot watch, as in range(0, length, self.chunk).
            code, attributes = frame.f_code, vars(owners[0]) if owners else {}
            named = [scope.get(name) for scope in (frame.f_globals, attributes) for name in code.co_names]
            nearby = [*code.co_consts, *named, *frame.f_locals.values()]
            self.limits.update(number for number in nearby if type(number) is int)
