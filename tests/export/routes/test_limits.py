"""Limits on sizes that are too large to try: the file is right up to them, and rejects what lies beyond."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from lightning_finetune import FineTuneWarning, export_model
from lightning_finetune.export.failures import RouteError
from lightning_finetune.export.probes import sizes
from lightning_finetune.export.routes.to_pt2 import _Assumption
from tests.export.models import assert_agrees, keep_only_route, load

pytestmark = pytest.mark.filterwarnings("ignore:model")

FAR = 60_000


@pytest.fixture(autouse=True)
def small_probes(monkeypatch):
    monkeypatch.setattr(sizes, "_MOST_ELEMENTS", 1000)


class Halving(nn.Module):
    """With `**extra`, it cannot be compiled."""

    config = SimpleNamespace(most=float(FAR))

    def __init__(self, way):
        super().__init__()
        self.way = way

    def forward(self, x, **extra):
        match self.way:
            case "length":
                is_beyond = x.size(1) > FAR
            case "derived":
                is_beyond = x[:, ::2].size(1) // FAR
            case "elements":
                is_beyond = x.numel() > FAR
            case "one size":
                is_beyond = x.size(1) == FAR
            case "behind a branch":
                is_beyond = x.size(0) > 4 and x.size(1) > FAR
        return x.mean(1) / 2 if is_beyond else x.mean(1)


class CountsInPython(Halving):
    def forward(self, x, **extra):
        return x.mean(1) / 2 if len(x) >= self.config.most else x.mean(1)


def assert_rejects_only_beyond(path, model, within, beyond, message="not take inputs of these sizes|takes only"):
    assert_agrees(path, model, [(torch.rand(shape),) for shape in [(1, 1), (9, 700), *within]])
    with pytest.raises(Exception, match=message):
        load(path)(torch.rand(beyond))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "suffix", "within", "beyond"),
    [
        (Halving("derived"), ".pt", [(1, 2 * FAR - 2)], (1, 2 * FAR - 1)),
        (Halving("elements"), ".onnx", [(1, FAR), (FAR, 1)], (300, 300)),
        (Halving("one size"), ".onnx", [(1, FAR - 1), (1, FAR + 1)], (1, FAR)),
        (Halving("behind a branch"), ".pt", [(5, FAR)], (5, FAR + 1)),
        (CountsInPython(None), ".pt", [(FAR - 1, 1)], (FAR, 1)),
    ],
)
def test_a_file_rejects_the_sizes_beyond_a_limit(model, suffix, within, beyond, path):
    export_model(model, path.with_suffix(suffix), torch.rand(2, 5))
    assert_rejects_only_beyond(path.with_suffix(suffix), model, within, beyond)


@pytest.mark.slow
def test_a_pt2_file_checks_the_limit_by_itself(path):
    with pytest.warns(FineTuneWarning, match="takes only sizes within"):
        export_model(model := Halving("elements"), path.with_suffix(".pt2"), torch.rand(2, 5))
    assert_rejects_only_beyond(path.with_suffix(".pt2"), model, [(2, FAR // 2)], (300, 300), "Guard failed")


def test_an_onnx_file_from_a_trace_rejects_them_too(path, monkeypatch):
    keep_only_route(monkeypatch, ".onnx", "trace")
    export_model(model := Halving("length"), path.with_suffix(".onnx"), torch.rand(2, 5))
    assert_rejects_only_beyond(path.with_suffix(".onnx"), model, [(1, FAR)], (1, FAR + 1), "out of data bounds")


class Cutting(nn.Module):
    def forward(self, x, **extra):
        return (x[:, :FAR] if x.size(1) > FAR else x).mean(1)


def test_a_warning_names_the_limit_until_an_input_crosses_it(path):
    model, long = Cutting(), torch.linspace(0, 9, 2 * FAR)[None]
    with pytest.warns(FineTuneWarning, match=rf"limit of {FAR} at test_limits.py:\d+"):
        export_model(model, path, torch.rand(2, 5))
    assert_rejects_only_beyond(path, model, [(1, FAR)], (1, FAR + 1))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        export_model(model, path, torch.rand(2, 5), check_inputs=[long])
    assert_agrees(path, model, [(long,), (torch.rand(3, 4),)])


def test_a_guard_that_cannot_be_evaluated_does_not_hold():
    assert not _Assumption("8 // (L['x'].size()[0] - 3) < 9", ["x"]).holds([[3]])
    with pytest.raises(RouteError, match="cannot be checked"):
        _Assumption("L['other'].size()[0] < 9", ["x"]).holds([[3]])


@pytest.mark.parametrize(
    "rule",
    [
        "(A - 7) // 2 % 3 != 1 or not B == 4",
        "max(1, A * B, 9) <= min(30, A ** 2) and -B < -1",
        "math.ceil(A / 3) + math.trunc((B - 6) / 4) > abs(math.floor(2.5 - B))",
    ],
)
def test_onnx_checks_a_rule_as_python_does(rule):
    import onnxruntime
    from onnx import TensorProto, helper

    from lightning_finetune.export.routes.onnx_edits import require_sizes

    rule = rule.replace("A", "L['x'].size()[0]").replace("B", "L['x'].size()[1]")
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ["a", "b"])] for name in "xy"]
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "graph", *ends)
    require_sizes(graph, {rule: "the words"})
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    for shape in np.ndindex(11, 9):
        feed = {"x": np.ones(shape, np.float32)}
        if _Assumption(rule, ["x"]).holds([shape]):
            np.testing.assert_array_equal(session.run(None, feed)[0], -feed["x"])
        else:
            with pytest.raises(Exception, match="the words"):
                session.run(None, feed)
