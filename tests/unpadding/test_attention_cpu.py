"""In bf16, the products are narrow and some weights are kept. The reference is the same kernel in fp64."""

import pytest
import torch

from lightning_finetune.unpadding import attention_cpu
from tests.unpadding.tiny import MASKS, packing_of

PACKING = packing_of([row.ljust(40, "0") for row in MASKS["left"] + MASKS["holes"]] + ["1" * 40, "1" * 21 + "0" * 19])


def output_and_gradients(dtype, reach=None, sharpness=1):
    drawn = torch.randn(4, len(PACKING.places), 2, 4, generator=torch.Generator().manual_seed(0)).bfloat16().to(dtype)
    inputs = [each.clone().requires_grad_() for each in drawn[1:]]
    torch.manual_seed(1)
    output = attention_cpu.attend_row_by_row(*inputs, PACKING, 0.5 * sharpness, 0.2, reach)
    first, again = (torch.autograd.grad(output, inputs, drawn[0], retain_graph=True) for _ in range(2))
    torch.testing.assert_close(again, first, atol=0, rtol=0)
    return torch.stack([output, *first]).double()


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize("kept", [0, 3, 100], ids=["none kept", "some kept", "all kept"])
@pytest.mark.parametrize("reach", [None, 2])
def test_bf16_with_dropout(is_native, kept, reach, monkeypatch):
    monkeypatch.setattr(attention_cpu, "bf16_is_faster_on_cpu", lambda: is_native)
    monkeypatch.setattr(attention_cpu, "_KEPT_PER_VALUE", kept)
    monkeypatch.setattr(attention_cpu, "_PADDING_PER_GROUP", 30)
    monkeypatch.setattr(attention_cpu, "_group_rows", attention_cpu._group_rows.__wrapped__)
    actual, expected = (output_and_gradients(dtype, reach) for dtype in (torch.bfloat16, torch.float64))
    assert ((actual - expected).flatten(1).norm(dim=1) < 0.01 * expected.flatten(1).norm(dim=1)).all()


def test_large_scores_are_not_rounded(monkeypatch):
    monkeypatch.setattr(attention_cpu, "bf16_is_faster_on_cpu", lambda: True)
    actual, expected = (output_and_gradients(dtype, sharpness=30)[0] for dtype in (torch.bfloat16, torch.float64))
    assert (actual - expected).norm() < 0.005 * expected.norm()


def test_what_is_kept_grows_with_the_tokens_and_not_with_their_square():
    def kept(length):
        packing, sizes = packing_of(["1" * length]), []
        inputs = [torch.ones(length, 2, 4, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
        with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.numel()), lambda each: each):
            attention_cpu.attend_row_by_row(*inputs, packing, 1.0, 0.0, None)
        return sum(sizes)

    assert kept(256) == 4 * kept(64)


@pytest.mark.parametrize("rate", [0.2, 1.0])
def test_no_output_holds_what_the_memory_held(rate):
    inputs = [torch.ones(len(PACKING.places), 2, 32, dtype=torch.bfloat16) for _ in range(3)]
    torch.use_deterministic_algorithms(True)  # It fills new tensors with NaN.
    try:
        outputs = attention_cpu._forward(inputs, PACKING.real, attention_cpu.draw_seed(), 1.0, rate, None, True)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(each.isfinite().all() for each in outputs)
