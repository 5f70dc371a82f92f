"""What a tensor of the running trace follows: the inputs' values, only their sizes, or neither.

A size follows values too if it counts a selection, as in `x[x > 0].numel()`. Such a dimension is called open here.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# In this order, since what is computed from several follows the highest.
CONSTANT, SIZES, VALUES = range(3)

COUNTING_OPERATORS = ("nonzero", "argwhere", "masked_select", "unique", "bincount", "nms")
_CUT_ALONG_SECOND_ARGUMENT = ("aten::slice", "aten::narrow")
_SHAPED_LIKE_FIRST_ARGUMENT = ("index_put", "index_add", "index_copy", "index_fill", "scatter", "copy_")
_CALLS = ("prim::CallFunction", "prim::CallMethod")


class _Fact(NamedTuple):
    """What is known of a value of the graph. A list or a number passes on the sizes of what it was made from."""

    kind: int
    open_sizes: frozenset[int] = frozenset()
    other_sizes: frozenset[int] = frozenset()
    open_dims: frozenset[int] = frozenset()


class Dependence:
    """Answers for one trace. Each value of its graph is looked at once."""

    def __init__(self) -> None:
        self._facts: dict[int, _Fact] = {}

    def of_values(self, tensor: Tensor) -> int:
        return self._fact_of(tensor).kind

    def of_rows(self, tensor: Tensor) -> int:
        """What `len(tensor)` follows."""
        return VALUES if 0 in self._fact_of(tensor).open_dims else SIZES

    def note_write(self, target: Tensor, sources: Iterable[Tensor]) -> None:
        """A trace does not connect a tensor with what is written into a view of it, as by `buffer[0] = x`."""
        whole = target if target._base is None else target._base
        if (value := _traced(whole)) is not None:
            fact = self._fact_of(whole)
            self._facts[value.unique()] = fact._replace(kind=max([fact.kind, *map(self.of_values, sources)]))

    def _fact_of(self, tensor: Tensor) -> _Fact:
        if (wanted := _traced(tensor)) is None:
            return _Fact(CONSTANT)
        pending = [wanted]
        while pending:
            value = pending[-1]
            if value.unique() in self._facts:
                pending.pop()
            elif unknown := [each for each in _inputs(value.node()) if each.unique() not in self._facts]:
                pending += unknown
            else:
                self._facts[value.unique()] = self._derive(value)
        return self._facts[wanted.unique()]

    def _derive(self, value: Any) -> _Fact:
        node, shape = value.node(), _shape(value)
        given = [self._facts[each.unique()] for each in _inputs(node)]
        if node.kind() in ("aten::size", "aten::numel"):
            return _size_fact(node, given[0])
        if node.kind() == "prim::Constant" and type(number := value.toIValue()) is int:
            return _Fact(CONSTANT, other_sizes=frozenset([number]))
        is_input = node.kind() == "prim::Param" and value.type().kind() == "TensorType"
        kind = VALUES if is_input else max((fact.kind for fact in given), default=CONSTANT)
        open_sizes = frozenset().union(*(fact.open_sizes for fact in given))
        other_sizes = frozenset().union(*(fact.other_sizes for fact in given))
        if shape is None or node.kind() == "prim::NumToTensor":
            return _Fact(kind, open_sizes, other_sizes)
        dims = _counting_dims(node, given, shape) if kind == VALUES else None
        if dims is None and (open_sizes or _takes_a_count(node, given)):
            # The graph does not say which dimension becomes which, so they are told apart by their sizes.
            dims = [dim for dim, size in enumerate(shape) if size in open_sizes or size not in {1, *other_sizes}]
        open_dims = frozenset(dim for dim in dims or () if dim < len(shape))
        others = frozenset(size for dim, size in enumerate(shape) if dim not in open_dims)
        return _Fact(kind, frozenset(shape[dim] for dim in open_dims), others, open_dims)


def _traced(tensor: Tensor) -> Any:
    try:
        return torch._C._get_value_trace(tensor)  # type: ignore[attr-defined]
    except RuntimeError:  # A trainable tensor that the trace has never met.
        return None


def _inputs(node: Any) -> list[Any]:
    """Much quicker than `node.inputs()`, which ends with a C++ exception."""
    return [node.inputsAt(at) for at in range(node.inputsSize())]


def _shape(value: Any) -> list[int] | None:
    return value.type().sizes() if value.type().kind() == "TensorType" else None


def _size_fact(node: Any, tensor: _Fact) -> _Fact:
    shape = _shape(node.inputsAt(0))
    if node.kind() == "aten::numel" or not shape or (dim := node.inputsAt(1).toIValue()) is None:
        return _Fact(VALUES if tensor.open_dims else SIZES)
    size = frozenset([shape[dim]])
    return _Fact(VALUES, open_sizes=size) if dim % len(shape) in tensor.open_dims else _Fact(SIZES, other_sizes=size)


def _takes_a_count(node: Any, given: list[_Fact]) -> bool:
    """Whether an argument that is no tensor was computed from values, as in `zeros(n)`."""
    numbers = ("int", "int?", "int[]", "Scalar")
    pairs = zip(_inputs(node), given, strict=True)
    return any(fact.kind == VALUES and value.type().str() in numbers for value, fact in pairs)


def _counting_dims(node: Any, given: list[_Fact], shape: list[int]) -> Iterable[int] | None:
    """The open dimensions of an operator's result, for the operators that decide them. Else None."""
    kind = node.kind()
    if kind == "prim::ListUnpack" and node.inputsAt(0).node().kind() in ("aten::nonzero_numpy", "aten::where"):
        return [0]
    if any(word in kind for word in COUNTING_OPERATORS):
        return [0]
    if any(word in kind for word in _SHAPED_LIKE_FIRST_ARGUMENT):
        return given[0].open_dims
    if kind == "aten::index" and (dim := _dim_under_mask(node)) is not None:
        return [dim]
    if kind in _CUT_ALONG_SECOND_ARGUMENT and _takes_a_count(node, given):
        return [*given[0].open_dims, node.inputsAt(1).toIValue() % len(shape)]
    if kind == "aten::_pad_packed_sequence":
        return [int(node.inputsAt(2).toIValue())] if len(shape) > 1 else []
    if kind == "aten::repeat_interleave" and _shape(node.inputsAt(1)) and given[1].kind == VALUES:
        return [(node.inputsAt(2).toIValue() or 0) % len(shape)]
    if kind in _CALLS and 0 in shape:  # Compiled code that has selected nothing.
        return [shape.index(0)]
    return None


def _dim_under_mask(node: Any) -> int | None:
    """Where `x[..., mask]` puts what it selects."""
    for dim, index in enumerate(node.inputsAt(1).node().inputs()):
        if index.type().kind() == "TensorType" and index.type().scalarType() in ("Bool", "Byte"):
            return dim
    return None
