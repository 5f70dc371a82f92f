"""Replace the operators that a trace records in place of the ones that Python trains with.

Traced in eval mode under no_grad, torch's transformer layers leave fused operators that have no gradient. A traced
convolution ignores autocast on a CPU, and holds the cuDNN settings of its day, determinism among them.
"""

from typing import Any

from lightning_finetune.torchscript.graphs import all_nodes, arguments_of, insert_code, is_constant, method_graphs

# Mask type 1 is [batch, key]; the other two broadcast to [batch, head, query, key]. True and non-zero mean hidden.
_ATTENTION = """
def attention(
    query: Tensor, key: Tensor, value: Tensor, num_head: int, qkv_weight: Tensor, qkv_bias: Tensor,
    proj_weight: Tensor, proj_bias: Tensor, mask: Optional[Tensor], mask_type: Optional[int]
) -> Tensor:
    weights, biases = qkv_weight.chunk(3), qkv_bias.chunk(3)
    queries = torch.ops.aten.linear(query, weights[0], biases[0]).unflatten(-1, [num_head, -1]).transpose(1, 2)
    keys = torch.ops.aten.linear(key, weights[1], biases[1]).unflatten(-1, [num_head, -1]).transpose(1, 2)
    values = torch.ops.aten.linear(value, weights[2], biases[2]).unflatten(-1, [num_head, -1]).transpose(1, 2)
    if mask is not None:
        mask = mask == 0
        if mask_type is not None and mask_type == 1:
            mask = mask.unsqueeze(1).unsqueeze(1)
    mixed = torch.ops.aten.scaled_dot_product_attention(queries, keys, values, mask, 0.0)
    return torch.ops.aten.linear(mixed.transpose(1, 2).flatten(2), proj_weight, proj_bias)
"""

_ENCODER_LAYER = f"""{_ATTENTION}
def encoder_layer(
    src: Tensor, embed_dim: int, num_heads: int, qkv_weight: Tensor, qkv_bias: Tensor, proj_weight: Tensor,
    proj_bias: Tensor, use_gelu: bool, norm_first: bool, eps: float, norm_weight_1: Tensor, norm_bias_1: Tensor,
    norm_weight_2: Tensor, norm_bias_2: Tensor, ffn_weight_1: Tensor, ffn_bias_1: Tensor, ffn_weight_2: Tensor,
    ffn_bias_2: Tensor, mask: Optional[Tensor], mask_type: Optional[int]
) -> Tensor:
    x = torch.layer_norm(src, [embed_dim], norm_weight_1, norm_bias_1, eps) if norm_first else src
    src = src + attention(x, x, x, num_heads, qkv_weight, qkv_bias, proj_weight, proj_bias, mask, mask_type)
    if norm_first:
        x = torch.layer_norm(src, [embed_dim], norm_weight_2, norm_bias_2, eps)
    else:
        src = torch.layer_norm(src, [embed_dim], norm_weight_1, norm_bias_1, eps)
        x = src
    x = torch.ops.aten.linear(x, ffn_weight_1, ffn_bias_1)
    x = torch.ops.aten.gelu(x) if use_gelu else torch.relu(x)
    src = src + torch.ops.aten.linear(x, ffn_weight_2, ffn_bias_2)
    return src if norm_first else torch.layer_norm(src, [embed_dim], norm_weight_2, norm_bias_2, eps)
"""

# Given a padding mask, nn.TransformerEncoder hands its layers no mask but a nested tensor of the rows' real tokens.
_PAD = """
def pad(rows: Tensor, mask: Optional[Tensor], mask_type: Optional[int]):
    if rows.is_nested:
        mask, mask_type = torch.ones_like(rows).to_padded_tensor(0.0).select(-1, 0) == 0, 1
        rows = rows.to_padded_tensor(0.0)
    return rows, mask, mask_type
"""
_NEST = """
def nest(output: Tensor, rows: Tensor, mask: Optional[Tensor]) -> Tensor:
    if rows.is_nested and mask is not None:
        output = torch._nested_tensor_from_mask(output, mask == 0, False)
    return output
"""

_ATTENTION_ARGUMENTS = "query key value num_head qkv_weight qkv_bias proj_weight proj_bias mask mask_type"
_CONVOLUTION_ARGUMENTS = "input weight bias stride padding dilation groups"
_TRANSPOSED_ARGUMENTS = "input weight bias stride padding output_padding groups dilation"


def use_trainable_operators(archive: Any) -> None:
    """Edit the code of a freshly loaded archive."""
    graphs = [graph for part in archive.modules() for graph in method_graphs(part)]
    nests = any(graph.findNode("aten::_nested_tensor_from_mask") for graph in graphs)
    replacements = {
        "aten::_convolution": _convolution,
        "aten::_native_multi_head_attention": _attention,
        "aten::_transformer_encoder_layer_fwd": _nested_encoder_layer if nests else _encoder_layer,
    }
    for graph in graphs:
        for node in all_nodes(graph):
            if node.kind() in replacements and not _is_in_branch(node):
                with graph.insert_point_guard(node):
                    result = replacements[node.kind()](graph, node)
                if result is not None:
                    node.outputsAt(0).replaceAllUsesWith(result)
                    node.destroy()


def _is_in_branch(node: Any) -> bool:
    """Scripted layers keep their fused operator in a branch that they do not take in training."""
    return node.owningBlock().owningNode() is not None


def _inputs(node: Any, names: str) -> list[Any]:
    positions = arguments_of(node)
    return [node.inputsAt(positions[name]) for name in names.split()]


def _convolution(graph: Any, node: Any) -> Any:
    stride, transposed = _inputs(node, "stride transposed")
    if stride.node().kind() != "prim::ListConstruct" or not is_constant(transposed):
        return None
    dimensions = stride.node().inputsSize()
    if transposed.toIValue():
        return graph.insert(f"aten::conv_transpose{dimensions}d", _inputs(node, _TRANSPOSED_ARGUMENTS))
    return graph.insert(f"aten::conv{dimensions}d", _inputs(node, _CONVOLUTION_ARGUMENTS))


def _attention(graph: Any, node: Any) -> Any:
    if node.outputsAt(1).uses():
        return None
    return insert_code(graph, _ATTENTION, _inputs(node, _ATTENTION_ARGUMENTS))[0]


def _encoder_layer(graph: Any, node: Any) -> Any:
    return insert_code(graph, _ENCODER_LAYER, list(node.inputs()))[0]


def _nested_encoder_layer(graph: Any, node: Any) -> Any:
    rows, *settings, mask, mask_type = node.inputs()
    padded, mask, mask_type = insert_code(graph, _PAD, [rows, mask, mask_type])[0].node().inputs()
    (output,) = insert_code(graph, _ENCODER_LAYER, [padded, *settings, mask, mask_type])
    return insert_code(graph, _NEST, [output, rows, mask])[0]
