"""What goes into `kl_div`, and a ReLU at the end of a model."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits, cross_entropy, nll_loss

from tests.audit.checks.loops import found, labelled


def kl(first, second, **options):
    return functional.kl_div(input=first, target=second, reduction="batchmean", **options)


# Of a student's and a teacher's logits.
FAULTY_DIVERGENCES = {
    "logits": lambda out, other: kl(out, other.softmax(1)),
    "as a module": lambda out, other: nn.KLDivLoss(reduction="sum")((out / 2).softmax(1), other.softmax(1)),
    "logits on both sides": lambda out, other: kl(out, other).nan_to_num(),
    "swapped": lambda out, other: kl(other.softmax(1), out.log_softmax(1)),
    "logarithms as the target": lambda out, other: kl(out.log_softmax(1), other.log_softmax(1)).nan_to_num(),
    "probabilities as a log_target": lambda out, other: kl(out.log_softmax(1), other.softmax(1), log_target=True),
}
SOUND_DIVERGENCES = {
    "log_target": lambda out, other: kl(out.log_softmax(1), other.log_softmax(1), log_target=True),
    "guarded logarithm": lambda out, other: kl((out.softmax(1) + 1e-3).log(), other.softmax(1)),
    "some classes": lambda out, other: kl(out.log_softmax(1)[:, :2], other[:, :2].softmax(1)),
    "Bernoulli": lambda out, other: kl(functional.logsigmoid(out), other.sigmoid()),
    "rates": lambda out, other: kl(out, other.exp()) + out.exp().mean(),
    "only logged": lambda out, other: (kl(out.softmax(1), other.softmax(1)), out.sum())[1],
}
FAULTY_RELUS = {
    "binary": lambda out, y: binary_cross_entropy_with_logits(out.relu()[:, 0], y / 2),
    "before a sigmoid": lambda out, y: binary_cross_entropy(out.relu().sigmoid()[:, 0], y / 2),
    "before log_softmax": lambda out, y: nll_loss(functional.relu(out, inplace=True).log_softmax(1), y),
    "with a temperature": lambda out, y: cross_entropy(out.relu() / 2, y),
    "before dropout": lambda out, y: cross_entropy(functional.dropout(functional.relu6(out)).view(-1, 3), y),
    "a clamp": lambda out, y: cross_entropy(out.clamp(min=0), y),
    "by hand, gathered": lambda out, y: -out.relu().log_softmax(1).gather(1, y[:, None]).mean(),
    "by hand, indexed": lambda out, y: -out.relu().log_softmax(1)[range(len(y)), y].mean(),
    "by hand, one-hot": lambda out, y: -(functional.one_hot(y, 3) * out.relu().log_softmax(1)).sum(),
}
SOUND_RELUS = {
    "autoencoder": lambda out, y: functional.mse_loss(out.relu(), torch.rand_like(out)),
    "pooled": lambda out, y: cross_entropy(out[..., None].relu().mean(2), y),
    "residual": lambda out, y: cross_entropy(out.relu() + out, y),
    "as a gate": lambda out, y: cross_entropy(out.relu().softmax(1) * out, y),
    "guarded probabilities": lambda out, y: binary_cross_entropy(out.sigmoid().clamp(min=0)[:, 0], y / 2),
    "a stable loss": lambda out, y: (out.clamp(min=0) - out * y[:, None] + (-out.abs()).exp().log1p()).mean(),
    "distilled features": lambda out, y: -(torch.randn_like(out).softmax(1) * out.relu().log_softmax(1)).sum(),
}


@pytest.mark.parametrize("name", FAULTY_DIVERGENCES | SOUND_DIVERGENCES)
def test_a_divergence(name):
    loss, model = (FAULTY_DIVERGENCES | SOUND_DIVERGENCES)[name], nn.Linear(4, 3)
    said = found(model, labelled(1, 4), lambda x, _: loss(model(x), x[:, :3]))
    assert "kl-div-input" in said if name in FAULTY_DIVERGENCES else not said


@pytest.mark.parametrize("name", FAULTY_RELUS | SOUND_RELUS)
def test_a_relu(name):
    loss, model = (FAULTY_RELUS | SOUND_RELUS)[name], nn.Linear(4, 3)
    said = found(model, labelled(1, 4), lambda x, y: loss(model(x), y))
    assert said == ("relu-on-logits" if name in FAULTY_RELUS else "")
