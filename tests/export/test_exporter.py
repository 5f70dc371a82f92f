import copy
import os
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

from lightning_finetune import ExportError, export_model, own_files
from lightning_finetune.export.routes import to_torchscript
from lightning_finetune.torchscript import access
from tests.export import models
from tests.export.models import assert_agrees, other_series, series


def test_one_output_is_one_tensor_and_the_file_is_in_eval_mode(path):
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5))
    report = export_model(model, str(path), series())
    inputs = series(3, 2)
    torch.testing.assert_close(access.load(path)(*inputs), model.eval()(*inputs))
    assert report.max_difference < 1e-6
    assert report.not_varied[0] == "input dim 2: the model took no size but 4"


def test_nothing_else_changes_and_nothing_is_printed(path, capfd):
    model, example = models.HardToCopy(), series()
    model.out.eval()
    weights, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        export_model(model, path, example)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert [part.training for part in model.modules()] == [True, False, True]
    assert torch.equal(torch.get_rng_state(), random)
    assert (caught, tuple(capfd.readouterr())) == ([], ("", ""))


def test_the_mends_are_taken_back(path):
    before = dict(vars(models))
    export_model(models.SizesAsNumbers(), path, series())
    export_model(models.BranchInFunction(), path, series())
    export_model(models.BranchToDataclass(), path, series())
    assert vars(models) == before
    assert type(models.cube(torch.ones(1, requires_grad=True)).grad_fn).__name__ == "CubeBackward"


def test_half_precision_and_the_callers_modes_give_an_fp32_file(path):
    with torch.inference_mode(), torch.autocast("cpu"):
        model = models.Cubed().bfloat16()
        export_model(model, path, (series()[0].bfloat16(),))
        assert model.out.weight.dtype == torch.bfloat16
        model.float()
    assert_agrees(path, model, other_series())


def test_wrappers_add_no_prefix(path):
    export_model(nn.DataParallel(torch.compile(models.Plain(), backend="eager")), path, series())
    assert list(access.load(path).state_dict()) == ["out.weight", "out.bias"]


def test_a_refusal_gives_the_input_and_keeps_an_older_file(path):
    path.write_bytes(older := b"older" + own_files._STAMP)
    with pytest.raises(ExportError, match=r"is off by .* on batch 1 \(x \[1, \d+, 4\]\)"):
        export_model(models.BatchOfOneBranch(), path, series())
    assert [file.read_bytes() for file in path.parent.iterdir()] == [older]


@pytest.mark.slow
def test_a_file_that_kills_its_process_only_loses_its_route(path, verifier, monkeypatch):
    ask, killed = verifier._ask, []

    def die_on_first_call(request, seconds):
        if "inputs" in request and not killed:
            killed.append(verifier._process.kill())
        return ask(request, seconds)

    monkeypatch.setattr(verifier, "_ask", die_on_first_call)
    assert export_model(models.Plain(), path, series()).route == "trace"


@pytest.mark.slow
def test_a_process_that_gives_no_answer_is_replaced(verifier, path):
    os.mkfifo(path)  # Opening it waits for a writer.
    assert verifier._ask({"path": str(path)}, 0.1) == {"error": "no answer in 0 s"}
    assert verifier._ask({"path": None}, 300) == {}


def test_a_file_that_goes_wrong_on_a_later_call_is_refused(path, monkeypatch):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return x + 1 if self.calls == 3 else x

    monkeypatch.setattr(to_torchscript, "script_afresh", lambda model: access.script(Counting()))
    assert export_model(nn.Identity(), path, series()).route == "trace"


class TrainReturnsNothing(models.Plain):
    def train(self, mode=True):
        super().train(mode)


class ReadsHookedFeatures(models.Plain):
    def __init__(self):
        super().__init__()
        features = self.features = {}
        self.out.register_forward_hook(lambda module, inputs, output: features.update(out=output))
        self(*series())

    def forward(self, x):
        self.out(x)
        return self.features["out"].mean(1)


class LayersInFunctions(models.Plain):
    def __init__(self):
        super().__init__()
        layers = [nn.Linear(4, 4), nn.Dropout(0.5)]
        self.layers = nn.ModuleList(layers)

        def through(x, depth=0):
            return x if depth == len(layers) else through(layers[depth](x), depth + 1)

        self.run = lambda x, out=self.out, *, body=through: out(body(x))

    def forward(self, x):
        return self.run(x)


@pytest.mark.parametrize("build", [TrainReturnsNothing, ReadsHookedFeatures, LayersInFunctions])
def test_the_copy_computes_what_the_model_does(build, path):
    model = build()
    features = getattr(model, "features", {}).get("out")
    export_model(model, path, series())
    assert getattr(model, "features", {}).get("out") is features
    model.eval()
    for inputs in other_series():
        torch.testing.assert_close(access.load(path)(*inputs), model(*inputs))


class CatchesAnError(models.Plain):
    def forward(self, x):
        try:
            return self.out(x).topk(3, dim=1).values
        except RuntimeError:
            return self.out(x)


def test_an_error_that_forward_catches_does_not_crash_the_tracer(path):
    with pytest.raises(ExportError, match="the file fails on length 1"):
        export_model(CatchesAnError(), path, series())


def test_a_complex_input(path):
    class Magnitude(models.Plain):
        def forward(self, x):
            return self.out(x.abs())

    model = Magnitude()
    export_model(model, path, (torch.randn(2, 5, 4, dtype=torch.complex64),))
    assert_agrees(path, model, [(torch.randn(3, 1, 4, dtype=torch.complex64),)])


class Noisy(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x)


class NoTensor(nn.Module):
    def forward(self, x):
        return "positive"


@pytest.mark.parametrize(
    ("model", "name", "example", "checks", "message"),
    [
        (models.Plain(), "model.bin", series(), (), "names no format"),
        (models.Plain(), "model.pt", {"x": [[1, 2]]}, (), "no tensor in example_inputs.* list"),
        (models.Plain(), "model.pt", (series()[0], 3), (), "takes 2 positional arguments but 3"),
        (models.Plain(), "model.pt", (torch.ones(2, 9),), (), r"itself fails on the example \(x \[2, 9\]\)"),
        (models.Plain(), "model.pt", series(), [(torch.ones(9),)], r"itself fails on check_inputs\[0\]"),
        (models.Plain(), "model.pt", series(), [series() * 2], "has 2 tensors"),
        (torch.relu, "model.pt", series(), (), "must be a torch.nn.Module"),
        (nn.LazyLinear(2), "model.pt", series(), (), "lazy parameters"),
        (nn.Linear(4, 2, device="meta"), "model.pt", series(), (), "tensors on the meta device"),
        (nn.Linear(4, 2), "model.pt", (torch.eye(4).to_sparse(),), (), "Tensor 0 of example_inputs is sparse"),
        (nn.Identity(), "model.pt", (torch.arange(4).to(torch.uint16),), (), "torch.uint16"),
        (Noisy(), "model.pt", series(), (), "Called twice"),
        (NoTensor(), "model.pt", series(), (), "returns no tensor"),
    ],
)
def test_bad_arguments_are_named(model, name, example, checks, message, tmp_path):
    with pytest.raises(ExportError, match=message):
        export_model(model, tmp_path / name, example, check_inputs=checks)
    assert list(tmp_path.iterdir()) == []


def test_a_path_that_cannot_be_written_is_named(path):
    path.touch()
    with pytest.raises(ExportError, match="cannot be written"):
        export_model(models.Plain(), path / "model.pt", series())


@pytest.mark.slow
def test_code_with_no_source_file_and_no_main_guard(tmp_path):
    code = (
        "import torch, lightning_finetune\n"
        "print('started')\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x): return super().forward(x) / len(x)\n"
        "print(lightning_finetune.export_model(Net(2, 2), 'net.pt', (torch.ones(1, 2),)).route)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("started\ntrace with dynamic numbers\n", "")
