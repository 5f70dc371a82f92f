"""Layers that run in the wrong mode or precision, each beside its healthy twin."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

from lightning_finetune import FineTuneWarning
from lightning_finetune.audit.checks.model.rnn_in_fp16 import RnnInFp16
from lightning_finetune.audit.findings import Reporter
from lightning_finetune.autograd.watching import Call
from lightning_finetune.introspect.sites import Line, Site
from tests.training import SIZE, Own, Through, assert_trains_as_without_us, examples, network, no_warning


def attend(x, rate):
    return functional.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=rate)[0]


DROPOUT = r"'net.middle.*' applies dropout of 0.5 \(test_modes.py:\d+\) in validation"
LAYERS = {
    "function": (lambda self, x: functional.dropout(x), DROPOUT + ".*training=self.training"),
    "function that is told": (lambda self, x: functional.dropout(x, training=self.training), None),
    "new layer": (lambda self, x: nn.Dropout()(x), DROPOUT),
    "own layer": (lambda self, x: self.dropout(x), None),
    "attention": (lambda self, x: attend(x, 0.5), DROPOUT + ".*dropout_p="),
    "attention that is told": (lambda self, x: attend(x, 0.5 * self.training), None),
    "rnn in train mode": (lambda self, x: self.rnn.train()(x)[0], DROPOUT),
    "rnn": (lambda self, x: self.rnn(x)[0], None),
    "norm in train mode": (lambda self, x: self.norm.train()(x), "'net.middle.norm' runs batch norm in train mode"),
    "norm": (lambda self, x: self.norm(x), None),
}


@pytest.mark.parametrize("name", LAYERS)
def test_training_behaviour_in_validation(name):
    function, warning = LAYERS[name]

    def middle():
        return Through(
            function, dropout=nn.Dropout(), norm=nn.BatchNorm1d(SIZE), rnn=nn.GRU(SIZE, SIZE, 2, dropout=0.5)
        )

    assert_trains_as_without_us(lambda: Own(network(middle)), examples(2), warning, validate=True, max_epochs=1)


def test_an_rnn_that_answers_in_fp16_under_bf16():
    """Only cuDNN does that, so the check is handed such an answer."""
    check = RnnInFp16(SimpleNamespace(model=None, rank=0, is_lightning=True), Reporter())
    call = Call(torch.lstm, "lstm", (), {}, lambda: Site("lstm", Line("model.py", 7)))
    half, full = (torch.ones(2, dtype=dtype, requires_grad=True) for dtype in (torch.float16, torch.float32))
    with no_warning():
        with torch.autocast("cpu", torch.float16):
            check.after_call(call, (half,))
        with torch.autocast("cpu", torch.bfloat16), torch.autocast("cpu", enabled=False):  # as the package's LSTM does
            check.after_call(call, (full,))
    with torch.autocast("cpu", torch.bfloat16), pytest.warns(FineTuneWarning, match=r"\(model.py:7\) ran in fp16"):
        check.after_call(call, (half,))
