import pytest
import torch

from lightning_finetune.transfers import on_host, upload

pytestmark = pytest.mark.gpu


def test_tensors_of_any_type_and_layout_arrive_as_they_were(device):
    batch = (
        torch.arange(15).view(3, 5).T,
        {"flags": torch.rand(7) > 0.5, "none": torch.empty(2, 0)},
        torch.tensor(1.5),
    )
    arrived = upload(batch, device)
    torch.testing.assert_close(arrived, batch, check_device=False, rtol=0, atol=0)
    assert arrived[0].device == arrived[1]["flags"].device == device


@pytest.mark.parametrize("inference", [False, True])
def test_the_host_copy_serves_until_the_tensor_changes(device, inference):
    with torch.inference_mode(inference):
        batch = [torch.zeros(3), torch.zeros(3)]
        changed, untouched = upload(batch, device)
        changed.add_(1)
        assert on_host(changed).tolist() == [1, 1, 1] and on_host(untouched) is batch[1]
