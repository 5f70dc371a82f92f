import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from lightning_finetune.export.routes.int8 import write_int8


def test_it_takes_one_row_and_leaves_convolutions_in_floats(tmp_path):
    random = np.random.default_rng(0)
    kernel, matrix, x = (random.normal(size=shape).astype(np.float32) for shape in [(4, 3, 1), (8, 2), (2, 3, 8)])
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["x", "kernel"], ["hidden"]),
            helper.make_node("MatMul", ["hidden", "matrix"], ["y"]),
        ],
        "graph",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 3, 8])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 4, 2])],
        [numpy_helper.from_array(kernel, "kernel"), numpy_helper.from_array(matrix, "matrix")],
    )
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]), tmp_path / "fp32")
    write_int8(tmp_path / "fp32", tmp_path / "int8", [[x]])

    operators = {node.op_type for node in onnx.load(tmp_path / "int8").graph.node}
    assert {"Conv", "MatMulInteger"} <= operators and "ConvInteger" not in operators
    session = onnxruntime.InferenceSession(tmp_path / "int8")
    np.testing.assert_allclose(session.run(None, {"x": x[:1]})[0], kernel[..., 0] @ x[:1] @ matrix, atol=0.3)
    with pytest.raises(Exception, match="Got: 2 Expected: 1"):
        session.run(None, {"x": x})
