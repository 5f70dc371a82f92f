"""Reading autograd's graph, and finding what it leaves out in code that cannot be watched."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from lightning_finetune.autograd.snapshots import leaving_no_trace
from lightning_finetune.autograd.watching import WholeCall
from lightning_finetune.introspect.nested import cloned, tensors_in


def graph_ends(tensors: Iterable[Tensor]) -> list[Tensor | Node]:
    """Each tensor's node, or the tensor itself if it is a leaf."""
    ends: list[Tensor | Node] = []
    for tensor in tensors:
        # A view stands for its base here, since asking an outdated view for its node is an error.
        base = tensor._base if tensor._base is not None and tensor._base.requires_grad else tensor
        ends.append(base.grad_fn or base)
    return ends


def leaves(
    ends: Iterable[Tensor | Node],
    seen: set[Node],
    stop: tuple[str, ...] = (),
    left_out: Collection[tuple[Node, Node]] = (),
) -> Iterator[Tensor]:
    """The leaf tensors behind these ends of a graph.

    Adds each node to `seen`. Passes no node that is named in `stop`, and no edge in `left_out`.
    """
    pending = list(ends)
    while pending:
        end = pending.pop()
        if isinstance(end, Tensor):
            yield end
        elif end not in seen:
            seen.add(end)
            if hasattr(end, "variable"):
                yield end.variable
            elif not end.name().startswith(stop):
                pending += [node for node, _ in end.next_functions if node is not None and (end, node) not in left_out]


def nodes_behind(tensor: Tensor) -> set[Node]:
    nodes: set[Node] = set()
    ends = graph_ends([tensor])
    # A subclass of Tensor makes each result a view, whose own node counts too. An outdated view has none.
    with suppress(RuntimeError):
        ends.append(tensor.grad_fn or tensor)
    for _ in leaves(ends, nodes):
        pass
    return nodes


def cut_inside(call: WholeCall, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> list[Tensor]:
    """The parameters and inputs that shape the result of a call without being in its graph.

    If some are not in the graph, the call is repeated with NaN in their place, to see whether the result needs them.
    """
    outputs = tensors_in(result)
    nodes: set[Node] = set()
    reached = {id(leaf) for leaf in leaves(graph_ends(outputs), nodes)} | set(map(id, nodes))
    inputs = [tensor for tensor in (*call.module.parameters(), *tensors_in((args, kwargs))) if tensor.requires_grad]
    outside = [tensor for tensor, end in zip(inputs, graph_ends(inputs), strict=True) if id(end) not in reached]
    if not outside:
        return []
    values = [tensor.data for tensor in outside]
    try:
        for tensor in outside:
            tensor.data = torch.full_like(tensor, torch.nan)
        with leaving_no_trace(call.module), suppress(RuntimeError):
            args, kwargs = cloned((args, kwargs))
            pairs = zip(outputs, tensors_in(call.call(*args, **kwargs)), strict=False)
            if any(after.isnan().any() and not before.isnan().any() for before, after in pairs):
                return outside
    finally:
        for tensor, value in zip(outside, values, strict=True):
            tensor.data = value
    return []
