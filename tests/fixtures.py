"""The fixtures of all tests, and the shortcuts that make them cheap."""

import gc
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from functools import cache
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from lightning.fabric.utilities import registry

from lightning_finetune.export import exporter
from lightning_finetune.export.verify import comparison
from tests import forks, tiny
from tests.finished_runs import classifier, finished, serve, without_export_trials  # noqa: F401
from tests.run.runs import Run

torch.set_num_threads(1)
torch.manual_seed(0)  # For the tensors that are drawn while tests are collected.


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("last") is not None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() or item.config.option.simulated_device):
        pytest.skip("needs a CUDA device, or --simulated-device")


@pytest.fixture(autouse=True, scope="session")
def as_without_nohup():
    """Runs and their children leave an ignored SIGHUP alone, but take over from a handler that does nothing."""
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


@cache
class SharedVerifier(comparison.Verifier):
    """A really new process, with torch alone, which outlives each export."""

    def _start(self):
        with mock.patch.object(subprocess, "Popen", forks.NewProcess):
            super()._start()

    def __exit__(self, *_):
        if self._is_busy:  # A test has interrupted it, and that answer is still to come.
            self._stop()
            self._start()


@pytest.fixture(autouse=True, scope="session")
def cheap_processes():
    """All exports verify in one process, and the project's other programs start as forks."""
    forks.Popen.prepare()
    with mock.patch.object(subprocess, "Popen", forks.Popen), mock.patch.object(exporter, "Verifier", SharedVerifier):
        yield
    if SharedVerifier.cache_info().currsize:
        SharedVerifier()._stop()
    forks.Popen.end()


@pytest.fixture(autouse=True, scope="session")
def cheap_configs():
    if find_spec("hydra") is None:  # As on many GPU machines.
        yield
        return
    from tests.cached_hydra import configs_cached

    with configs_cached():
        yield


@pytest.fixture(autouse=True, scope="session")
def cheap_files():
    """No test cuts the power, so none has to wait for the disk."""
    with mock.patch.object(os, "fsync", os.fstat):
        yield


@pytest.fixture(autouse=True, scope="session")
def cheap_trainers():
    """Each Trainer would search all installed packages for callbacks."""
    with mock.patch.object(registry, "entry_points", cache(registry.entry_points)):
        yield


@pytest.fixture(autouse=True, scope="session")
def cheap_conversions():
    """For each file, torch would list its operators many times, and parse the source of their ONNX forms."""
    from torch._export import utils

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(utils, "_materialize_cpp_cia_ops", cache(utils._materialize_cpp_cia_ops)))
        if find_spec("onnxscript"):
            from torch.onnx._internal.exporter._registration import ONNXRegistry

            once = staticmethod(cache(ONNXRegistry.from_torchlib))
            stack.enter_context(mock.patch.object(ONNXRegistry, "from_torchlib", once))
        yield


@pytest.fixture
def verifier():
    return SharedVerifier()


@pytest.fixture
def fresh_processes(monkeypatch):
    """Every process starts as it does for a user."""
    monkeypatch.setattr(subprocess, "Popen", forks.NewProcess)
    monkeypatch.setattr(exporter, "Verifier", comparison.Verifier)


@pytest.fixture(autouse=True)
def earlier_objects_out_of_sight():
    """Else each full collection, and each check that looks for a model, walks the million objects of the libraries."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def device(monkeypatch):
    """For tests marked gpu."""
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    from tests.devices import simulated

    monkeypatch.setattr("lightning_finetune.unpadding.attention.has_flash_attention", lambda device: True)
    return simulated.DEVICE


@pytest.fixture(autouse=True)
def seeded():
    """What a test draws must not depend on the tests that its worker ran before."""
    # With no GPU, torch.manual_seed would note the whole call stack for each kind of device.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return tiny.write_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def shallow_bert(tmp_path_factory):
    """For ONNX and .pt2 files, of which each layer costs seconds."""
    return tiny.write_bert(tmp_path_factory.mktemp("shallow"), layers=1)


@pytest.fixture(scope="session")
def reviews(tmp_path_factory):
    return tiny.write_reviews(tmp_path_factory.mktemp("data") / "reviews.csv", count=304)


@pytest.fixture(scope="session")
def quick(bert, reviews):
    """The arguments of a run of 16 steps that exports nothing. Its 243 training rows divide by nothing in use."""
    return [
        "+experiment=bert_reviews",
        f"model.name={bert}",
        f"data.path={reviews}",
        "data.test_fraction=0.1",  # With no split of its own, so small a file would be cross-validated.
        "trainer.accelerator=cpu",
        "trainer.max_epochs=2",
        "optimizer.lr=3e-3",
        "export.formats=[]",
    ]


@pytest.fixture
def bare(quick):
    """The same run with no baselines, for the tests that read none."""
    return [*quick, "baselines=false"]


@pytest.fixture
def light(bare):
    """The same steps with a tiny LSTM, at a third of the cost, for what does not depend on the model."""
    lstm = ["+experiment=lstm_reviews", "model.embedding_size=16", "model.hidden_size=16"]
    return [*lstm, *(each for each in bare if not each.startswith(("+experiment", "model.")))]


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Calls the training command in this process, which saves the seconds that a new one spends on imports."""
    from lightning_finetune.commands import train  # A GPU machine may lack Hydra.

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setenv("COLUMNS", "200")

    def call(*arguments, into="run", status=0, tries_exports=False):
        folder = [f"output_dir={into}"] if into else []
        monkeypatch.setattr(sys, "argv", ["lightning-finetune", *map(str, arguments), *folder])
        capfd.readouterr()
        with nullcontext() if tries_exports else without_export_trials(), pytest.raises(SystemExit) as ended:
            train.main()
        output = "".join(capfd.readouterr())
        assert ended.value.code == status, output
        assert "Traceback" not in output
        return Run(tmp_path / (into or "outputs"), output)

    return call
