import copy

import pytest
import torch
from torch import nn

from lightning_finetune import load_torchscript
from lightning_finetune.torchscript import access
from tests.torchscript.archives import assert_same_state, features, save, seeded, train


class Transformer(nn.Module):
    def __init__(self, mask, **options):
        super().__init__()
        self.mask = mask
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True, **options)
        self.head = nn.Linear(4, 3)

    def forward(self, features):
        padding = (features[..., 0] > features[:, :1, 0]) if "padding" in self.mask else None
        future = torch.ones(5, 5, dtype=torch.bool).triu(1) if "future" in self.mask else None
        hidden = self.attention(features, features, features, padding, need_weights=False, attn_mask=future)[0]
        return self.head(self.layer(hidden + features, future, padding)).mean(1)


@pytest.mark.parametrize("mask", ["", "padding", "future", "padding and future"])
@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_a_transformer_traced_for_serving_trains(mask, options, tmp_path):
    twin = seeded(lambda: Transformer(mask, **options))
    with torch.no_grad():
        path = save(twin, "traced_in_eval", tmp_path / "model.pt")
    assert "aten::_transformer_encoder_layer_fwd" in str(access.load(path).inlined_graph)
    archive = load_torchscript(path)
    assert_same_state(train(archive), train(twin), 1e-5)
    access.save(archive.eval(), path)
    torch.testing.assert_close(access.load(path)(features(2)), twin.eval()(features(2)))


def test_a_scripted_transformer_trains(tmp_path):
    twin = seeded(lambda: nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.Flatten()))
    assert_same_state(train(load_torchscript(save(twin, "scripted", tmp_path / "model.pt"))), train(twin), 1e-5)


@pytest.mark.parametrize(
    ("layer", "dimensions"),
    [
        (lambda: nn.Conv1d(4, 4, 3, stride=2, padding=1, dilation=2, groups=2, bias=False), 1),
        (lambda: nn.Conv2d(4, 2, (3, 1), stride=(1, 2), padding=(2, 0)), 2),
        (lambda: nn.Conv3d(4, 2, 2), 3),
        (lambda: nn.ConvTranspose2d(4, 2, 3, stride=3, padding=1, output_padding=2, groups=2, dilation=2), 2),
    ],
)
def test_a_traced_convolution_computes_the_same_and_obeys_autocast(layer, dimensions, tmp_path):
    twin, image = layer(), torch.randn(2, 4, *[6] * dimensions)
    archive = load_torchscript(save(twin, "traced_in_eval", tmp_path / "model.pt", image))
    assert torch.equal(archive(image), twin(image))
    with torch.autocast("cpu", torch.bfloat16):
        assert archive(image).dtype == torch.bfloat16


class PaddedEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True), 2)

    def forward(self, features):
        padding = torch.arange(5) > 1 + 2 * (features[:, :1, 0] > 0)
        return self.encoder(features, src_key_padding_mask=padding).masked_fill(padding.unsqueeze(-1), 0).mean(1)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_traced_on_nested_tensors_trains(tmp_path):
    twin = seeded(PaddedEncoder)
    with torch.no_grad():
        path = save(twin, "traced_in_eval", tmp_path / "model.pt")
    assert "aten::_nested_tensor_from_mask" in str(access.load(path).inlined_graph)
    assert_same_state(train(copy.deepcopy(load_torchscript(path))), train(twin), 1e-5)
