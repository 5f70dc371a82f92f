"""What the callback does at the first step: it finds the example, tries the export, and leaves training alone."""

import random
from collections.abc import MutableMapping
from typing import NamedTuple

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer, seed_everything
from torch import nn
from torch.utils.data import DataLoader

from lightning_finetune import Export, ExportError, FineTuneWarning
from tests.export import models
from tests.export.models import assert_agrees, load, other_series, series, tokens
from tests.export.training.test_callback import QUIET, NoForward, Own, fit, labelled_series

pytestmark = pytest.mark.filterwarnings("ignore")


class Generator(Own):
    """Its inputs are not in the batch."""

    def training_step(self, batch):
        return self(*series()).square().mean()


def test_the_example_is_what_the_step_passes(path):
    module = Generator()
    fit(module, [torch.zeros(3)] * 2, Export(path))
    assert_agrees(path, module, other_series())
    assert "forward" not in vars(module)


def test_example_input_array_comes_first(path):
    class Declaring(Own):
        def forward(self, x, scale=None):
            return self.net(x) if scale is None else self.net(x) * scale

        def training_step(self, batch):
            return self(batch[0], torch.ones(2, 1)).square().mean()

    module, export = Declaring(), Export(path)
    module.example_input_array = torch.zeros(1, 3, models.SIZE)
    fit(module, labelled_series(), export)
    assert len(export.report.inputs) == 1
    assert_agrees(path, module, other_series())


def test_targets_that_only_give_a_loss_are_left_out(path):
    class OwnLoss(NoForward):
        def __init__(self):
            super().__init__()
            self.net = models.MaskedSum()

        def forward(self, input_ids, labels=None, attention_mask=None):
            logits = self.net(input_ids, attention_mask)
            return logits if labels is None else (nn.functional.cross_entropy(logits, labels), logits)

        def training_step(self, batch):
            return self(**batch)[0]

    module, (ids, mask) = OwnLoss(), tokens(3, 5)
    fit(module, [{"labels": torch.tensor([0, 1]), "attention_mask": mask, "input_ids": ids}] * 2, Export(path))
    ids, mask = tokens(2, 8, 4)
    torch.testing.assert_close(load(path)(ids, mask), module(ids, attention_mask=mask))


def test_an_unused_target_inside_an_argument_is_no_input(path):
    class Window(NamedTuple):
        past_target: torch.Tensor
        future_target: torch.Tensor | None

    class Forecaster(NoForward):
        def forward(self, window):
            return self.net(window.past_target)

        def training_step(self, batch):
            window = Window(batch[0], torch.ones(2, 1))
            return (self(window) - window.future_target).square().mean()

    module, (past,) = Forecaster(), series(3, 2)
    fit(module, labelled_series(), Export(path))
    torch.testing.assert_close(load(path)(past), module(Window(past, None)))


def test_a_number_that_changes_from_step_to_step_has_its_last_value_and_a_warning(path):
    class Cooling(NoForward):
        def forward(self, x, temperature):
            return self.net(x) / temperature

        def training_step(self, batch):
            return self(batch[0], 4.0 - self.global_step).square().mean()

    module, inputs = Cooling(), series(3, 2)
    with pytest.warns(FineTuneWarning, match="bakes in temperature=3.0"):
        fit(module, labelled_series(), Export(path))
    torch.testing.assert_close(load(path)(*inputs), module(*inputs, 3.0))


class ThroughNumpy(Own):
    def forward(self, x):
        return self.net(torch.from_numpy(np.sin(x.numpy())))


@pytest.mark.parametrize(
    ("build", "example", "cause"),
    [(ThroughNumpy, None, r"np\.sin\(x\.numpy\(\)\)"), (Own, torch.ones(2, 9), "itself fails on the example")],
)
def test_an_export_that_cannot_work_stops_the_fit_at_its_first_step(build, example, cause, path):
    module = build()
    with pytest.raises(ExportError, match=f"(?s){cause}.*at the first step"):
        fit(module, labelled_series(), Export(path, example))
    assert module.global_step == 1
    assert not list(path.parent.iterdir())


class Restless(Own):
    """It draws from every random stream, and changes its statistics and a large weight in forward."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2**14, models.SIZE, max_norm=1.0)
        self.norm, self.dropout = nn.BatchNorm1d(2), nn.Dropout(0.3)

    def forward(self, x):
        torch.rand(1), random.random(), np.random.rand()
        rows = self.table(x.sum(2).abs().mul(500).long().clamp(max=2**14 - 1))
        return self.norm(self.net(self.dropout(x + rows)))

    def training_step(self, batch):
        return self(batch[0]).sin().mean() * (random.random() + np.random.rand())


@pytest.mark.parametrize("suffix", [".pt", pytest.param(".onnx", marks=pytest.mark.slow)])
def test_training_goes_as_it_would_with_no_callback(suffix, path):
    class TrialAlone(Export):
        def on_fit_end(self, *_):
            pass

    def trained(*callbacks):
        seed_everything(0, verbose=False)
        module, batches = Restless(), [series(4) for _ in range(3)]
        module.table.max_norm = 1.0 if suffix == ".pt" else None  # ONNX cannot change a weight.
        trainer = Trainer(accelerator="cpu", max_epochs=2, callbacks=list(callbacks), **QUIET)
        trainer.fit(module, DataLoader(batches, batch_size=None, shuffle=True))
        return module.state_dict(), torch.rand(1), random.random(), np.random.rand()

    torch.testing.assert_close(trained(TrialAlone(path.with_suffix(suffix))), trained(), atol=0, rtol=0)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(("kind", "time_axis"), [(tuple, 1), (list, 0)])
def test_lengths_in_a_tuple_or_beside_a_time_first_tensor_are_an_input(path, kind, time_axis):
    class Masked(NoForward):
        def forward(self, x, lengths):
            x = x.movedim(time_axis, 1)
            is_real = torch.arange(x.size(1)) < torch.as_tensor(lengths)[:, None]
            return self.net(x * is_real[..., None])

        def training_step(self, batch):
            return self(torch.randn(3, 5, models.SIZE).movedim(1, time_axis), kind([5, 2, 4])).square().mean()

    module = Masked()
    fit(module, [torch.zeros(3)] * 2, Export(path))
    x, lengths = torch.randn(4, 6, models.SIZE).movedim(1, time_axis), torch.tensor([1, 6, 3, 2])
    torch.testing.assert_close(load(path)(x, lengths), module(x, lengths))


def test_a_size_that_the_step_passes_follows_its_tensor_in_the_file(path):
    class Counting(NoForward):
        def forward(self, x, rows, shape):
            return self.net(x.reshape(*shape, models.SIZE)) / rows

        def training_step(self, batch):
            return self(batch, len(batch), shape=batch.shape[:2]).square().mean()

    module, (x,) = Counting(), series(7, 2)
    fit(module, [series(*sizes)[0] for sizes in [(5, 5), (5, 5), (2, 5)]], Export(path))
    torch.testing.assert_close(load(path)(x), module(x, 7, (7, 2)))


class AlwaysDrops(Own):
    def forward(self, x):
        return self.net(nn.functional.dropout(x, 0.5))


class Remembers(Own):
    last = 0.0

    def forward(self, x):
        self.last = x.detach().mean() + self.last
        return self.net(x) + self.last


@pytest.mark.parametrize(
    ("build", "cause"),
    [(AlwaysDrops, r"draws random numbers.*dropout\(x, 0\.5\)"), (Remembers, r"keeps state.*self\.last = x")],
)
def test_an_answer_that_changes_is_traced_to_its_line(build, cause, path):
    with pytest.raises(ExportError, match=f"(?s){cause}"):
        fit(build(), labelled_series(), Export(path))


def test_labels_go_from_a_tokenizers_mapping_too(path):
    from transformers import BatchEncoding

    class TakesTheBatch(NoForward):
        def forward(self, batch):
            return self.net(batch["x"])

        def training_step(self, batch):
            return self(batch).square().mean()

    export = Export(path)
    fit(TakesTheBatch(), [BatchEncoding({"x": series()[0], "labels": torch.zeros(2)})] * 2, export)
    assert [line.partition(":")[0] for line in export.report.inputs] == ["x"]


class Checks:
    """Each field must be a tensor or a list, as long as the others."""

    def check(self, value):
        if not isinstance(value, torch.Tensor | list) or any(len(value) != len(each) for each in self.values()):
            raise TypeError(f"no field of this batch: {value!r}")


class CheckedDict(Checks, dict):
    def __setitem__(self, key, value):
        self.check(value)
        super().__setitem__(key, value)


class CheckedFields(Checks, MutableMapping):
    def __init__(self, fields):
        self.fields = fields

    def __setitem__(self, key, value):
        self.check(value)
        self.fields[key] = value

    def __getitem__(self, key):
        return self.fields[key]

    def __delitem__(self, key):
        del self.fields[key]

    def __iter__(self):
        return iter(self.fields)

    def __len__(self):
        return len(self.fields)


@pytest.mark.parametrize("kind", [CheckedDict, CheckedFields])
def test_a_batch_that_checks_its_fields_gives_a_file_for_any_size_and_stays_as_it_was(kind, path):
    fields = {"x": series()[0], "weight": torch.rand(2, 1), "files": ["a", "b"], "labels": torch.zeros(2)}
    batch = kind(dict(fields))

    class TakesTheBatch(NoForward):
        def forward(self, batch):
            assert type(batch) is kind
            return self.net(batch["x"]) * batch["weight"]

        def training_step(self, _):
            return self(batch).square().mean()

    module, fresh = TakesTheBatch(), {"x": series(7, 2)[0], "weight": torch.rand(7, 1)}
    fit(module, [torch.zeros(1)] * 2, Export(path))
    torch.testing.assert_close(load(path)(*fresh.values()), module(kind(fresh)))
    assert all(batch[key] is value for key, value in fields.items())


def test_declared_labels_that_change_the_answer_stay(path):
    class Conditioned(NoForward):
        def forward(self, x, labels=None):
            return self.net(x) if labels is None else self.net(x) + labels[:, None]

        def training_step(self, batch):
            return self(batch[0], torch.ones(len(batch[0]))).square().mean()

    module = Conditioned()
    module.example_input_array = x, labels = torch.randn(3, 4, models.SIZE), torch.randn(3)
    fit(module, labelled_series(), Export(path))
    torch.testing.assert_close(load(path)(x, labels), module(x, labels))
