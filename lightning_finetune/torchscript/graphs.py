"""Reading and editing compiled code, for which torch has no public interface.

An edit counts only if it is made before the method's first call.
"""

import functools
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch

_WITHOUT_BLOCKS = ("aten::", "prim::Constant", "prim::GetAttr", "prim::Call", "prim::ListConstruct")


def compiled_module(part: Any) -> Any:
    """The C++ object behind a ScriptModule."""
    return part._c


def attribute_types(part: Any) -> dict[str, str]:
    """The name and TorchScript type of each attribute of a ScriptModule, submodules aside."""
    return attributes_of_class(compiled_module(part)._type())


def attributes_of_class(script_class: Any) -> dict[str, str]:
    """The same for the type of a value in a graph."""
    attributes = torch._C.ConcreteModuleType.from_jit_type(script_class).get_attributes()  # type: ignore[attr-defined]
    return {name: str(kind) for name, (kind, _) in attributes.items()}


def method_graphs(part: Any) -> list[Any]:
    """The graph of each method of one submodule. Submodules of one class share theirs."""
    compiled = compiled_module(part)
    return [compiled._get_method(name).graph for name in compiled._method_names()]


def own_methods(part: Any) -> dict[str, Any]:
    """Those of one submodule by name, less the special ones such as `__setstate__`."""
    compiled = compiled_module(part)
    return {name: compiled._get_method(name) for name in compiled._method_names() if not name.startswith("__")}


def all_nodes(block: Any) -> Iterator[Any]:
    """The nodes of a graph, those in branches and loops too. The graph may be edited on the way."""
    for node in list(block.nodes()):
        # torch ends each iterator with a C++ exception, which costs more than all the rest.
        if not node.kind().startswith(_WITHOUT_BLOCKS):
            for inner in node.blocks():
                yield from all_nodes(inner)
        yield node


def arguments_of(node: Any) -> dict[str, int]:
    """The position of each argument of an operator, by name."""
    return {argument.name: index for index, argument in enumerate(torch._C.parse_schema(node.schema()).arguments)}


def is_constant(value: Any) -> bool:
    """Whether a value is fixed in the code."""
    return bool(value.node().kind() == "prim::Constant")


def self_of(graph: Any) -> Any:
    """The `self` of a method."""
    return next(graph.inputs())


def insert_attribute(graph: Any, owner: Any, name: str, kind: Any) -> Any:
    """Insert `owner.name`, whose TorchScript type is `kind`."""
    node = graph.insertNode(graph.create("prim::GetAttr", [owner]).s_("name", name))
    return node.output().setType(kind)


def insert_code(graph: Any, source: str, inputs: list[Any]) -> list[Any]:
    """Insert the body of the last function in the TorchScript `source`, and return its results."""
    return list(graph.insertGraph(_compile(source), inputs))


@functools.cache
def _compile(source: str) -> Any:
    return torch.jit.CompilationUnit(source).get_functions()[-1].inlined_graph


def follow_weights(module: Any) -> None:
    """Let a module run on whichever device holds its weights. Its graphs must be shared with no other module."""
    for part, graph in _graphs(module):
        # A part with no tensor to tell it the device has to become a piece of the root.
        if part is not module and _fixed_devices(graph) and _first_weight(part) is None and not _inputs(graph):
            torch._C._jit_pass_inline(module.graph)
            break
    for part, graph in _graphs(module):
        _rewrite(part, graph)


def _graphs(module: Any) -> list[tuple[Any, Any]]:
    return [(part, method.graph) for part in module.modules() for method in own_methods(part).values()]


def _fixed_devices(graph: Any) -> list[Any]:
    """The stored devices, and the constant tensors, which `module.to()` leaves behind. Scalars mix with any device."""
    values = [node.output() for node in all_nodes(graph) if node.kind() in ("prim::Constant", "prim::GetAttr")]
    devices = [value for value in values if value.type().kind() == "DeviceObjType"]
    tensors = [value for value in values if isinstance(stored := value.toIValue(), torch.Tensor) and stored.dim() > 0]
    return [value for value in (*devices, *tensors) if value.uses()]


def _first_weight(part: Any) -> str | None:
    return next((name for name, _ in chain(part.named_parameters(), part.named_buffers())), None)


def _inputs(graph: Any) -> list[Any]:
    """The tensor arguments, less the traced sizes, which are always on the CPU."""
    return [value for value in graph.inputs() if value.type().kind() == "TensorType" and value.type().dim() != 0]


def _insert_device(part: Any, graph: Any) -> Any:
    """Start the graph by looking up the device of a weight, or else of an argument."""
    graph.setInsertPoint(next(iter(graph.nodes())))
    if (weight := _first_weight(part)) is None:
        return graph.insert("prim::device", _inputs(graph)[:1]) if _inputs(graph) else None
    value, owner = self_of(graph), part
    for name in weight.split("."):
        owner = getattr(owner, name)
        kind = torch._C.TensorType.get() if torch.is_tensor(owner) else compiled_module(owner)._type()
        value = insert_attribute(graph, value, name, kind)
    return graph.insert("prim::device", [value])


def _move(graph: Any, value: Any, device: Any) -> None:
    for use in value.uses():
        graph.setInsertPoint(graph.return_node() if use.user.kind() == "prim::Return" else use.user)
        use.user.replaceInput(use.offset, graph.insert("aten::to", [value, device]))


def _is_meant(user: Any) -> bool:
    """Whether scripted code asks about the device, or moves a tensor for a function, as packing needs."""
    if user.kind() == "aten::to":
        return any(use.user.kind() == "prim::CallFunction" for use in user.output().uses())
    return user.kind() in ("aten::eq", "aten::ne")


def _rewrite(part: Any, graph: Any) -> None:
    fixed = _fixed_devices(graph)
    if not fixed or (device := _insert_device(part, graph)) is None:
        return
    for value in fixed:
        if value.type().kind() == "TensorType":
            _move(graph, value, device)
            continue
        for use in value.uses():
            if not _is_meant(use.user):
                use.user.replaceInput(use.offset, device)
    # A trace on the CPU cannot tell `.cpu()` from `.to(x.device)`, so all is now on one device. Packing alone
    # takes and gives its lengths on the CPU.
    for node in all_nodes(graph):
        if node.kind() == "aten::_pack_padded_sequence":
            graph.setInsertPoint(node)
            node.replaceInput(1, graph.insert("aten::cpu", [node.inputsAt(1)]))
        elif node.kind() == "aten::_pad_packed_sequence":
            _move(graph, node.outputsAt(1), device)
    graph.setInsertPoint(graph.return_node())
    torch._C._jit_pass_dce(graph)
