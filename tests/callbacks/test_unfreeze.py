from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_finetune import ConfigError, FineTuneModule, GradientCollector, Unfreeze
from tests.training import ADAM, MOMENTUM, SIZE, Own, assert_same, by_hand, examples, fit, network, no_warning


def normed():
    return network(lambda: nn.Sequential(nn.Tanh(), nn.BatchNorm1d(SIZE), nn.BatchNorm1d(SIZE, affine=False)))


def stages(model, epoch):
    model.middle.requires_grad_(epoch >= 1).train(epoch >= 1)
    model.body.weight.requires_grad_(epoch >= 2)
    model.body.bias.requires_grad_(False)


def unfreeze(prefix=""):
    return Unfreeze({f"{prefix}body.bias": None, f"{prefix}body.*": 2, f"{prefix}middle.*": 1})


def own(model):
    return Own(model), unfreeze("net.")


def head_only(model):
    model.requires_grad_(False).head.requires_grad_(True)
    return Own(model, lambda _: MOMENTUM(model.head.parameters())), unfreeze("net.")


def wrapped(model):
    return FineTuneModule(model, cross_entropy, optimizer=MOMENTUM), unfreeze()


@pytest.mark.parametrize("prepare", [own, head_only, wrapped])
def test_stages_match_the_hand_written_loop_also_after_resuming(prepare, tmp_path):
    reference = by_hand(normed(), examples(), epochs=3, each_epoch=stages)
    model, saver = normed(), ModelCheckpoint(tmp_path, save_top_k=-1)
    module, callback = prepare(model)
    with no_warning():
        fit(
            module,
            examples(),
            callback,
            GradientCollector(),
            saver,
            max_epochs=3,
            enable_checkpointing=True,
            validate=True,
        )
    assert_same(model, reference, 0)
    for path in sorted(tmp_path.iterdir())[:2]:
        model = normed()
        module, callback = prepare(model)
        fit(module, examples(), callback, GradientCollector(), max_epochs=3, ckpt_path=path, validate=True)
        assert_same(model, reference, 0)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
def test_resuming_within_an_epoch(tmp_path):
    batches = examples(1) * 4  # Lightning does not restore the position in the data
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=6, save_top_k=-1)
    fit(Own(normed()), batches, unfreeze("net."), saver, enable_checkpointing=True)
    model = normed()
    fit(Own(model), batches, unfreeze("net."), max_epochs=3, ckpt_path=tmp_path / "step=6.ckpt")
    assert_same(model, by_hand(normed(), batches, epochs=3, each_epoch=stages), 0)


def test_waiting_weights_take_no_optimizer_memory_and_follow_the_schedule():
    scheduler = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    module = FineTuneModule(network(), cross_entropy, optimizer=ADAM, scheduler=scheduler, learning_rates={"body.*": 1})
    optimizer = fit(module, examples(), Unfreeze({"body.*": 5})).optimizers[0]
    assert set(optimizer.state) == set(module.model.head.parameters())
    assert [group["lr"] for group in optimizer.param_groups] == [0.5**8, 0.01 * 0.5**8]


def test_mistakes_are_named():
    with pytest.raises(ConfigError, match=r"(?s)'net.body' matches no parameter.*mean 'net.body.\*'"):
        fit(Own(network()), examples(), Unfreeze({"net.body": 1}))
    with pytest.raises(ConfigError, match="no parameter to train in epoch 0"):
        fit(Own(network()), examples(), Unfreeze({"*": 1}))
    for epoch in (-1, 0.5, True, "1"):
        with pytest.raises(ConfigError, match="needs an epoch"):
            Unfreeze({"*": epoch})
