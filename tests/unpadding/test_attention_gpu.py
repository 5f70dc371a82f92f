"""The CUDA path. The unmarked tests go as far as a machine with no GPU can."""

import pytest
import torch

from lightning_finetune.unpadding import self_check, unpad
from lightning_finetune.unpadding.attention_gpu import attend_flash, attend_padded
from lightning_finetune.unpadding.packing import Packing
from tests.unpadding.tiny import (
    FAMILIES,
    MASKS,
    assert_roughly_same,
    assert_same,
    batch_of,
    mask_of,
    outputs_and_gradients,
    stock_and_unpadded,
    tiny_model,
    tokens_computed,
)

pytestmark = pytest.mark.filterwarnings("error::lightning_finetune.FineTuneWarning")


@pytest.mark.parametrize("reach", [None, 3])
def test_this_torch_has_the_flash_operator_and_its_derivative(reach):
    packing = Packing(mask_of(MASKS["right"]).bool(), torch.device("meta"))
    query = torch.empty(packing.tokens, 2, 8, dtype=torch.bfloat16, device="meta", requires_grad=True)
    output = attend_flash(query, query, query, packing, 0.5, 0.1, reach)
    assert output.shape == query.shape
    assert "FlashAttentionBackward" in output.grad_fn.name()


@pytest.mark.parametrize("mask", MASKS)
def test_only_right_padded_batches_go_to_flash(mask):
    assert Packing(mask_of(MASKS[mask]).bool(), torch.device("cpu")).is_right_padded == (mask in ("right", "full"))


@pytest.mark.parametrize("slope", [1, 2])
def test_the_self_check_reads_the_gradients_of_the_flash_kernel(slope, monkeypatch):
    def kernel(*arguments):
        output = attend_padded(*arguments)
        return output.detach() + slope * (output - output.detach())

    monkeypatch.setattr(self_check, "attend_flash", kernel)
    encoder, cpu = stock_and_unpadded("modernbert", "AutoModel")[1], torch.device("cpu")
    with torch.inference_mode():
        fault = self_check.find_fault(encoder, kernel, cpu, torch.float32)
    assert fault is None if slope == 1 else "gradients differ" in fault


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("mask", MASKS)
def test_fp32(family, mask):
    stock, unpadded = (model.cuda() for model in stock_and_unpadded(family))
    batch = batch_of(MASKS[mask], "cuda")
    assert_same(unpadded, stock, batch)
    assert tokens_computed(unpadded, batch_of(device="cuda")) < tokens_computed(stock, batch_of(device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("mask", ["right", "holes"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.1), (torch.float16, 0.02)])
def test_flash_under_autocast(family, mask, dtype, tolerance):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash attention needs Ampere or later")
    stock, unpadded = (model.cuda() for model in stock_and_unpadded(family, initializer_range=0.1))
    with torch.autocast("cuda", dtype):
        actual, expected = (outputs_and_gradients(model, batch_of(MASKS[mask], "cuda")) for model in (unpadded, stock))
    assert attend_flash in unpadded.base_model.forward.trusted.values()
    assert_roughly_same(actual, expected, tolerance)


@pytest.mark.gpu
def test_the_seed_decides_dropout_whether_or_not_the_self_check_runs():
    model = unpad(tiny_model()).cuda().train()

    def logits(seed):
        torch.manual_seed(seed)
        with torch.autocast("cuda", torch.float16):
            return model(**batch_of(device="cuda")).logits

    first, other, again = logits(1), logits(2), logits(1)
    assert again.equal(first)
    assert not other.equal(first)
