"""The path of accelerators. The unmarked tests need none."""

import pytest
import torch

from lightning_finetune.unpadding import attention, self_check, unpad
from lightning_finetune.unpadding.attention import attend_flash, attend_padded
from tests.unpadding.tiny import (
    FAMILIES,
    MASKS,
    assert_roughly_same,
    assert_same,
    batch_of,
    outputs_and_gradients,
    packing_of,
    stock_and_unpadded,
    tiny_model,
    tokens_computed,
)

pytestmark = pytest.mark.filterwarnings("error::lightning_finetune.FineTuneWarning")


@pytest.mark.parametrize("reach", [None, 3])
def test_this_torch_has_the_flash_operator_and_its_derivative(reach):
    packing = packing_of(MASKS["right"], "meta")
    query = torch.empty(len(packing.places), 2, 8, dtype=torch.bfloat16, device="meta", requires_grad=True)
    output = attend_flash(query, query, query, packing, 0.5, 0.1, reach)
    assert output.shape == query.shape
    assert "FlashAttentionBackward" in output.grad_fn.name()


@pytest.mark.parametrize("mask", MASKS)
def test_only_right_padded_batches_go_to_flash(mask):
    assert packing_of(MASKS[mask]).is_right_padded == (mask in ("right", "full"))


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
def test_fp32(family, mask, device):
    stock, unpadded = (model.to(device) for model in stock_and_unpadded(family))
    batch = batch_of(MASKS[mask], device)
    assert_same(unpadded, stock, batch)
    assert tokens_computed(unpadded, batch_of(device=device)) < tokens_computed(stock, batch_of(device=device))


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("mask", ["right", "holes"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.1), (torch.float16, 0.02)])
def test_flash_under_autocast(family, mask, dtype, tolerance, device):
    if not attention.has_flash_attention(device):
        pytest.skip("flash attention needs Ampere or later")
    stock, unpadded = (model.to(device) for model in stock_and_unpadded(family, initializer_range=0.1))
    with torch.autocast(device.type, dtype):
        actual, expected = (outputs_and_gradients(model, batch_of(MASKS[mask], device)) for model in (unpadded, stock))
    assert attend_flash in unpadded.base_model.forward.trusted.values()
    assert_roughly_same(actual, expected, tolerance)


@pytest.mark.gpu
def test_the_seed_decides_dropout_whether_or_not_the_self_check_runs(device):
    model = unpad(tiny_model()).to(device).train()

    def logits(seed):
        torch.manual_seed(seed)
        with torch.autocast(device.type, torch.float16):
            return model(**batch_of(device=device)).logits

    first, other, again = logits(1), logits(2), logits(1)
    assert again.equal(first)
    assert not other.equal(first)


@pytest.mark.gpu
def test_the_filler_is_a_row_that_flash_attention_covers(device):
    lengths = torch.randint(1, 60, (200, 70), generator=torch.Generator().manual_seed(0))
    for rows, each in enumerate(lengths):
        packing = packing_of([("1" * length).ljust(60, "0") for length in each[: 1 + rows % 70]], device)
        offsets = packing.offsets.cpu()
        assert offsets.diff()[:-1].tolist() == each[: 1 + rows % 70].tolist() and offsets[-1] == len(packing.places)
        assert 0 <= offsets.diff().min() <= offsets.diff().max() <= packing.most_tokens_between_offsets
