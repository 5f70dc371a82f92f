"""One run with every format, each checked in a process of its own."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from lightning_finetune import ExportError, Predictor
from lightning_finetune.data.text import TextData
from lightning_finetune.export.routes.int8 import _projection, write_int8
from lightning_finetune.run.formats import int8
from tests import tiny
from tests.run.runs import TRAIN, Run

TEXTS = [text for text, _ in tiny.review_rows(60, seed=4)]


@pytest.mark.slow
def test_every_format_of_one_run(quick, tmp_path, monkeypatch, fresh_processes):
    """One test, so that the run is made once however the tests are shared out."""
    settings = [
        "export.formats=[torchscript,onnx_int8,huggingface]",
        "trainer.max_epochs=8",
        "baselines=false",
        f"output_dir={tmp_path}",
    ]
    done = subprocess.run([*TRAIN, *quick, *settings], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    run = Run(tmp_path, done.stdout)
    all_formats_give_the_same_answers(run)
    the_int8_file_has_its_own_figures(run)
    a_row_does_not_depend_on_its_neighbours(run, monkeypatch)
    onnx_needs_no_torch(run)
    a_fusion_that_changes_the_outputs_is_left_out(run, monkeypatch)


def all_formats_give_the_same_answers(run):
    expected = Predictor(run.folder / "model").probabilities(TEXTS)
    for name, tolerance in {"onnx": 1e-4, "huggingface": 1e-4, "onnx_int8": 0.05}.items():
        found = Predictor(run.folder / "model", format=name).probabilities(TEXTS)
        np.testing.assert_allclose(found, expected, atol=tolerance)
        assert run.result["export"][name]["milliseconds_per_row"] > 0


def the_int8_file_has_its_own_figures(run):
    entry = run.result["export"]["onnx_int8"]
    assert "fused attention" in entry["route"] and entry["agreement"] > 0.9
    assert entry["bytes"] == (run.folder / "model/model.int8.onnx").stat().st_size
    assert 0 < abs(entry["test"]["loss"] - run.result["test"]["loss"]) < 0.02
    assert "ms per row" in run.output and "ms per row" in (run.folder / "report.html").read_text()


def a_row_does_not_depend_on_its_neighbours(run, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    model = Predictor(run.folder / "model", format="onnx_int8")
    np.testing.assert_array_equal(model.probabilities(TEXTS), [model.probabilities([text])[0] for text in TEXTS])


def onnx_needs_no_torch(run):
    program = (
        "import sys; from lightning_finetune import Predictor\n"
        "for name in ('onnx', 'onnx_int8'): Predictor(sys.argv[1], format=name).predict(['great tea'])\n"
        "Predictor(sys.argv[1], format='onnx').evaluate(sys.argv[2], sys.argv[3])\n"
        "print({'torch', 'lightning', 'transformers', 'hydra'} & set(sys.modules))"
    )
    arguments = run.folder / "model", run.result["config"]["data"]["path"], run.folder / "scores"
    assert subprocess.check_output([sys.executable, "-c", program, *arguments], text=True).strip() == "set()"


def a_fusion_that_changes_the_outputs_is_left_out(run, monkeypatch):
    monkeypatch.setattr(
        "lightning_finetune.export.routes.int8._projection",
        lambda value: _projection(value)._replace(bias=_projection(value).bias + 1),
    )
    source = shutil.copy(run.folder / "model/model.onnx", run.folder)
    ids = np.arange(5, 15).reshape(1, -1)
    assert "fused" not in write_int8(source, run.folder / "other.onnx", [[ids, np.ones_like(ids)]])


@pytest.mark.parametrize(("mistakes", "is_refused"), [(0, False), (1, False), (25, True)])
def test_a_fall_is_refused_where_it_is_large_and_sure(reviews, mistakes, is_refused):
    data = TextData(path=str(reviews), validation_fraction=0.3)
    data.load(seed=0)
    rows = np.sort(data.splits["validation"])

    def model(wrong):
        state = SimpleNamespace(calls=0)

        def forward(*inputs):
            state.calls += 1
            return np.eye(2)[[data.row_targets[rows[state.calls - 1]] ^ (state.calls <= wrong)]]

        return forward

    if is_refused:
        with pytest.raises(ExportError, match=r"is refused: on \d+ validation rows"):
            int8._judge(model(mistakes), model(0), data)
    else:
        judged = int8._judge(model(mistakes), model(0), data)
        assert judged["fp32"] == 1 and (judged["int8"] < 0.99) == bool(mistakes)
