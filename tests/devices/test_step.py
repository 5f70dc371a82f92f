"""What a step of the default run asks of an accelerator, on rows as long as the reviews."""

from unittest import mock

import pytest
from lightning.pytorch import Callback

from benchmarks.generated import generated_reviews, write_random_bert
from lightning_finetune import watch
from lightning_finetune.models import frozen
from tests import tiny
from tests.training import MOMENTUM, examples, loss_of, network

pytestmark = pytest.mark.gpu

# The callbacks watch the first steps closely, and the kernels check themselves there.
WATCHED_STEPS = 3


@pytest.fixture(scope="module")
def default_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("default")
    bert = str(write_random_bert(folder / "bert", "tiny"))
    held_out = str(tiny.write_csv(folder / "held_out.csv", generated_reviews(32, seed=1)))
    return {
        "model.name": bert,
        "data.tokenizer": bert,
        "data.path": str(tiny.write_csv(folder / "train.csv", generated_reviews(3600))),
        "data.validation_path": held_out,
        "data.test_path": held_out,
        "export.formats": [],
    }


class Transfers(Callback):
    """The counts of each whole step, and of its part from the forward pass to the end of the backward pass."""

    def __init__(self, counts):
        self.counts, self.starts, self.passes = counts, [], []

    def on_train_batch_start(self, *_):
        self.starts.append(self.counts())

    def on_after_backward(self, *_):
        self.passes.append(self.counts() - self.starts[-1])

    @property
    def steps(self):
        return [later - earlier for earlier, later in zip(self.starts, self.starts[1:], strict=False)]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_a_step_makes_one_pinned_upload_and_one_read(run, device, precision):
    if device.type == "cuda":
        pytest.skip("only the simulated device counts transfers")
    from tests.devices import simulated

    transfers = Transfers(simulated.counts)
    logged = {"logger._target_": "lightning.pytorch.loggers.CSVLogger", "trainer.log_every_n_steps": 2}
    job = {"export.formats": [], "data.batch_size": 16, "trainer.max_steps": 12}
    run("bert_reviews", precision, job | logged, callbacks=[transfers])
    assert {(each.reads, each.uploads) for each in transfers.passes[WATCHED_STEPS:]} == {(0, 0)}
    assert {each[:3] for each in transfers.steps[WATCHED_STEPS:]} == {(1, 1, 0)}


def test_watch_adds_no_transfer_to_later_steps(device):
    if device.type == "cuda":
        pytest.skip("only the simulated device counts transfers")
    from tests.devices import simulated

    model, batches = network().to(device), [[each.to(device) for each in batch] for batch in examples(100)]
    optimizer, counts = MOMENTUM(model.parameters()), []
    with watch(model):
        for batch in batches:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
            counts.append(simulated.counts())
    assert counts[0].reads and (counts[-1] - counts[50])[:2] == (0, 0)


@pytest.mark.parametrize(("max_length", "steps", "most"), [(256, 113, 12), (None, 119, 16)])
def test_the_default_run_has_few_shapes(run, default_job, monkeypatch, max_length, steps, most):
    monkeypatch.setattr(frozen, "offers_vectors", lambda *_: False)  # Fitting the first head takes no step, but long.
    shapes = []

    class Shapes(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            shapes.append([batch[0].shape])
            layer = module.model.encoder.encoder.layer[0]
            self.watch = mock.patch.object(layer, "forward", wraps=layer.forward)
            self.forward = self.watch.start()

        def on_train_batch_end(self, *_):
            shapes[-1].append(self.forward.call_args.args[0].shape)
            self.watch.stop()

    job = default_job | {"model.dropout": 0.0, "data.max_length": max_length, "baselines": False}
    run("bert_reviews", "32-true", job, callbacks=[Shapes()])
    assert len(shapes) == steps and len({(step[0], step[-1]) for step in shapes}) <= most


@pytest.mark.parametrize("experiment", ["bert_reviews", "deepfm_criteo"])
def test_compile_trains_as_the_eager_run_or_says_once_that_it_cannot(run, device, experiment, capfd):
    job = {"export.formats": [], "trainer.max_steps": 8}
    eager = run(experiment, "16-mixed", job, into="eager")
    compiled = run(experiment, "16-mixed", job | {"compile": True})
    assert compiled["test"]["loss"] == pytest.approx(eager["test"]["loss"], abs=5e-3)
    # Inductor writes no code for the simulated device.
    warnings = [line for line in capfd.readouterr().err.splitlines() if "compile=true" in line]
    assert ["InductorError" in warning for warning in warnings] == ([] if device.type == "cuda" else [True])
