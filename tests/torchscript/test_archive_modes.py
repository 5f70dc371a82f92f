import copy
import random

import pytest
import torch
from torch import nn

from lightning_finetune import ConfigError, load_torchscript
from lightning_finetune.torchscript import access
from lightning_finetune.torchscript.archive_modes import set_dropout
from tests.torchscript.archives import (
    WAYS,
    Convolutional,
    NewHead,
    Recurrent,
    Shared,
    assert_same_state,
    features,
    save,
    seeded,
    train,
)

pytestmark = pytest.mark.filterwarnings("error")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.rate = nn.Linear(4, 3), 0.25

    def forward(self, features):
        hidden = self.project(features).unsqueeze(1)
        mixed = nn.functional.scaled_dot_product_attention(
            hidden, hidden, hidden, dropout_p=self.rate if self.training else 0.0
        )
        return nn.functional.dropout(mixed, self.rate, self.training).mean([1, 2])


class FixedNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", torch.rand(5))
        self.register_buffer("running_var", torch.rand(5) + 1)
        self.batch_only = nn.BatchNorm1d(5, track_running_stats=False)
        self.head = nn.Linear(4, 3)

    def forward(self, features):
        fixed = nn.functional.batch_norm(features, self.running_mean, self.running_var, training=False)
        return self.head(fixed + self.batch_only(features)).mean(1)


def set_python_rates(model, rate):
    for part in model.modules():
        for name in ("p", "dropout", "rate"):
            if isinstance(getattr(part, name, None), float):
                setattr(part, name, rate)
    return model


@pytest.mark.parametrize("way", WAYS)
def test_each_submodule_follows_its_own_mode(way, tmp_path):
    twin = seeded(Shared)
    archive = load_torchscript(save(twin, way, tmp_path / "model.pt"))
    for name in ("early", "late", "norm"):
        for model in (archive, twin):
            model.train().get_submodule(name).eval()
        assert torch.equal(seeded(archive, features()), seeded(twin, features()))
        assert_same_state(archive, twin)


@pytest.mark.parametrize("way", WAYS)
def test_norms_that_ignore_the_mode_go_on_ignoring_it(way, tmp_path):
    twin = seeded(FixedNorm)
    archive = load_torchscript(save(twin, way, tmp_path / "model.pt"))
    assert_same_state(train(archive), train(twin))
    assert torch.equal(archive.eval()(features()), twin.eval()(features()))


def test_batch_norm_with_no_momentum_keeps_a_plain_average(tmp_path):
    twin = seeded(Convolutional)
    twin.body[1].momentum = None
    archive = load_torchscript(save(twin, "traced_in_eval", tmp_path / "model.pt"))
    assert_same_state(train(archive), train(twin))


def test_attention_dropout_traced_in_train_mode_is_off_in_eval_mode(tmp_path):
    twin = seeded(Attention)
    archive = load_torchscript(save(twin, "traced_in_train", tmp_path / "model.pt"))
    assert_same_state(train(archive), train(twin))
    assert torch.equal(archive.eval()(features()), twin.eval()(features()))


@pytest.mark.parametrize("rate", [0.0, 0.5])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("make", [Convolutional, Recurrent, Attention])
def test_set_dropout_works_at_any_time_and_is_saved(make, way, rate, tmp_path):
    twin = seeded(make)
    archive = load_torchscript(save(twin, way, tmp_path / "model.pt"))
    archive.eval()(features())
    set_dropout(archive, rate)
    assert_same_state(train(archive), train(set_python_rates(twin, rate)))
    access.save(archive, tmp_path / "again.pt")
    assert_same_state(train(load_torchscript(tmp_path / "again.pt")), train(twin))


def test_set_dropout_reaches_under_and_beside_new_layers_but_not_into_a_copy(tmp_path):
    twin = seeded(Recurrent)
    archive = load_torchscript(save(twin, "traced_in_eval", tmp_path / "model.pt"))
    copied, model = copy.deepcopy(archive), nn.Sequential(NewHead(archive), nn.Dropout(0.5)).train()
    set_dropout(model, 0)
    assert torch.equal(model(features()), model(features()))
    assert_same_state(train(copied), train(twin))


@pytest.mark.parametrize("rate", [-0.1, 1.5, float("nan")])
def test_set_dropout_refuses_what_is_no_rate(rate):
    with pytest.raises(ConfigError, match="between 0 and 1"):
        set_dropout(nn.Dropout(), rate)


class OwnState(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 3))

    def forward(self, features):
        return nn.functional.dropout(features, 0.5, self.training).mean(1) @ self.weight

    @torch.jit.export
    def __getstate__(self):
        return self.weight.t(), self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, bool]):
        self.weight = state[0].t()
        self.training = state[1]


def test_a_module_that_saves_its_own_state_trains_and_is_copied(tmp_path):
    twin = seeded(OwnState)
    access.save(access.script(twin), tmp_path / "model.pt")
    assert_same_state(train(copy.deepcopy(load_torchscript(tmp_path / "model.pt"))), train(twin), 1e-6)


LAYERS = [
    lambda: nn.Linear(4, 4),
    lambda: nn.Conv1d(5, 5, 3, padding=1),
    lambda: nn.BatchNorm1d(5),
    lambda: nn.BatchNorm1d(5, momentum=0.4, affine=False),
    lambda: nn.InstanceNorm1d(5, track_running_stats=True),
    lambda: nn.LayerNorm(4),
    lambda: nn.Dropout(0.3),
    lambda: nn.Dropout1d(0.1),
    lambda: nn.AlphaDropout(0.2),
    nn.RReLU,
    nn.GELU,
]


@pytest.mark.parametrize("seed", range(30))
def test_random_layers_in_random_modes_give_the_outputs_and_gradients_of_python(seed, tmp_path):
    chance = random.Random(seed)
    blocks = [nn.Sequential(*(make() for make in chance.choices(LAYERS, k=3))) for _ in range(2)]
    twin = nn.Sequential(nn.Linear(4, 4), *blocks)
    archive = load_torchscript(save(twin, chance.choice(WAYS), tmp_path / "model.pt"))
    for step in range(4):
        modes, results = [chance.random() < 0.6 for _ in twin.modules()], []
        for model in (archive, twin):
            for part, mode in zip(model.modules(), modes, strict=True):
                part.training = mode
            output = seeded(model, features(2 + step))
            results.append([output, *torch.autograd.grad(output.square().sum(), list(model.parameters()))])
        torch.testing.assert_close(*results, rtol=0, atol=0)
        assert_same_state(archive, twin)
