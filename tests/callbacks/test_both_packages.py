"""The callbacks in a project that imports `pytorch_lightning`, in one process with `lightning`."""

import subprocess
import sys
from functools import partial

import lightning.pytorch
import pytest
import pytorch_lightning
import torch

from lightning_finetune import (
    CloneInferenceTensors,
    Export,
    ExportError,
    GradientCollector,
    GradientError,
    Penalty,
    Regularize,
    Unfreeze,
)
from lightning_finetune.torchscript import access
from tests.training import (
    FUSED,
    MOMENTUM,
    SILENT,
    Through,
    assert_same,
    by_hand,
    examples,
    linear,
    loss_of,
    network,
    no_warning,
    serve,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not have many workers|LeafSpec)")


def module_of(package, net, optimizer=MOMENTUM):
    class Project(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return loss_of(self.net, batch)

        def configure_optimizers(self):
            return optimizer(self.parameters())

    return Project()


old_trainer = partial(pytorch_lightning.Trainer, accelerator="cpu", max_epochs=2, **SILENT)


def test_the_same_callbacks_serve_both_packages_in_turn():
    def thaw(model, epoch):
        model.body.requires_grad_(epoch >= 1)

    callbacks = [
        GradientCollector(),
        CloneInferenceTensors(),
        Regularize({"net.head.weight": Penalty(l2=0.1)}),
        Regularize({"net.head.weight": Penalty(l2=0.1)}),
        Unfreeze({"net.body.*": 1}),
    ]
    reference = by_hand(network(), examples(), extra=lambda net: 0.2 * net.head.weight.square().sum(), each_epoch=thaw)
    for package in (pytorch_lightning, lightning.pytorch, pytorch_lightning):
        model = network()
        trainer = package.Trainer(accelerator="cpu", max_epochs=2, callbacks=list(callbacks), **SILENT)
        with no_warning():
            trainer.fit(module_of(package, model), serve(examples()))
        assert_same(model, reference)


def test_a_cut_is_named_by_a_callback_that_is_not_in_a_list():
    model = network(lambda: Through(lambda self, x: x + self.part(x).detach(), part=linear()))
    with pytest.raises(GradientError, match=r"(?s)'net.middle.part.weight'.*`detach`"):
        old_trainer(callbacks=GradientCollector()).fit(module_of(pytorch_lightning, model), serve(examples()))


def test_a_fused_optimizer_is_clipped_in_mixed_precision():
    model = network()
    trainer = old_trainer(callbacks=[GradientCollector()], precision="bf16-mixed", gradient_clip_val=0.1)
    trainer.fit(module_of(pytorch_lightning, model, FUSED), serve(examples()))
    assert_same(model, by_hand(network(), examples(), FUSED, clip=0.1), 5e-3)


@pytest.mark.slow
def test_export(tmp_path):
    model, features = network(), examples()[0][0]
    old_trainer(callbacks=[Export(tmp_path / "a.pt")]).fit(module_of(pytorch_lightning, model), serve(examples()))
    torch.testing.assert_close(access.load(str(tmp_path / "a.pt"))(features), model(features))


def test_export_refuses_a_module_with_no_forward_before_training(tmp_path):
    module = module_of(pytorch_lightning, network())
    del type(module).forward
    with pytest.raises(ExportError, match="has no forward"):
        old_trainer(callbacks=[Export(tmp_path / "a.pt")]).fit(module, serve(examples()))


@pytest.mark.slow
def test_a_program_that_silenced_pytorch_lightning_stays_silent():
    program = (
        "import logging, pytorch_lightning as pl; logging.getLogger('pytorch_lightning').setLevel(logging.ERROR);"
        "from lightning_finetune import GradientCollector; pl.Trainer(callbacks=GradientCollector(), logger=False)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "GPU available" not in done.stdout + done.stderr
