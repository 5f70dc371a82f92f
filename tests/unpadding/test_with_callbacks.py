"""Our callbacks watch a run's first steps through function modes, which must get on with our kernels."""

import functools

import lightning.pytorch as pl
import pytest
import torch

from lightning_finetune import FineTuneModule, GradientError
from lightning_finetune.unpadding import linear
from tests.unpadding.tiny import MASKS, batch_of, stock_and_unpadded, without_dropout

pytestmark = pytest.mark.filterwarnings("ignore", "error::lightning_finetune.FineTuneWarning")


@pytest.fixture(autouse=True)
def tiny_layers_may_use_onednn(monkeypatch):
    monkeypatch.setattr(linear, "_FEWEST_MULTIPLICATIONS", 1)


def validate_and_fit(model):
    batches = [{**batch_of(MASKS[mask]), "labels": torch.tensor([0, 1, 2, 1])} for mask in ("right", "left", "holes")]
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    module = FineTuneModule(model, torch.nn.CrossEntropyLoss(), optimizer=functools.partial(torch.optim.SGD, lr=0.1))
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    trainer.validate(module, loader, verbose=False)
    trainer.fit(module, loader)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_a_fit_ends_with_the_weights_of_the_stock_model(family):
    stock, unpadded = stock_and_unpadded(family)
    before = stock.classifier.weight.clone()
    for model in (stock, unpadded):
        validate_and_fit(without_dropout(model))
    assert not stock.classifier.weight.equal(before)
    torch.testing.assert_close(unpadded.state_dict(), stock.state_dict(), atol=1e-4, rtol=1e-4)


def test_a_cut_inside_the_encoder_is_still_named():
    _, unpadded = stock_and_unpadded()
    layer = unpadded.bert.encoder.layer[0]
    layer.forward = lambda *args, **kwargs: type(layer).forward(layer, *args, **kwargs).detach()
    with pytest.raises(GradientError, match=r"bert\.embeddings"):
        validate_and_fit(unpadded)
