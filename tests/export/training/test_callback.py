import gc

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader

from lightning_finetune import Export, ExportError, FineTuneModule, Penalty, Regularize
from lightning_finetune.export.model.copying import ModelCopies
from lightning_finetune.export.training.examples import StepCalls, find_example
from lightning_finetune.torchscript import access
from tests.export import models
from tests.export.models import assert_agrees, other_series, series, tokens
from tests.forks import assert_ranks_pass

pytestmark = pytest.mark.filterwarnings("ignore")

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def fit(module, batches, *callbacks, checkpoint=None, **options):
    trainer = Trainer(accelerator="cpu", max_epochs=1, callbacks=list(callbacks), **QUIET, **options)
    trainer.fit(module, DataLoader(batches, batch_size=None), ckpt_path=checkpoint)
    return trainer


def labelled_series():
    return [(*series(), torch.tensor([0, 1])) for _ in range(2)]


class NoForward(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = models.Plain()

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


class Own(NoForward):
    def forward(self, x):
        return self.net(x.to(self.dtype)) + torch.ones(2, device=self.device)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_a_users_module_is_exported_in_fp32_with_its_last_weights(precision, tmp_path):
    module, export = Own(), Export(tmp_path / "model.pt")
    fit(module, labelled_series(), export, Regularize({"*": Penalty(l2=0.1)}), precision=precision)
    assert export.report.max_difference < 1e-5
    assert_agrees(export.path, module.float(), other_series())


class Annealed(NoForward):
    def forward(self, x):
        return self.net(x) * (1 + self.global_step) + self.current_epoch


def test_a_schedule_in_forward_is_exported_as_it_stands(tmp_path):
    module = Annealed()
    trainer = fit(module, labelled_series(), Export(tmp_path / "model.pt"))
    assert (trainer.current_epoch, trainer.global_step) == (1, 2)
    assert_agrees(tmp_path / "model.pt", module, other_series())


def test_no_copy_of_the_model_outlives_the_export(tmp_path):
    class Counted(nn.Linear):
        pass

    module = Own()
    module.spare = Counted(2, 2)
    module.spare.call = module.spare.forward  # A cycle, as an unpadded or a compiled model has.
    gc.disable()
    try:
        fit(module, labelled_series(), Export(tmp_path / "model.pt"))
        assert [each for each in gc.get_objects() if type(each) is Counted] == [module.spare]
    finally:
        gc.enable()


class Gap(models.Words):
    def forward(self, input_ids, cache=None, attention_mask=None):
        return (self.words(input_ids) * attention_mask.unsqueeze(2)).sum(1)


def test_a_mapping_is_passed_by_name_in_the_order_of_forward(tmp_path):
    model, (ids, mask) = Gap(), tokens(3, 5)
    batch = {"attention_mask": mask, "labels": torch.tensor([0, 1]), "input_ids": ids}
    fit(FineTuneModule(model, nn.CrossEntropyLoss()), [batch], Export(tmp_path / "model.pt"))
    archive = access.load(tmp_path / "model.pt")
    assert list(archive.state_dict()) == ["words.weight"]
    torch.testing.assert_close(archive(ids, mask), model(ids, attention_mask=mask))


def test_a_finished_run_that_is_resumed_exports(tmp_path):
    trained = Own()
    fit(trained, labelled_series()).save_checkpoint(tmp_path / "last.ckpt")
    fit(Own(), labelled_series(), Export(tmp_path / "model.pt"), checkpoint=tmp_path / "last.ckpt")
    assert_agrees(tmp_path / "model.pt", trained, other_series())


def test_a_given_example_and_check_inputs_are_used(tmp_path):
    export = Export(tmp_path / "model.pt", series(), check_inputs=[(torch.ones(3),)])
    with pytest.raises(ExportError, match=r"check_inputs\[0\]"):
        fit(Own(), labelled_series(), export)
    assert export.report is None


def test_mistakes_show_before_training(tmp_path):
    with pytest.raises(ExportError, match="names no format"):
        Export(tmp_path / "model")
    with pytest.raises(ExportError, match="has no forward"):
        fit(NoForward(), labelled_series(), Export(tmp_path / "model.pt"))


def example_in(batch, model):
    return find_example(ModelCopies(model), None, batch, StepCalls(model))[0]


@pytest.mark.parametrize(
    ("model", "batch", "count"),
    [
        (models.Plain(), series()[0], 1),
        (models.Plain(), series() * 3, 1),
        (models.MaskedSum(), tokens(3, 2), 2),
        (models.Plain(), ({"x": series()[0], "text": "unused"}, torch.ones(2)), 1),
    ],
)
def test_a_batch_gives_what_forward_takes(model, batch, count):
    assert len(example_in(batch, model).tensors()) == count


@pytest.mark.parametrize("batch", ["text", {"y": torch.ones(1)}, (["text"], torch.ones(1))])
def test_a_batch_with_no_inputs_asks_for_an_example(batch):
    with pytest.raises(ExportError, match="example_inputs"):
        example_in(batch, models.Plain())


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_ranks_write_the_whole_model_once_and_share_an_error(strategy, tmp_path, tmp_path_factory):
    assert_ranks_pass("tests.export.training.on_two_ranks", strategy, tmp_path, logs=tmp_path_factory.mktemp("logs"))
    assert [file.name for file in tmp_path.iterdir()] == ["rank0.pt"]
