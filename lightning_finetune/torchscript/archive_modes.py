"""Make an archive obey train() and eval(), and its dropout rates settable.

A trace holds the mode of its day as constants. These edits put the submodule's `training` flag in their place, and
move each dropout rate into an attribute. They are saved with the archive, and find nothing to do a second time.
"""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from lightning_finetune.errors import ConfigError
from lightning_finetune.torchscript import graphs

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_ATTENTION = "aten::scaled_dot_product_attention"
_RATE_ARGUMENT = {
    **{f"aten::{name}{in_place}": "p" for name in _DROPOUTS for in_place in ("", "_")},
    **{f"aten::{name}": "dropout" for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
    _ATTENTION: "dropout_p",
}
_MODE_ARGUMENT = {
    **{kind: "train" for kind in _RATE_ARGUMENT if kind != _ATTENTION},
    "aten::rrelu": "training",
    "aten::rrelu_": "training",
}
_NORM_MODE_ARGUMENT = {"aten::batch_norm": "training", "aten::instance_norm": "use_input_stats"}
_DROPOUT_FUNCTIONS = {*_DROPOUTS, "dropout1d", "dropout2d", "dropout3d"}
_RATE_ATTRIBUTE = re.compile(r"(\w+_)?dropout(_p|_prob|_rate)?(_\d+)?")

_RATE_IN_TRAINING = """
def rate_in_training(rate: float, training: bool) -> float:
    return rate if training else 0.0
"""

# BatchNorm(momentum=None) keeps a plain average, which a trace in eval mode records as a momentum of 0.
_COUNT_BATCH = """
def count_batch(batches: Tensor, momentum: float, training: bool) -> float:
    if training:
        batches.add_(1)
        if momentum == 0.0:
            momentum = 1.0 / float(batches)
    return momentum
"""


def restore_modes(archive: Any) -> None:
    """Edit the code of a freshly loaded archive."""
    parts_by_class = defaultdict(list)
    for part in archive.modules():
        parts_by_class[graphs.compiled_module(part).qualified_name].append(part)
    for parts in parts_by_class.values():
        for graph in graphs.method_graphs(parts[0]):
            for node in graphs.all_nodes(graph):
                graph.setInsertPoint(node)
                _free_rate(graph, node, parts)
                if node.kind() in _MODE_ARGUMENT:
                    _follow_mode(graph, node)
                elif node.kind() in _NORM_MODE_ARGUMENT:
                    _follow_mode_in_norm(graph, node)
            graph.setInsertPoint(graph.return_node())


def set_dropout(module: nn.Module, rate: float) -> None:
    """Set every dropout rate of the archives in `module`, and of the nn.Dropout layers around them."""
    if not 0 <= rate <= 1:
        raise ConfigError(f"A dropout rate must be between 0 and 1, got {rate}.")
    for part in module.modules():
        if isinstance(part, nn.Dropout):
            part.p = rate
        elif isinstance(part, torch.jit.ScriptModule):
            for name in rate_attributes(part):
                graphs.compiled_module(part).setattr(name, float(rate))


def _rate_position(node: Any) -> int | None:
    if node.kind() in _RATE_ARGUMENT:
        return graphs.arguments_of(node)[_RATE_ARGUMENT[node.kind()]]
    if node.kind() == "prim::CallFunction":
        # Scripted code calls torch.nn.functional.dropout(input, p, training, inplace), and its kin.
        function, *arguments = node.inputs()
        kinds = [str(argument.type()) for argument in arguments]
        if function.node().s("name") in _DROPOUT_FUNCTIONS and kinds == ["Tensor", "float", "bool", "bool"]:
            return 2
    return None


def rate_attributes(part: Any) -> set[str]:
    floats = {name for name, kind in graphs.attribute_types(part).items() if kind == "float"}
    names = {name for name in floats if _RATE_ATTRIBUTE.fullmatch(name)}
    for graph in graphs.method_graphs(part) if floats - names else ():
        for node in graphs.all_nodes(graph):
            position = _rate_position(node)
            if position is not None and (source := node.inputsAt(position).node()).kind() == "prim::GetAttr":
                names |= floats & {source.s("name")}
    return names


def _free_rate(graph: Any, node: Any, parts: list[Any]) -> None:
    position = _rate_position(node)
    if position is None or not graphs.is_constant(rate := node.inputsAt(position)):
        return
    # A class that restores its own state when it is loaded would leave a new attribute unset.
    if not graphs.compiled_module(parts[0])._has_method("__setstate__"):
        name = f"dropout_rate_{len(graphs.attribute_types(parts[0]))}"
        for part in parts:
            graphs.compiled_module(part)._register_attribute(name, torch._C.FloatType.get(), float(rate.toIValue()))
        rate = graphs.insert_attribute(graph, graphs.self_of(graph), name, torch._C.FloatType.get())
    if node.kind() == _ATTENTION:
        (rate,) = graphs.insert_code(graph, _RATE_IN_TRAINING, [rate, _insert_mode(graph, graphs.self_of(graph))])
    node.replaceInput(position, rate)


def _follow_mode(graph: Any, node: Any) -> None:
    position = graphs.arguments_of(node)[_MODE_ARGUMENT[node.kind()]]
    if graphs.is_constant(node.inputsAt(position)):
        node.replaceInput(position, _insert_mode(graph, graphs.self_of(graph)))


def _follow_mode_in_norm(graph: Any, node: Any) -> None:
    positions = graphs.arguments_of(node)
    mode = positions[_NORM_MODE_ARGUMENT[node.kind()]]
    statistics = node.inputsAt(positions["running_mean"]).node()
    if not graphs.is_constant(node.inputsAt(mode)) or statistics.kind() != "prim::GetAttr":
        return
    layer = statistics.input()
    # torch's norm layers count their batches. One that does not, such as a FrozenBatchNorm2d, is fixed on purpose.
    if graphs.attributes_of_class(layer.type()).get("num_batches_tracked") != "Tensor":
        return
    training = _insert_mode(graph, layer)
    node.replaceInput(mode, training)
    if node.kind() == "aten::batch_norm":
        _remove_traced_count(node)
        batches = graphs.insert_attribute(graph, layer, "num_batches_tracked", torch._C.TensorType.get())
        (momentum,) = graphs.insert_code(graph, _COUNT_BATCH, [batches, node.inputsAt(positions["momentum"]), training])
        node.replaceInput(positions["momentum"], momentum)


def _remove_traced_count(batch_norm: Any) -> None:
    """A trace in train mode counts the batch just before it normalizes, and would go on counting in eval mode."""
    node = batch_norm.prev()
    while node.kind() in ("prim::GetAttr", "prim::Constant"):
        node = node.prev()
    if node.kind() != "aten::add_":
        return
    counter, step = node.inputsAt(0), node.inputsAt(1).toIValue()
    # A layer's second call is handed the counter that its first call returned.
    is_counter = counter.node().kind() == "prim::Param" or (
        counter.node().kind() == "prim::GetAttr" and counter.node().s("name") == "num_batches_tracked"
    )
    if is_counter and isinstance(step, torch.Tensor) and step.dtype == torch.int64 and step.tolist() == 1:
        node.output().replaceAllUsesWith(counter)
        node.destroy()


def _insert_mode(graph: Any, owner: Any) -> Any:
    return graphs.insert_attribute(graph, owner, "training", torch._C.BoolType.get())
