"""Models as they are on a GPU, with kernels that a CPU cannot run."""

import pytest
import torch

# Now, because a class that is imported after a run has switched hub kernels off never takes one.
import transformers.models.bert.modeling_bert  # noqa: F401

from lightning_finetune import export_model
from tests.export import models
from tests.export.models import assert_agrees, other_tokens, tokens


class CudaGelu(torch.nn.Module):
    def forward(self, x):
        raise NotImplementedError("no kernel for the CPU")


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
def test_hub_kernels_stay_in_the_model_and_out_of_the_file(training, path, monkeypatch):
    layer = pytest.importorskip("kernels._internals.layer.layer")
    from transformers.integrations import hub_kernels

    fetched, model, stock = [], models.tiny_bert().train(training), models.tiny_bert()
    stock.load_state_dict(model.state_dict())
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    monkeypatch.setattr(hub_kernels, "get_device_type", lambda device: "cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_, **__: (8, 0))
    monkeypatch.setattr(layer, "_get_layer_memoize", lambda repo, kind: fetched.append(repo) or CudaGelu)
    model.set_use_kernels(True)
    assert fetched
    fetched.clear()
    export_model(model, path, tokens(4, 2))
    assert not fetched
    assert_agrees(path, stock, other_tokens())
    with pytest.raises(NotImplementedError, match="no kernel"):
        model(*tokens(3))


@pytest.mark.slow
def test_flash_attention_becomes_torchs_own(path):
    model = models.tiny_bert()
    model.config._attn_implementation = "flash_attention_2"
    export_model(model, path, tokens(4, 2))
    assert model.config._attn_implementation == "flash_attention_2"
    model.config._attn_implementation = "eager"
    assert_agrees(path, model, other_tokens())
