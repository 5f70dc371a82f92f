"""Reading and editing the compiled code of a loaded archive, for which torch has no public interface.

An edit counts only if it is made before the method's first call.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch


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


def all_nodes(block: Any) -> Iterator[Any]:
    """The nodes of a graph, those in branches and loops too. The graph may be edited on the way."""
    for node in list(block.nodes()):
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
